"""Making arrays, and copying them into other shapes."""
