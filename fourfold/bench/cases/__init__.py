"""Everything that is measured. A family of ops adds a module with its `CASES` here."""

from dataclasses import replace

from . import (
    activations,
    attention,
    convolution,
    convolution_layers,
    decoding,
    elementwise,
    exported,
    factorisations,
    fft,
    fusion,
    ggml,
    graphs,
    indexing,
    inplace,
    int4,
    matmul,
    normalization,
    norms,
    overhead,
    pooling,
    random,
    recurrent,
    reductions,
    shapes,
    sorting,
    sparse,
    spectra,
)

_ARRAY_FAMILIES = (elementwise, reductions, shapes, indexing, sorting, fft, random)

CASES = [
    *inplace.CASES,
    *normalization.CASES,
    *norms.CASES,
    *activations.CASES,
    *int4.CASES,
    *matmul.CASES,
    *ggml.CASES,
    *attention.CASES,
    *convolution.CASES,
    *convolution_layers.CASES,
    *pooling.CASES,
    *decoding.CASES,
    *recurrent.CASES,
    *fusion.CASES,
    *(replace(case, share_of_cuda=0.6) for family in _ARRAY_FAMILIES for case in family.CASES),
    *factorisations.CASES,
    *spectra.CASES,
    *sparse.CASES,
    *exported.CASES,
    *graphs.CASES,
    *overhead.CASES,
]
