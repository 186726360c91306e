"""The `.ffir` text form: round trips, messages, limits and a mutation fuzzer."""

import dataclasses
import math
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from fourfold.dsl import ir, ops, tile
from fourfold.dsl import language as ff
from fourfold.dsl.definitions import KernelDefinition, Source, func
from fourfold.dsl.errors import CompileError, Span
from fourfold.dsl.frontend.kernel import compile_kernel
from fourfold.dsl.language import f16, f32, f64, i32, i64, u8, u32, vec2
from fourfold.dsl.text import format_kernels, parse_kernels, syntax
from fourfold.dsl.text.parser import MAX_CHARACTERS
from fourfold.dsl.traverse import all_statements, operands, subexpressions
from fourfold.dsl.types import BOOL, F32, F64, I32, I64, U32, U64, Array
from fourfold.dsl.validate import MAX_DEPTH


class Hit(NamedTuple):
    distance: f32
    index: i32


@func
def silu(x: f32) -> f32:
    if x < -80.0:
        return 0.0
    return x / (1.0 + ff.exp(-x))


@func
def nearer(a: Hit, b: Hit) -> Hit:
    return a if a.distance <= b.distance else b


def independent(
    a: Array[f16], raw: Array[u8], points: Array[vec2], like: Array[f64], shift: vec2, n: i64 = -3
):
    """Two "lines",
    with a \\ and é."""
    i, j = ff.global_id(), ff.global_id(1)
    seen = ff.local(u32, (2, 2))
    for k in range(like.shape[-1], 0, -2):
        if k % 3 == 0:
            continue
        elif k > n and not k & 8:
            break
        else:
            seen[k & 1, 0] += ~u32(k) >> 1
    while seen[0, 0] > 7:
        seen[0, 0] //= 2
    if i >= ff.grid_size():
        ff.fail(IndexError, "past\tthe end")
        return
    assert j >= 0, "negative"
    print("at", i, j)
    a[i, j] = silu(ff.load(raw, i, f32)) if j else -0.0
    points[i] += shift * f32(f64(0.1) * n)


def cooperative(hits: Array[Hit], counts: Array[i32], total: Array[f32]):
    t = ff.thread_id()
    tile = ff.shared(f32, 256)
    tile[t] = hits[ff.block_id()].distance
    ff.barrier()
    best = ff.block_reduce(hits[t], nearer)
    before = ff.atomic_compare_exchange(counts, best.index, 0, ff.block_scan(t))
    ff.atomic_add(total, before, ff.block_sum(tile[255 - t]) + ff.block_broadcast(best.distance, 3))
    votes = ff.subgroup_ballot(ff.subgroup_lane() < ff.subgroup_size() - ff.subgroup_id())
    counts[t] = ff.subgroup_shuffle(ff.subgroup_max(t), 1) + ff.popcount(votes)


@func
def shortest(total: f32, a: f32, b: f32) -> f32:
    return min(total, a + b)


def tiled(a: Array[f32], out: Array[f32]):
    part = tile.load(a, (0, 0), (16, 16), 1.0)
    tile.store(out, (0, 0), tile.contract(part, part.T, part, shortest))


# What only passes make.
LOWERED = """\
ffir 1

kernel coarse(
    a: f32[?, ?] order=rows aligned row_multiple=4 row_bound=64 offset alias_group=1 owned_run=4,
) block=128 lanes=4 flat fast_math {
    ~at = offset(a) + quot(global_id(), 2) * stride(a) + extent(a, 1)
    x, x.1 = load_run(a[~at])
    store_run(a[~at], x.1, f32(cast_in_range(x, i64)))
    atomic_max(a[0], -inf)
}

kernel laid_out() cooperative block=(8, 4) {
    shared tile: bf16[32]
    for k in unroll(1, 3) {
        tile[flat_thread_id()] = bitcast(thread_id(1) + k, f32)
        shared_barrier()
    }
    for k.1 in pipelined(0, 8, 1, 3) {
        barrier()
    }
}
"""


