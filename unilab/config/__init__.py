"""Typed settings, presets, and the one resolver that combines them. Importing it loads neither torch nor an engine."""
