"""Drivers. Each runs shader text with its manifest entry, and has `discover(problems) -> devices`."""
