"""The shipped tasks, one file each, and the parts that they share."""
