"""Automatic differentiation, as passes over the IR. docs/gradients.md says what it promises.

Both modes start from the form of `steps` and share `rules` and `activity`. `forward` carries tangents along
with the values. `reverse` works on the form of `regions`, and recomputes values where others keep a tape.
"""
