"""The env step: a fixed-shape, mask-only, in-place program between a task and a backend."""
