"""What a run stores: its folder, checkpoints and logs, and the way back from them."""
