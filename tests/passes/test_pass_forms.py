"""What each pass makes of a small body, in .ffir."""

import functools
import sys

import pytest
from pass_harness import GPU, parse, show

from fourfold.dsl.analysis.uniformity import Uniformity
from fourfold.dsl.analysis.usage import assignment_counts
from fourfold.dsl.analysis.webs import rename_webs
from fourfold.dsl.passes import optimize
from fourfold.dsl.passes.bounds_checks import add_bounds_checks
from fourfold.dsl.passes.coarsen import coarsen
from fourfold.dsl.passes.common_subexpressions import reuse_common_subexpressions
from fourfold.dsl.passes.dead_code import remove_dead_code
from fourfold.dsl.passes.debug import resolve_debug
from fourfold.dsl.passes.flatten import flatten
from fourfold.dsl.passes.hoist import hoist_invariants
from fourfold.dsl.passes.simplify import simplify
from fourfold.dsl.passes.tidy import tidy
from fourfold.dsl.passes.unroll import unroll
from fourfold.dsl.passes.vectorize import vectorize
from fourfold.dsl.validate import validate

PARAMS = "a: i32[?] order=dense aligned, b: i32[?] order=dense aligned, n: i32"


def kernel_of(body, params=PARAMS, options=""):
    """Semicolons stand for line ends."""
    lines = body.replace(";", "\n").replace("{", "{\n").replace("}", "\n}")
    return parse(f"kernel k({params}) {options} {{\n{lines}\n}}")


def assert_gives(step, before, after, params=PARAMS, options=""):
    result = step(kernel_of(before, params, options))
    validate(result)
    assert show(result) == show(kernel_of(after or before, params, options))


# A body that a pass must leave alone has None for its result.
FORMS = [
    (simplify, "x = 2; y = x; a[0] = n * 1 + y * 3 - 6", "a[0] = n"),
    (simplify, "i = global_id(); a[i // 3] = n % 8", "i = global_id(); a[quot(i, 3)] = n & 7"),
    (simplify, "a[0] = n // 3 + (1 << n)", None),
    (simplify, "a[0] = (n * 4 + 3) // 8", "a[0] = shr_in_range(n * 4, 3)"),
    (simplify, "a[0] = shr_in_range(n * 2 + 3, 2); a[1] = shr_in_range(n * 8 + 4, 2)", None),
    (simplify, "a[0] = shr_in_range(n * 4 + -1, 2)", None),
    (simplify, "x = 1; if global_id() < 0 { x = 2 }; a[x] = 0", "a[1] = 0"),
    (simplify, "x = n; for j in range(0, n, 1) { y = x; x = a[j]; b[j] = y }", None),
    (simplify, "x = 1; for j in range(0, 1, 1) { x = x + 2 }; a[x] = 0", "a[3] = 0"),
    (simplify, "for j in range(n, n, 1) { a[j] = 0 }; return; a[0] = 1", "return"),
    (remove_dead_code, "x = a[0]; if x > 0 { y = x }; old = atomic_add(b[0], 1)", "atomic_add(b[0], 1)"),
    (remove_dead_code, "local t: i32[2]; t[0] = a[0]; b[0] = 1", "b[0] = 1"),
    (remove_dead_code, "while a[0] > 0 { }", None),
    (reuse_common_subexpressions, "x = n * 3; if n > 0 { a[n * 3] = x }", "x = n * 3; if n > 0 { a[x] = x }"),
    (reuse_common_subexpressions, "if n > 0 { x = n * 3; a[0] = x }; a[1] = n * 3", None),
    (reuse_common_subexpressions, "x = a[0] + 1; a[0] = x; b[0] = a[0] + 1", None),
    (reuse_common_subexpressions, "y = n; x = y + 1; y = 0; a[x] = y + 1", None),
    (
        hoist_invariants,
        "for j in range(0, n, 1) { x = n * 2; y = x + j; a[y] = x }",
        "x = n * 2; for j in range(0, n, 1) { y = x + j; a[y] = x }",
    ),
    (hoist_invariants, "for j in range(0, n, 1) { x = b[0]; y = quot(8, n); a[j] = x + y }", None),
    (hoist_invariants, "x = 0; for j in range(0, n, 1) { a[j] = x; x = n }", None),
    (unroll, "for j in unroll(4, 0, -2) { a[j] = j }", "a[4] = 4; a[2] = 2"),
    (unroll, "for j in unroll(0, 2, 1) { if a[j] > 0 { break } }", None),
    (
        unroll,
        "for j in unroll(0, 2, 1) { if j >= n { continue }; a[j] = j }",
        "if 0 < n { a[0] = 0 }; if 1 < n { a[1] = 1 }",
    ),
    (
        functools.partial(resolve_debug, keep_assertions=False),
        'debug { fail(ValueError, "no") }; a[0] = 1',
        "a[0] = 1",
    ),
    (
        add_bounds_checks,
        "a[n] = 1",
        "if u32(n) < u32(extent(a)) { a[n] = 1 } "
        "else { fail(IndexError, \"an index into 'a' is out of bounds\") }",
    ),
    (tidy, "~t = a[0]; b[0] = ~t + 1", "b[0] = a[0] + 1"),
    (tidy, "~t = a[0]; a[0] = 1; b[0] = ~t", None),
    (tidy, "~t = a[0]; b[0] = select(n > 0, ~t, 0)", None),
    (
        tidy,
        "m = 0; while m < n { m.1 = m + a[0]; m.2 = m.1 + a[1]; m = m.2 + 1 }",
        "m = 0; while m < n { m = m + a[0]; m = m + a[1]; m = m + 1 }",
    ),
    (tidy, "m = 0; while m < n { m.1 = m + 1; a[0] = m; m = m.1 + 1 }", None),
    (tidy, "m = 0; while m < n { m.1 = m + 1; m = m.1 + m }", None),
    (tidy, "m = 0; while m < n { m.1 = m + 1; if a[0] > 0 { break }; m = m.1 + 1 }; a[0] = m", None),
    (coarsen, "i = global_id(); a[2 * i] = b[3 * i]", None),
    (coarsen, "i = global_id(); a[i] = 1; a[i + n * 4] = 2", None),
]