@pytest.fixture(scope="module")
def kernels():
    sources = (KernelDefinition(Source(f), f.__name__) for f in (independent, cooperative, tiled))
    return [compile_kernel(source).kernel for source in sources] + parse_kernels(LOWERED)


def positions(kernel):
    nodes = (kernel, *kernel.functions, *all_statements(kernel))
    return [(n.span.file_name, n.span.line, n.span.start, n.span.end) for n in nodes]


def assert_round_trip(kernels):
    text = format_kernels(kernels)
    parsed = parse_kernels(text)
    assert parsed == list(kernels)
    assert list(map(positions, parsed)) == list(map(positions, kernels))
    assert format_kernels(parsed) == text


def in_kernel(body):
    return f"ffir 1\nkernel k(a: f32[?], n: i32) {{\n{body}\n}}\n"


def assigning(*values):
    return ir.Kernel("k", (), tuple(ir.Assign(ir.Var(f"x.{n}", v.type), v) for n, v in enumerate(values)))


def test_kernels_round_trip(kernels):
    assert_round_trip(kernels)
    assert_round_trip([])
    assert parse_kernels(format_kernels(kernels, spans=False)) == kernels
    assert format_kernels(kernels[3:], spans=False) == LOWERED


def test_the_samples_use_every_node_and_field(kernels):
    statements = [stmt for kernel in kernels for stmt in all_statements(kernel)]
    arrays = [array for kernel in kernels for array in kernel.arrays.values()]
    nodes = [*kernels, *statements, *(array.layout for array in arrays), *arrays]
    nodes += [part for kernel in kernels for part in (*kernel.params, *kernel.functions)]
    nodes += [expr for stmt in statements for expr in subexpressions(*operands(stmt))]
    kinds = {kind for kind in vars(ir).values() if isinstance(kind, type) and dataclasses.is_dataclass(kind)}
    # Only code generation makes an Instruction, after the last form that is saved as text.
    kinds -= {ir.Stmt, ir.Instruction, Span, ir.Type}
    wanted = {(k, f.name) for k in kinds for f in dataclasses.fields(k)}
    used = {
        (type(n), f.name) for n in nodes for f in dataclasses.fields(n) if getattr(n, f.name) != f.default
    }
    assert wanted - used == {(ir.Query, "type"), (ir.Dimension, "type")}


def test_random_expressions_round_trip():
    rng = random.Random(1)
    types = (BOOL, I32, U32, F32)
    signatures = [
        (name, given, result)
        for name, info in ops.OPS.items()
        for type in types
        for given in [info.operands or ((BOOL, type, type) if name == "select" else (type,) * info.arity)]
        if name not in ops.CONVERSIONS and (result := ops.result_type(name, given))
    ]
    infix = [signature for signature in signatures if signature[0] in syntax.SYMBOLS]
    leaves = {BOOL: (True, False), I32: (-2, 3), U32: (7,), F32: (-0.0, 1.5, -math.inf)}

    def build(name, given, result, depth):
        return ir.Op(name, tuple(grow(type, depth - 1) for type in given), result)

    def grow(type, depth):
        if depth == 0 or rng.random() < 0.15:
            return ir.Literal(rng.choice(leaves[type]), type)
        return build(*rng.choice([s for s in infix if s[2] is type]), depth)

    assert_round_trip([assigning(*(build(*signature, 4) for signature in signatures * 2))])


