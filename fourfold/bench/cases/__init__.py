"""Everything that is measured. A family of ops adds a module with its `CASES` here."""

from . import (
    attention,
    convolution,
    elementwise,
    exported,
    fft,
    fusion,
    ggml,
    graphs,
    indexing,
    inplace,
    int4,
    matmul,
    normalization,
    overhead,
    reductions,
    shapes,
)

CASES = [
    *inplace.CASES,
    *normalization.CASES,
    *int4.CASES,
    *matmul.CASES,
    *ggml.CASES,
    *attention.CASES,
    *convolution.CASES,
    *fft.CASES,
    *elementwise.CASES,
    *fusion.CASES,
    *reductions.CASES,
    *shapes.CASES,
    *indexing.CASES,
    *exported.CASES,
    *graphs.CASES,
    *overhead.CASES,
]
