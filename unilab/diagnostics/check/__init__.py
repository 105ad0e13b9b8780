"""`unilab check`: what in a task would fail or be slow on a GPU, or be silently wrong."""
