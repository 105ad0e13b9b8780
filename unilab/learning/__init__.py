"""Training with rsl_rl, run folders, and evaluation."""
