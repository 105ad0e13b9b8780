"""Reads a legged robot out of any MJCF or URDF, and prepares it for training."""
