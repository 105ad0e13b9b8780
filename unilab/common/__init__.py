"""Helpers that every package may use: files, memory, subprocesses, signals and questions about a model."""
