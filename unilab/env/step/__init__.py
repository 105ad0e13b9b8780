"""One env step: its order, its torch segments, and the state that they work on."""
