"""Any text gives IR or a located error, and any IR that is accepted exports or gives a CompileError.

For a longer search, set FOURFOLD_FUZZ_RUNS, and FOURFOLD_FUZZ_SEED to look elsewhere.
"""

import functools
import os
import random
import re
from pathlib import Path

import pytest

from fourfold import CompileError
from fourfold.codegen.export import export_module
from fourfold.codegen.targets import TARGETS
from fourfold.dsl import ir, ops
from fourfold.dsl.text import format_kernels, parse_kernels
from fourfold.dsl.text.syntax import RESERVED, SYMBOLS
from fourfold.dsl.types import TYPES

RUNS = int(os.environ.get("FOURFOLD_FUZZ_RUNS", 160))
SEED = int(os.environ.get("FOURFOLD_FUZZ_SEED", 0))

# Small kernels export quickly, and these have what the op library lacks.
SAMPLES = """ffir 1
kernel flow(a: f32[?, ?], b: i32[?], n: i32 = 3, flag: bool = True) grid_rank=2 {
    func half(v: f32, m: i32) -> f32 {
        while m > 0 {
            return v * 0.5
        }
        return min(v, 1.0)
    }
    local sums: i32[2, 2]
    i = global_id(1)
    clear(sums)
    for k in range(n, 0, -2) {
        if k % 3 == 0 and not flag {
            continue
        } else if b[k] > n {
            break
        }
        sums[k & 1, 0] = b[i] // k << 1
    }
    debug {
        print("at ", i)
        fail(ValueError, "text")
    }
    a[global_id(), i] = @half(f32(sums[0, 0]), extent(a, 1)) + sqrt(select(flag, 2.0, -0.0))
}
kernel group(x: f32[?], counts: i32[?], n: i32) cooperative block=(8, 4) {
    func pick(u: i32, v: i32) -> i32 {
        return max(u, v)
    }
    shared tile: f32[32]
    t = flat_thread_id()
    tile[t] = x[block_id()]
    barrier()
    best = block_reduce(t, @pick)
    old = atomic_add(counts[best], 1)
    total = block_sum(tile[31 - t])
    other = subgroup_shuffle(old, subgroup_lane() + 1)
    votes = subgroup_ballot(t < n)
    atomic_max(x[other + popcount(votes)], total)
}
kernel rows(x: f16[?, ?], out: f16[?, ?]) cooperative block=64 {
    peak = 0.0
    for col in range(thread_id(), extent(x, 1), 64) {
        peak = max(peak, x[block_id(), col])
    }
    top = block_max(peak)
    for col.1 in range(thread_id(), extent(x, 1), 64) {
        out[block_id(), col.1] = x[block_id(), col.1] - top
    }
}
kernel stream(x: u8[?], y: f32[?], like: f32[?] any_rank, s: u32) {
    i = global_id()
    for k in unroll(0, 2, 1) {
        y[i] = y[i] * bitcast(u32(x[i] + k) ^ s, f32) + f32(extent(like, 0))
    }
}
kernel parts(p: u32[?, 2] fields=(f32, i32), one: i32[], x: f32 argument=v path=0, y: f32 argument=v path=1) {
    "A docstring."
    p[global_id(), 0] = bitcast(x / y, u32)
    one[] = stride(p, 0) + offset(p) + grid_size()
    return
}
kernel lowered(a: f32[?, ?] order=rows aligned row_multiple=4 offset alias_group=1 owned_run=4) lanes=4 flat {
    ~at = offset(a) + quot(global_id(), 2) * stride(a) + extent(a, 1)
    x, x.1 = load_run(a[~at])
    store_run(a[~at], x.1, f32(cast_in_range(x, i32)))
    atomic_add(a[0], -inf)
}
"""

TOKEN = re.compile(r'#@.*|".*?"|[~@]?[\w.]+|\s+|[<>=/!-]+|.')
OPTIONS = (
    "flat cooperative fast_math aligned any_rank offset lanes=2 block=1 block=(3,5) block=1024 grid_rank=8"
)
LAYOUTS = "order=dense order=rows alias_group=1 row_bound=1 row_multiple=64 owned_run=3 fields=(f32,f32)"
# A token that is swapped for one of its own kind often leaves the kernel valid.
KINDS = [
    list(TYPES),
    list(SYMBOLS.values()),
    list(ir.QUERIES),
    ["extent", "stride", "offset"],
    ["range", "unroll"],
    ["shared", "local"],
    ["break", "continue", "return"],
    ["?", "0", "1", "3"],
    ["0", "1", "2", "3", "4", "31", "32", "64", "-1", "8192", "65536", "2147483647", "-2147483648"],
    ["0.0", "-0.0", "0.5", "1.0", "2.0", "1e-45", "3.4e38", "inf", "nan"],
    [f"atomic_{op}" for op in ir.ATOMICS],
    [f"{scope}_{op}" for scope, names in ir.COLLECTIVES.items() for op in names],
    *([name for name, info in ops.OPS.items() if info.arity == arity] for arity in (1, 2, 3)),
]
WORDS = sorted({*RESERVED, *(word for kind in KINDS for word in kind), *TOKEN.findall(SAMPLES), "é", "\r"})
WRAPPERS = ["debug", "while True", "while False", "if False", "if global_id() > 0", "for w in unroll(3)"]