def test_literals_round_trip():
    bits = np.random.default_rng(2).integers(0, 2**64, 200, np.uint64)
    edges = [math.nan, math.inf, -math.inf, -0.0, 0.0, 1e-45, 3.4028234e38, 1e16, 7.038531e-26, 7.0385307e-26]
    values = [ir.Literal(v, F32) for v in np.float32(edges).tolist() + bits.view(np.float32).tolist()]
    values += [ir.Literal(v, F64) for v in [*edges, 5e-324, *bits.view(np.float64).tolist()]]
    values += [ir.Literal(v, type) for type in (I32, U32, I64, U64) for v in type.bounds]
    assert_round_trip([assigning(*values)])
    assert "= 0.1\n" in format_kernels([assigning(ir.Literal(float(np.float32(0.1)), F32))], spans=False)


@pytest.mark.parametrize(
    "name",
    [
        *sorted(syntax.RESERVED),
        "exp",
        "f32",
        "shared",
        "print",
        "range",
        "ffir",
        "größe",
        "a·b",
        "℘",
        "नाम",
        "𐐀",
    ],
)
def test_any_identifier_names_anything(name):
    var, one = ir.Var(name, I32), ir.Literal(1, I32)
    function = ir.Function(
        name,
        (var,),
        (I32,),
        (
            ir.Return(
                (var,),
            ),
        ),
    )
    value = ir.Call(name, (ir.Load(name, (var,), I32),), I32)
    body = (ir.Assign(var, one), ir.Store(name, (var,), value), ir.Clear(name))
    kernel = ir.Kernel("k", (), body, (ir.ArrayDecl(name, I32, (2,), "local"),), (function,))
    assert_round_trip([kernel])
    if name in ("kernel", "func", "debug", "nan", "größe"):
        assert_round_trip([ir.Kernel(name, (ir.ScalarParam(ir.Var("x", I32), name),), ())])


@pytest.mark.parametrize(
    "text",
    [
        "\n",
        "a\n\nb\r\n",
        '"\\"',
        "\\n",
        "#@ 1:2-3",
        "\0\x7f\x85\u2028\ufeff",
        "\ud83d\ude00😀\U000e0001",
        " ",
    ],
)
def test_any_text_stays_text(text):
    span = Span("folder/" + text.replace("\\", ""), 3, 1, 2)
    body = (ir.Fail("ValueError", text, span=span), ir.Print(("", text, ""), (ir.Literal(1, I32),) * 2))
    kernels = [ir.Kernel("k", (), body, doc=text)]
    assert_round_trip(kernels)
    assert all(line.isprintable() for line in format_kernels(kernels).split("\n"))


def test_positions_name_no_folder(kernels):
    text = format_kernels(kernels[:1])
    assert text.count('"test_ir_text.py"') == 1
    assert str(Path(__file__).parent) not in text


def test_a_statement_without_a_position_points_into_the_text():
    (kernel,) = parse_kernels(in_kernel('  x = 1  # note\ny = 2  #@ "k.py" 7:4-9'), "k.ffir")
    assert [stmt.span for stmt in kernel.body] == [Span("k.ffir", 3, 2, 7), Span("k.py", 7, 4, 9)]


def test_files_as_editors_save_them(kernels):
    text = format_kernels(kernels)
    for variant in (
        text.replace("\n", "\r\n"),
        "\ufeff" + text,
        text.rstrip(),
        "\n# note\n" + text.replace("\n", " \t\n\n"),
    ):
        assert format_kernels(parse_kernels(variant)) == text


def test_spellings_for_writing_by_hand():
    loose = "x: f32 = add(\n  1_f32, cast(n, f32),\n)\nfor i in range(0, n, 1) { if (i > 2) { break } }"
    plain = "x = 1.0 + f32(n)\nfor i in range(n) {\nif i > 2 {\nbreak\n}\n}"
    assert parse_kernels(in_kernel(loose)) == parse_kernels(in_kernel(plain))


def test_operators_bind_as_in_python():
    source = "1 | 6 ^ 3 & 100 - 7 - 2 * -3 // 4 % 5 << 1 + 1"

    def value(expr):
        if isinstance(expr, ir.Literal):
            return np.int32(expr.value)
        return ops.evaluate(expr.op, [value(arg) for arg in expr.args], expr.type)

    for length in range(1, len(source.split()) + 1, 2):
        text = " ".join(source.split()[-length:])
        assert value(parse_kernels(in_kernel(f"x = {text}"))[0].body[0].value) == eval(text)


