"""Domain randomisation: a value of a model field for each env."""
