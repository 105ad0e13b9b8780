"""The shipped tasks, one file each, and the registry that finds any task by name."""