def test_a_whole_message_points_into_the_text_despite_a_written_position():
    with pytest.raises(CompileError) as caught:
        parse_kernels(in_kernel('\ta[0] = n #@ "k.py" 9:0-4'), "k.ffir")
    assert str(caught.value) == (
        "k.ffir:3: a value stored in 'a' must be f32, not i32\n"
        '    \ta[0] = n #@ "k.py" 9:0-4\n'
        "    \t^^^^^^^^"
    )


@pytest.mark.parametrize(
    ("text", "culprit", "message"),
    [
        ("", "", "an .ffir text starts with the line `ffir 1`"),
        ("ffir 2\n$", "ffir 2", "this is version 2 of the .ffir format, but this fourfold reads up to 1"),
        ("ffir 1\nkernel k() {", "", "the text ends inside a kernel"),
        ("ffir 1\nkernel k {}", "{", "expected '(', not '{'"),
        ("ffir 1\nkernel k() {}\nkernel k() {}", "k", "the kernel 'k' is defined twice"),
        ("ffir 1\nkernel k() fast {}", "fast", "there is no option 'fast' here"),
        ("ffir 1\nkernel k() flat=1 {}", "flat", "the option 'flat' takes no value"),
        ("ffir 1\nkernel k() lanes {}", "lanes", "the option 'lanes' needs a value"),
        ("ffir 1\nkernel k(x: float) {}", "float", "expected a type such as f32"),
        (in_kernel("x = $"), "$", "unexpected '$'"),
        (in_kernel("x = 1 +"), "", "expected an expression, not the end of the line"),
        (in_kernel("x = 1 < 2 < 3"), "<", "did not expect '<' here"),
        (in_kernel("x = n + 1.0"), "+", "add does not take (i32, f32)"),
        (in_kernel("x = y"), "y", "'y' is read before it is assigned"),
        (in_kernel("x = a"), "a", "the array 'a' needs an index"),
        (in_kernel("x = b[0]"), "b", "there is no array 'b'"),
        (in_kernel("x = gamma(1.0)"), "gamma", "there is no operation 'gamma'"),
        (in_kernel("x = @f(1)"), "@f", "no function 'f' is defined before this"),
        (in_kernel("x = 1e39"), "1e39", "f32 can't hold the literal 1e39"),
        (in_kernel("x = 1_u8"), "1_u8", "a number can't have the type 'u8'"),
        (in_kernel("x = " + "9" * 41), "9" * 41, "a number has 40 characters at most"),
        (in_kernel("x, y = 1"), "1", "this has 1 result, not 2"),
        (in_kernel("nan = 1"), "nan", "nan is a constant"),
        (in_kernel("x = barrier()"), "barrier", "barrier has no result"),
        (in_kernel("exp(1.0)"), "exp", "exp(...) is not a statement"),
        (in_kernel("clear()"), "clear", "clear takes 1 argument, not 0"),
        (in_kernel('print("a)'), '"', "this string does not end on its line"),
        (in_kernel('print("\\q")'), '"\\q"', "this string has a bad escape, \\q"),
        (in_kernel("x = 1 #@ here"), "#@ here", "this is not a source position"),
        (in_kernel("debug { local t: f32[2] }"), "local", "this belongs at the top level of a kernel"),
    ],
)
def test_messages(text, culprit, message):
    with pytest.raises(CompileError) as caught:
        parse_kernels(text)
    span = caught.value.span
    assert (caught.value.message, span.text[span.start : span.end]) == (message, culprit)


