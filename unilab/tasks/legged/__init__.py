"""Reads a legged robot out of any MJCF, and prepares it for training."""