@functools.cache
def originals():
    """Reading the whole library also shows that all its exported IR is valid."""
    library = sorted((Path(__file__).parents[1] / "generated/ir").rglob("*.ffir"))
    firsts = [parse_kernels(path.read_text(encoding="utf-8"))[0] for path in library]
    assert firsts
    return [
        [format_kernels([k], spans=False) for k in kernels] for kernels in (parse_kernels(SAMPLES), firsts)
    ]


def swap_token(rng, text):
    tokens = TOKEN.findall(text)
    at = rng.choice([n for n, token in enumerate(tokens) if n > 2 and (token[0].isalnum() or token in WORDS)])
    kinds = [kind for kind in KINDS if tokens[at] in kind]
    tokens[at] = rng.choice(rng.choice(kinds or [[t for t in tokens if t.isidentifier()] or WORDS]))
    return "".join(tokens)


def swap_everywhere(rng, text):
    kind = rng.choice([kind for kind in KINDS if set(kind) & set(TOKEN.findall(text))] or KINDS)
    old, new = rng.choice([t for t in TOKEN.findall(text) if t in kind] or kind), rng.choice(kind)
    return "".join(new if token == old else token for token in TOKEN.findall(text))


def widen(rng, text):
    """Every float or integer gets another type."""
    old, new, number = rng.choice(
        [("f32", "f64", r"\d+\.\d+|inf|nan"), *(("i32", to, r"\d+") for to in ("u32", "i64", "u64"))]
    )
    head, brace, body = text.replace(old, new).partition("{")
    return head + brace + re.sub(rf"(?<![\w.])({number})(?![\w.\]])", rf"\1_{new}", body)


def rename(rng, text):
    old = rng.choice(re.findall(r"(\w+)(?::| =)", text) or ["k"])
    new = rng.choice(["~" + old, old + ".0", "main", "params", "é", "_", "threads", "self", "`if`", "x", "i"])
    return re.sub(rf"(?<![\w.]){old}(?![\w.(])", new, text)


def add_option(rng, text):
    head, brace, body = text.partition("{")
    at = rng.choice([match.end() for match in re.finditer(r"\]|\) *$", head)] or [0])
    return f"{head[:at]} {rng.choice(f'{OPTIONS} {LAYOUTS}'.split())} {head[at:]}{brace}{body}"


def edit_line(rng, text):
    lines = text.split("\n")
    at = rng.randrange(len(lines))
    line, jump = lines[at], rng.choice(["break", "continue", "return", "barrier()", 'fail(KeyError, "")'])
    wrapped = [rng.choice(WRAPPERS) + " {", line, "}"]
    lines[at : at + 1] = rng.choice([[], [line, line], [rng.choice(lines), line], [line, jump], wrapped])
    return "\n".join(lines)


def mutation(rng):
    text = rng.choice(originals()[rng.random() < 0.1])
    for _ in range(rng.choice((1, 1, 2, 2, 3, 5))):
        change = rng.choice(
            [swap_token, swap_everywhere, swap_everywhere, widen, rename, add_option, edit_line]
        )
        # Changes pile up only on text that is valid, or hardly any would get past the parser.
        if read(changed := change(rng, text)) is not None:
            text = changed
    return text


def token_soup(rng):
    soup = " ".join(rng.choices(WORDS, k=rng.choice((1, 2, 3, 5, 40))))
    frame = rng.choice(["%s", "kernel k(%s) {}", "kernel k() %s {}", "kernel k(a: f32[?], n: i32) {\n%s\n}"])
    return f"ffir 1\n{frame % soup}\n"


def damaged_bytes(rng):
    data = bytearray(rng.choice(originals()[0]).encode())
    at = rng.randrange(len(data))
    data[at : at + rng.choice((0, 1, 8, len(data)))] = rng.randbytes(rng.choice((0, 1, 4, 200)))
    return data.decode(*rng.choice([("latin-1",), ("utf-8", "surrogateescape"), ("utf-8", "ignore")]))


def read(text):
    try:
        return parse_kernels(text, "fuzz.ffir")
    except CompileError as error:
        span = error.span
        assert span.file == "fuzz.ffir" and span.text == re.split(r"\r\n?|\n", text)[span.line - 1], text
        return None
    except Exception as error:
        error.add_note(text)
        raise


def exports(text):
    """Whether the text is valid and compiles. Anything but a located CompileError is raised."""
    if not (kernels := read(text)):
        return False
    try:
        export = export_module("fuzz", "fuzz.ffir", kernels, list(TARGETS.values()), {})
        compile(export.files["python/fuzz.py"], "fuzz.py", "exec")
    except CompileError as error:
        assert error.span.line, text
        return False
    except Exception as error:
        error.add_note(text)
        raise
    for kernel in export.manifest.kernels:
        assert {*kernel.entry_points, *kernel.unsupported} == set(TARGETS), text
    return True


def test_mutations_of_real_kernels():
    rng = random.Random(SEED)
    texts = {mutation(rng) for _ in range(RUNS // 2)} - {text for group in originals() for text in group}
    assert sum(map(exports, sorted(texts))) > RUNS // 10


@pytest.mark.parametrize("make", [token_soup, damaged_bytes])
def test_garbage(make):
    rng = random.Random(SEED)
    assert sum(exports(make(rng)) for _ in range(RUNS)) < RUNS // 5
