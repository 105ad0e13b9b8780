"""Videos and the live viewer. Both draw a copy of one env's state, so they work on every backend."""
