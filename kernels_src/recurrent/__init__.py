"""RNN and GRU cells, and their scans over time."""
