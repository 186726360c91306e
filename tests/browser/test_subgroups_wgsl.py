"""What `fourfold compile --subgroups` writes, on the language's own tests of collectives."""

import sys
from pathlib import Path

import pytest

from .device import find

sys.path.append(str(Path(__file__).parents[1] / "language"))

from test_language_cooperation import (  # noqa: F401
    test_128_ones_summed_through_subgroups,
    test_block_operations,
    test_block_operations_on_bools_vectors_tuples_and_structs,
    test_collectives_in_uniform_loops_and_branches,
    test_subgroup_operations,
    test_subgroup_operations_need_only_be_uniform_across_the_subgroup,
)


@pytest.fixture
def device():
    with find(subgroups=True) as found:
        yield found