NESTINGS = {
    "sum": lambda n: "x = n" + " + 1" * n,
    "difference": lambda n: "x = " + "n - (" * n + "n" + ")" * n,
    "negation": lambda n: "x = " + "-" * n + "n",
    "call": lambda n: "x = " + "clamp(n, n, " * n + "n" + ")" * n,
    "block": lambda n: "if True {\nx = 1\n} else {\nx = 1\n" * n + "}\n" * n,
    "loop": lambda n: "".join(f"for i.{k} in range(n) {{\nx = 1\n" for k in range(n)) + "}\n" * n,
    "chain": lambda n: "if True {\n} else " * n + "{\nx = 1\n}",
}


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_nesting_works_up_to_the_limit_and_is_refused_past_it(nest):
    assert_round_trip(parse_kernels(in_kernel(nest(MAX_DEPTH - 2))))
    for depth in (MAX_DEPTH - 1, 3000):
        with pytest.raises(CompileError, match=f"nested deeper than the limit of {MAX_DEPTH}"):
            parse_kernels(in_kernel(nest(depth)))


def test_oversized_text_is_refused():
    with pytest.raises(CompileError, match=f"over the limit of {MAX_CHARACTERS} characters"):
        parse_kernels("ffir 1\n" + " " * MAX_CHARACTERS)


def test_printing_does_not_import_lark():
    code = "import sys, fourfold.dsl.text as t; t.format_kernels([]); print('lark' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_the_examples_in_the_reference_parse():
    page = (Path(__file__).parents[1] / "docs" / "ir.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```\n(ffir .*?)```", page, re.DOTALL)
    assert format_kernels(parse_kernels(example), spans=False) == example


def kind_of(token):
    return "word" if token[0].isalpha() or token[0] in "~@" else "number" if token[0].isdigit() else "mark"


def mutate(rng, text, pool):
    """Most changes keep the syntax, so that they reach the reader and the validator."""
    choice = rng.random()
    parts = text.splitlines(keepends=True) if choice < 0.25 else TOKEN.findall(text)
    at = rng.choice([n for n, part in enumerate(parts) if not part.isspace()])
    if choice < 0.35:
        parts[at : at + 1] = rng.choice([[], [parts[at]] * 2, [rng.choice(parts), parts[at]]])
    elif choice < 0.4:
        parts.insert(at, chr(rng.choice([rng.randrange(128), rng.randrange(0x110000)])))
    else:
        parts[at] = rng.choice(
            [token for token in pool if choice > 0.9 or kind_of(token) == kind_of(parts[at])]
        )
    return "".join(parts)


TOKEN = re.compile(r'#@.*|".*?"|[~@]?[\w.]+|\s+|[<>=/!-]+|.')
ODDITIES = [
    "2147483648",
    "0",
    "1e999",
    "1_u64",
    "1.5_i32",
    "nan",
    "True",
    "bool",
    "()",
    "[]",
    "(0, 0)",
    "-",
    '""',
    "`if`",
]


def test_any_text_gives_kernels_or_a_located_error(kernels):
    """Set FOURFOLD_FUZZ_RUNS for a longer search."""
    rng, runs = random.Random(3), int(os.environ.get("FOURFOLD_FUZZ_RUNS", 400))
    texts = [format_kernels([kernel], spans) for kernel in kernels for spans in (True, False)]
    pool = sorted({token for text in texts[1::2] for token in TOKEN.findall(text)}) + ODDITIES
    accepted = 0
    for _ in range(runs):
        text = rng.choice(texts)
        for _ in range(rng.choice((1, 1, 2, 3))):
            text = mutate(rng, text, pool)
        try:
            parsed = parse_kernels(text, "fuzz.ffir")
        except CompileError as error:
            span = error.span
            assert span.file == "fuzz.ffir" and span.text == re.split(r"\r\n?|\n", text)[span.line - 1], text
            assert "^" in str(error) and span.start <= len(span.text), text
        else:
            assert_round_trip(parsed)
            accepted += 1
    assert runs // 50 < accepted < runs // 2
