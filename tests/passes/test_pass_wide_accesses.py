"""Plain kernels end up with 16-byte accesses, and read a row that fits in registers once."""

import numpy as np
import pass_corpus as corpus
import pytest
from pass_harness import GPU, lower, random_view, run, specialized

import fourfold as ff
from fourfold import bf16, f16, f32, u8
from fourfold.dsl import ir
from fourfold.dsl.build import hint_of
from fourfold.dsl.passes import Options, optimize
from fourfold.dsl.traverse import contains, expressions, statements, targets
from fourfold.dsl.types import as_type


def optimized(kernel, shapes, options=GPU):
    rng = np.random.default_rng(0)
    arrays = kernel.arrays.values()
    views = [
        random_view(rng, array.element.dtype, shape) for array, shape in zip(arrays, shapes, strict=True)
    ]
    return optimize(specialized(kernel, views), options), views


def accesses(kernel, block):
    """The kind, array and bytes of each access to global memory."""
    found = [("load", node.array, 1) for node in expressions(block) if isinstance(node, ir.Load)]
    for stmt in statements(block):
        if isinstance(stmt, ir.LoadRun):
            found.append(("load", stmt.array, len(stmt.results)))
        elif isinstance(stmt, ir.Store | ir.StoreRun):
            found.append(("store", stmt.array, len(stmt.values) if isinstance(stmt, ir.StoreRun) else 1))
    arrays = kernel.arrays
    return sorted(
        (kind, a, n * arrays[a].element.size) for kind, a, n in found if arrays[a].space == "global"
    )


def main_path(kernel):
    (branch,) = (stmt for stmt in kernel.body if isinstance(stmt, ir.If))
    return branch.then


IN_PLACE = [("load", "a", 16), ("load", "b", 16), ("store", "a", 16)]


@pytest.mark.parametrize(
    ("name", "element"),
    [(name, t) for name in ("add", "add_guarded", "add_returning", "add_2d") for t in (f32, f16, bf16, u8)]
    + [(name, t) for name in ("silu_mul", "silu_mul_guarded") for t in (f32, f16, bf16)]
    + [("masked_copy", f32), ("masked_copy", u8)],
    ids=str,
)
def test_in_place_kernels(name, element):
    shape = (4, 64) if name.endswith("2d") else (1001,)
    kernel, _ = optimized(lower(getattr(corpus, name), T=element), [shape] * 2)
    assert accesses(kernel, main_path(kernel)) == IN_PLACE
    assert kernel.arrays["a"].layout.owned_run == kernel.lanes == 16 // as_type(element).size
    copies = [s for s in main_path(kernel) if isinstance(s, ir.Assign) and isinstance(s.value, ir.Var)]
    assert not copies or name == "masked_copy"


@pytest.mark.parametrize(
    ("name", "element", "multiple", "has_tail"),
    [
        ("add", f32, 4, False),
        ("add", f16, 4, True),
        ("add_2d", u8, 16, False),
        ("add_guarded", f32, 16, True),
    ],
    ids=str,
)
def test_a_grid_of_whole_runs_needs_no_tail_unless_the_kernel_has_a_guard(name, element, multiple, has_tail):
    shapes = [(4, 64) if name.endswith("2d") else (1001,)] * 2
    kernel, _ = optimized(lower(getattr(corpus, name), T=element), shapes, Options(grid_multiple=multiple))
    assert contains(kernel.body, ir.For) == has_tail
    assert accesses(kernel, main_path(kernel) if has_tail else kernel.body) == IN_PLACE


def test_guards_on_both_axes_cost_no_load():
    kernel, _ = optimized(lower(corpus.copy_2d_guarded, T=f16), [(4, 64)] * 2)
    assert accesses(kernel, main_path(kernel)) == IN_PLACE[1:]


def test_one_array_passed_twice():
    views = [random_view(np.random.default_rng(0), np.float32, (100,))] * 2
    kernel = optimize(specialized(lower(corpus.add, T=f32), views), GPU)
    assert accesses(kernel, main_path(kernel)) == IN_PLACE[::2]


def without_leftovers(block):
    """Drops the branches in which one thread takes the last few columns."""
    return [stmt for stmt in block if not (isinstance(stmt, ir.If) and contains(stmt.then, ir.For))]


@pytest.mark.parametrize("cols", [16, 128, 1000])
@pytest.mark.parametrize("element", [f32, f16, bf16], ids=str)
@pytest.mark.parametrize("name", ["softmax", "rms_norm", "layer_norm"])
def test_rows_are_read_once(name, element, cols):
    kernel, views = optimized(
        lower(getattr(corpus, name), T=element), [(2, cols), (cols,), (cols,), (2, cols)]
    )
    found = accesses(kernel, without_leftovers(kernel.body))
    assert {size for _, _, size in found} == {16}
    assert {("load", "x", 16), ("store", "out", 16)} <= set(found)
    assert (run(kernel, views, [cols], (2,)).traces["x"].reads[: 2 * cols] == 1).all()


@ff.kernel(block=32)
def share_of_row(x: ff.Array[f32], out: ff.Array[f32]):
    row, cols = ff.block_id(), x.shape[1]
    total = 0.0
    for col in range(ff.thread_id(), cols, 32):
        total += x[row, col]
    total = ff.block_sum(total)
    for col in range(ff.thread_id(), x.shape[1], 32):
        out[row, col] = x[row, col] / total


def test_a_row_is_read_once_however_its_length_is_spelt():
    kernel, views = optimized(lower(share_of_row), [(2, 256)] * 2)
    assert (run(kernel, views, [], (2,)).traces["x"].reads[:512] == 1).all()


def test_packed_dot():
    kernel, _ = optimized(lower(corpus.packed_dot), [(2, 512), (512,), (2,)])
    assert set(accesses(kernel, kernel.body)) == {("load", "w", 16), ("load", "x", 16), ("store", "out", 4)}


def test_an_accumulator_stays_one_variable():
    kernel, _ = optimized(lower(corpus.softmax, T=f32), [(2, 256), (256,), (256,), (2, 256)])
    in_loops = {
        var
        for s in statements(kernel.body)
        if isinstance(s, ir.For)
        for inner in statements(s.body)
        for var in targets(inner)
    }
    assert sorted(hint_of(var.name) for var in in_loops if hint_of(var.name) in ("m", "s")) == ["m", "s"]
