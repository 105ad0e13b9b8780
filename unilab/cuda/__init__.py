"""CUDA graphs and the rules that they impose, with or without a GPU."""
