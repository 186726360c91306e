"""Functions written once in the language, which stand in for what a target lacks."""
