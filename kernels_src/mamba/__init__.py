"""Mamba-3: its preprocessing, scans and decoding steps."""
