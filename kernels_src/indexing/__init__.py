"""Reading, writing and counting by index."""
