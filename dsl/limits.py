"""Stated limits. Input past one is refused with an error that names it."""

# Elements in an array and threads in a launch. The headroom below 2^31 lets an index step
# past the end of an array without overflowing.
MAX_EXTENT = 2**31 - 2**24
MAX_BLOCK = 1024
MAX_SUBGROUP = 32
MAX_RANK = 8
MAX_TILE_EXTENT = 4096
MAX_TILE_ELEMENTS = 2**16
MAX_STAGES = 8
MAX_LOCAL_BYTES = 8192
MAX_SHARED_BYTES = 2**20
# The widest load or store.
VECTOR_BYTES = 16

MAX_SOURCE_BYTES = 2**20
MAX_NESTING = 100
MAX_CALL_DEPTH = 24
# Statements and expression nodes that unrolling and inlining may add to one kernel.
MAX_EXPANSION = 50_000
