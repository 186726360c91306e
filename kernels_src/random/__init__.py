"""Random and quasi-random numbers. See docs/random.md."""
