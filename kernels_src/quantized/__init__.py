"""Ops on numbers packed into a few bits."""
