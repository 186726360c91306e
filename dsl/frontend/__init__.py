"""Python source to IR.

Constants, types, tuples, structs and vectors exist only here: what leaves is scalar code. Device functions
are specialised to their arguments, and all but pure ones with a single result are inlined.
"""
