"""NaNs, divergence and overflow: noted on the device, reported on the host, and dumped for `unilab replay`."""
