"""Special functions, each an op on arrays and a device function. See docs/special.md."""
