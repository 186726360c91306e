"""Matrix products, and transposition."""