@pytest.mark.parametrize(("step", "before", "after"), FORMS, ids=[before for _, before, _ in FORMS])
def test_form(step, before, after):
    assert_gives(step, before, after)


RUNS = [
    ("b[n] = a[3] - a[2]", "~a_0, ~a_1 = load_run(a[2]); b[n] = ~a_1 - ~a_0"),
    ("a[n * 2] = 5; a[n * 2 + 1] = 6", "~value = 5; ~value.1 = 6; store_run(a[n * 2], ~value, ~value.1)"),
    ("b[n] = a[1] + a[2]", None),
    ("b[0] = a[n] + a[n + 1]", None),
    ("x = a[0]; a[n] = 1; b[0] = x + a[1]", None),
    ("a[0] = 1; a[1] = a[n]", None),
    ("a[0] = 1; if n > 0 { return }; a[1] = 2", None),
    ("if a[0] > 0 and a[1] > 0 { b[0] = 1 }", None),
    ("while a[0] < a[1] { a[0] = a[0] + 1 }", None),
]


@pytest.mark.parametrize(("before", "after"), RUNS)
def test_vectorize(before, after):
    assert_gives(vectorize, before, after, options="flat")


@pytest.mark.parametrize("body", ["x = a[0]; b[n] = 1; b[0] = x + a[1]", "a[0] = 1; a[1] = b[n]"])
def test_vectorize_keeps_the_order_of_aliased_accesses(body):
    assert_gives(vectorize, body, None, PARAMS.replace("aligned", "aligned alias_group=1"), "flat")


@pytest.mark.parametrize(
    ("layout", "offset"),
    [
        ("order=dense", "n * extent(a, 1) + 2"),
        ("order=rows offset", "offset(a) + (n * stride(a, 0) + 2)"),
        ("", "n * stride(a, 0) + 2 * stride(a, 1)"),
    ],
)
def test_flatten(layout, offset):
    params = f"a: i32[?, ?] {layout}, n: i32"
    result = simplify(flatten(kernel_of("a[n, 2] = 1", params)))
    assert show(result) == show(kernel_of(f"a[{offset}] = 1", params, "flat"))


def test_variables_take_no_name_of_an_array_or_function():
    kernel = kernel_of(
        "func f(x: i32) -> i32 { return x }; a.1 = a[0]; f.1 = @f(a.1); b.1 = n; b.1 = b.1 + f.1; a[0] = b.1"
    )
    assert {var.name for var in assignment_counts(rename_webs(kernel.body, kernel.scalars))}.isdisjoint("af")
    assert {var.name for var in assignment_counts(simplify(kernel).body)}.isdisjoint("abf")


def calls_made(function, *args):
    """A measure of work that does not depend on the machine."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return count


def backward_chain(size):
    starts = "; ".join(f"x{k} = 0" for k in range(size + 1))
    steps = "; ".join(f"x{k} = x{k + 1}" for k in range(size))
    return f"{starts}; for j in range(0, n, 1) {{ {steps}; x{size} = thread_id() }}; a[0] = x0"


def forward_chain(size):
    return "x0 = block_id(); " + "; ".join(f"x{k + 1} = x{k} + n; a[x{k}] = b[x{k} + 1]" for k in range(size))


def many_loops(size):
    loops = (
        f"for c{k} in range(thread_id(), n, 8) {{ s = s + b[block_id() * 64 + c{k}] }}"
        for k in range(size // 4)
    )
    return f"s = 0; {'; '.join(loops)}; t = block_sum(s); a[0] = t"


def many_exits(size):
    starts = "; ".join(f"x{k} = 0" for k in range(size))
    steps = "; ".join(f"x{k} = x{k} + j; if x{k} > a[j] {{ break }}" for k in range(size))
    return f"{starts}; for j in range(0, n, 1) {{ {steps} }}"


@pytest.mark.parametrize("body", [backward_chain, forward_chain, many_loops, many_exits])
@pytest.mark.parametrize("work", [Uniformity, lambda k: optimize(k, GPU)], ids=["uniformity", "optimize"])
def test_work_grows_linearly(work, body):
    small, large = (
        calls_made(work, kernel_of(body(size), options="cooperative block=8")) for size in (20, 100)
    )
    assert large < 6.5 * small
