"""Runs IR on NumPy, vectorised across threads. It is the reference for every target."""
