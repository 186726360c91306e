"""Everything that is measured. A family of ops adds a module with its `CASES` here."""

from . import exported, graphs, inplace, int4, normalization, overhead

CASES = [*inplace.CASES, *normalization.CASES, *int4.CASES, *exported.CASES, *graphs.CASES, *overhead.CASES]
