"""Activations, gated activations and dropout, and the gradients of elementwise ops."""
