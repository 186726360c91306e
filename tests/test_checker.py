"""`FOURFOLD_CHECK=1` on the interpreter: it finds each fault, and nothing else."""

import itertools
import operator
import re
import runpy
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import fourfold as ff
from fourfold import Array, Const, f32, i32, i64, u8, u32
from fourfold.runtime.interpreter import batch


@pytest.fixture(autouse=True)
def _checking(monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    with ff.device("interpreter"):
        yield


def message_of(error, kernel, *args, **launch):
    """The error's lines, with each position replaced by the code that stands there."""
    with pytest.raises(error) as raised:
        kernel(*args, **launch)
        ff.synchronize()
    lines = Path(__file__).read_text(encoding="utf-8").splitlines()
    place = rf"(?:{re.escape(__file__)}|test_checker\.py):(\d+)"
    return re.sub(place, lambda match: f"<{lines[int(match[1]) - 1].strip()}>", str(raised.value)).split("\n")


def test_the_manuals_example(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs/debugging.md").read_text(encoding="utf-8")
    code, message = re.search(r"```python\n(.*?)```\n\n```\n(.*?)\n```", manual, re.DOTALL).groups()
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(code)
    with pytest.raises(ff.RaceError) as raised:
        runpy.run_path("program.py")
    assert str(raised.value) == message


# Races

NOTHING, READ, WRITE, ATOMIC = range(4)


@ff.kernel(block=3)
def scripted(
    kinds: Array[i32], cells: Array[i32], waits: Array[i32], memory: Array[i32], SHARED: Const[bool]
):
    block, thread = ff.block_id(), ff.thread_id()
    tile = ff.shared(i32, 3)
    tile[thread] = 0
    ff.barrier()
    target = tile if SHARED else memory
    seen = 0
    for step in range(kinds.shape[0]):
        kind, cell = kinds[step, block, thread], cells[step, block, thread]
        if kind == READ:
            seen += target[cell]
        elif kind == WRITE:
            target[cell] = 1
        elif kind == ATOMIC:
            ff.atomic_add(target, cell, 1)
        if waits[step, block]:
            ff.barrier()


def racing_pairs(kinds, cells, waits, shared):
    """By the definition, over every pair of accesses."""
    pairs = set()
    for a, b in itertools.permutations(map(tuple, np.argwhere(kinds)), 2):
        same_block = a[1] == b[1]
        meet = cells[a] == cells[b] and (same_block or not shared)
        ordered = a[1:] == b[1:] or (same_block and waits[min(a[0], b[0]) : max(a[0], b[0]), a[1]].any())
        if meet and not ordered and (kinds[a] != kinds[b] or kinds[a] == WRITE):
            pairs.add(tuple((at[2], at[1], kinds[at], cells[at]) for at in (a, b)))
    return pairs


@pytest.mark.parametrize(("shared", "threads_in_a_batch"), [(True, 9), (False, 9), (False, 6), (False, 3)])
def test_random_accesses_race_exactly_when_the_definition_says(monkeypatch, shared, threads_in_a_batch):
    monkeypatch.setattr(batch, "_MAX_THREADS", threads_in_a_batch)
    rng, races, runs = np.random.default_rng(threads_in_a_batch), 0, 250
    verbs = {"reads": READ, "writes": WRITE, "atomically updates": ATOMIC}
    for _ in range(runs):
        # Many harmless accesses crowd the records, and one or two others may race with any of them.
        shape = (4, rng.integers(1, 4), 3)
        kinds = np.int32(rng.choice([READ, ATOMIC]) * (rng.random(shape) < rng.random()))
        kinds.flat[rng.integers(kinds.size, size=rng.integers(1, 3))] = rng.integers(1, 4)
        cells, waits = rng.integers(3, size=shape, dtype=np.int32), np.int32(rng.random(shape[:2]) < 0.7)
        expected = racing_pairs(kinds, cells, waits, shared)
        try:
            scripted(kinds, cells, waits, np.zeros(3, np.int32), shared, blocks=shape[1])
            assert not expected
        except ff.RaceError as error:
            named = re.findall(r"thread (\d) of block (\d) (.*) \w+\[(\d)\]", str(error))
            assert tuple((int(t), int(b), verbs[verb], int(at)) for t, b, verb, at in named) in expected
            races += 1
    assert runs / 5 < races < runs * 4 / 5


def test_threads_that_write_one_element():
    @ff.kernel
    def run(x: Array[f32]):
        x[ff.global_id(0), ff.global_id(1) // 2] = 1.0

    store = "x[ff.global_id(0), ff.global_id(1) // 2] = 1.0"
    assert message_of(ff.RaceError, run, ff.zeros((1, 2)), threads=(1, 2)) == [
        "data race in run: nothing orders these two accesses",
        f"<{store}>: thread (0, 1) writes x[0, 0]",
        f"    {store}",
        f"<{store}>: thread (0, 0) writes x[0, 0]",
        f"    {store}",
        "hint: let only one thread write each element, or use an atomic",
    ]


def test_the_first_thread_of_a_large_launch_against_the_last():
    @ff.kernel
    def run(x: Array[i32], last: i32):
        i = ff.global_id()
        x[i] = i
        if i == last:
            ff.atomic_max(x, 0, i)

    x = ff.zeros(200_000, i32)
    run(x, 0, threads=len(x))
    assert message_of(ff.RaceError, run, x, len(x) - 1, threads=len(x))[1::2] == [
        "<x[i] = i>: thread 0 writes x[0]",
        "<ff.atomic_max(x, 0, i)>: thread 199999 atomically updates x[0]",
        "hint: the threads of a launch run in any order; use atomics for both, or two launches",
    ]


@pytest.mark.parametrize("collective", [ff.block_sum, ff.block_scan, ff.block_broadcast, ff.subgroup_max])
def test_a_collective_is_no_barrier(collective):
    @ff.kernel(block=4)
    def run(x: Array[f32], wait: bool):
        t = ff.thread_id()
        x[t] = 1.0
        total = collective(1.0)
        if wait:
            ff.barrier()
        x[4 + t] = x[3 - t] + total

    run(ff.zeros(8), True, blocks=1)
    assert "reads x[3]" in message_of(ff.RaceError, run, ff.zeros(8), False, blocks=1)[3]


def test_a_shared_barrier_does_not_order_global_memory():
    @ff.kernel(block=2)
    def exchange(x: Array[i32], out: Array[i32]):
        t, common = ff.thread_id(), ff.shared(i32, 2)
        common[t] = x[1 - t]
        ff.shared_barrier()
        out[t] = common[1 - t]

    x, out = ff.asarray(np.array([3, 4], np.int32)), ff.zeros(2, i32)
    exchange(x, out, blocks=1)
    assert out.numpy().tolist() == [3, 4]
    with pytest.raises(ff.RaceError, match=r"reads x\[0\]"):
        exchange(x, x, blocks=1)


@ff.kernel
def copy(target: Array[i32], source: Array[i32]):
    at = ff.global_id(0), ff.global_id(1)
    target[at] = source[at]


@pytest.mark.parametrize("wrap", [np.asarray, ff.asarray], ids=["host", "device"])
def test_arguments_that_share_memory(wrap):
    x = wrap(np.zeros((4, 4), np.int32))
    copy(x, x, threads=(4, 4))
    copy(x[:, ::2], x[:, 1::2], threads=(4, 2))
    copy(x[:2], x[:1:-1], threads=(2, 4))
    lines = message_of(ff.RaceError, copy, x[2:, 1:3], x.T[::-1][:2, 1:3], threads=(2, 2))
    assert [line.partition(">: ")[2] for line in lines[1:4:2]] == [
        "thread (1, 1) reads source[1, 1]",
        "thread (0, 1) writes target[0, 1]",
    ]
    assert lines[-1] == "hint: these two arguments share memory; pass a copy of one"


def test_arguments_of_different_widths_that_share_memory():
    @ff.kernel
    def run(words: Array[u32], bytes: Array[u8], byte: i32):
        i = ff.global_id()
        words[i] = u32(bytes[(4 * i + byte) % len(bytes)])

    words = ff.zeros(2, u32)
    run(words, words.view(u8), 3, threads=2)
    lines = message_of(ff.RaceError, run, words, words.view(u8), 7, threads=2)
    assert lines[1].endswith("thread 1 reads bytes[3]") and lines[3].endswith("thread 0 writes words[0]")


class Pair(NamedTuple):
    left: f32
    right: f32


def test_neighbouring_bytes_fields_and_launches_do_not_race():
    @ff.kernel
    def run(bytes: Array[u8], pairs: Array[Pair], shift: i32):
        i = ff.global_id()
        mine = ff.local(i32, 2)
        mine[0] += i
        bytes[(i + shift) % 4] = mine[0]
        if i % 2:
            pairs[i // 2].left += 1.0
        else:
            pairs[i // 2].right = pairs[i // 2].right + 2.0

    bytes, pairs = ff.zeros(4, u8), ff.zeros((2, 2))
    run(bytes, pairs, 0, threads=4)
    run(bytes, pairs, 1, threads=4)
    assert bytes.numpy().tolist() == [3, 0, 1, 2] and pairs.numpy().tolist() == [[2, 4], [2, 4]]


def test_memory_follows_the_arrays_and_not_the_accesses():
    @ff.kernel(block=256)
    def run(x: Array[f32], unwritten: Array[f32], passes: i32):
        for _ in range(passes):
            value = x[(ff.thread_id() + 1) % 256] + unwritten[0]
            ff.barrier()
            x[ff.thread_id()] = value
            ff.barrier()

    large = ff.zeros(2**22)
    run(large[-256:], large[:-256], 1, blocks=1)
    tracemalloc.start()
    try:
        run(large[-256:], large[:-256], 200, blocks=1)
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


# Unwritten shared memory, and bounds


def test_each_block_starts_with_unwritten_shared_memory():
    @ff.kernel(block=(2, 2))
    def run(out: Array[i32], lazy_block: i32):
        row, column = ff.thread_id(0), ff.thread_id(1)
        tile = ff.shared(i32, (2, 2))
        if ff.block_id() != lazy_block or row == 0:
            tile[row, column] = 1
        ff.barrier()
        ff.atomic_add(out, 0, tile[column, row])

    run(ff.zeros(1, i32), -1, blocks=3)
    read = "ff.atomic_add(out, 0, tile[column, row])"
    assert message_of(ff.RaceError, run, ff.zeros(1, i32), 2, blocks=3) == [
        f"tile[1, 0] is read before any thread has written it (in run, <{read}>, thread (0, 1) of block 2)",
        f"    {read}",
    ]


def test_an_atomic_reads_unless_it_only_replaces():
    @ff.kernel(block=2)
    def run(out: Array[i32], first: Const[str]):
        count = ff.shared(i32, 1)
        if first == "add":
            ff.atomic_add(count, 0, 1)
        elif first == "swap":
            out[ff.thread_id()] = ff.atomic_exchange(count, 0, 1)
        else:
            ff.atomic_exchange(count, 0, 1)
        ff.barrier()
        out[ff.thread_id()] = count[0]

    out = np.zeros(2, np.int32)
    run(out, "set", blocks=1)
    assert out.tolist() == [1, 1]
    for first in ("add", "swap"):
        assert "count[0] is read before" in message_of(ff.RaceError, run, out, first, blocks=1)[0]


def test_an_index_may_not_spill_into_the_next_row_or_block():
    @ff.kernel(block=4)
    def run():
        tile = ff.shared(f32, (2, 3))
        tile[0, ff.thread_id()] = 0.0

    store = "tile[0, ff.thread_id()] = 0.0"
    assert message_of(IndexError, run, blocks=2) == [
        f"tile[0, 3] is out of bounds for shape (2, 3) (in run, <{store}>, thread 3 of block 0)",
        f"    {store}",
    ]


def test_a_failed_assertion_names_a_thread_and_comes_before_the_fault_that_it_guards():
    @ff.kernel
    def run(x: Array[f32]):
        i = ff.global_id()
        assert 2 * i < len(x), "too short"
        x[2 * i] = 1.0

    assert message_of(AssertionError, run, ff.zeros(4), threads=4) == [
        'too short (in run, <assert 2 * i < len(x), "too short">, thread 2)'
    ]
    ff.synchronize()


# Overflow


@ff.func
def arithmetic(name, a, b):
    if name == "add":
        return a + b
    if name == "sub":
        return a - b
    if name == "mul":
        return a * b
    if name == "floordiv":
        return a // b
    if name == "pow":
        return a**b
    return -a if name == "neg" else abs(a)


@pytest.mark.parametrize("type", [i32, i64], ids=str)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "pow", "neg", "abs"])
def test_arithmetic_overflows_exactly_when_pythons_result_does_not_fit(name, type):
    @ff.kernel
    def run(out: Array[type], a: type, b: type):
        out[0] = arithmetic(name, a, b)

    low, high = type.bounds
    root, out = int(high**0.5), ff.zeros(1, type)
    edges = [low, low + 1, low // 2, -root - 1, -2, -1, 1, 2, 3, root, root + 1, high // 2 + 1, high]
    for a, b in itertools.product(edges, [0, 1, 2, 3, 30, 31, 32, 62, 63, 64] if name == "pow" else edges):
        exact = getattr(operator, name)(*(a, b)[: 1 if name in ("neg", "abs") else 2])
        if low <= exact <= high:
            run(out, a, b, threads=1)
            assert out.item() == exact
        else:
            with pytest.raises(OverflowError, match=f"overflows {type}"):
                run(out, a, b, threads=1)


@ff.func
def square(value):
    return value * value


def test_only_threads_that_run_an_operation_can_overflow_it():
    @ff.kernel
    def run(x: Array[i32], limit: i32):
        value = x[ff.global_id()]
        x[ff.global_id()] = value * value if value < limit else 0
        if value < limit and square(value) > 0:
            x[ff.global_id()] += 1

    x = np.int32([3, 50_000])
    run(x, 100, threads=2)
    assert x.tolist() == [10, 0]
    assert message_of(OverflowError, run, np.int32([3, 50_000]), 2**20, threads=2)[0] == (
        "50000 * 50000 overflows i32 (in run, <x[ff.global_id()] = value * value if value < limit else 0>, "
        "thread 1)"
    )


def test_what_wraps_by_definition_is_no_fault():
    @ff.kernel
    def run(x: Array[i32], small: Array[ff.i8]):
        big = x[0]
        x[1], x[2], x[3], small[0] = i32(u32(big) * u32(big)), big << 4, (-big - 1) % -1, big
        for k in range(big - 1, big, 7):
            x[4] = k

    x, small = np.int32([2**31 - 1, 0, 0, 0, 0]), np.int8([0])
    run(x, small, threads=1)
    assert [*x[1:], *small] == [1, -16, 0, 2**31 - 2, -1]


@ff.func
def summed(how, x, total):
    value = x[ff.thread_id()]
    if how == "atomic":
        ff.atomic_add(total, 0, value)
    else:
        ff.atomic_max(total, 0, how(value))


@pytest.mark.parametrize("how", [ff.block_sum, ff.subgroup_sum, ff.block_scan, "atomic"])
def test_sums_across_threads_overflow(how):
    @ff.kernel(block=2)
    def run(x: Array[i32], total: Array[i32]):
        summed(how, x, total)

    total = np.int32([0])
    run(np.int32([2**30, 2**30 - 1]), total, blocks=1)
    assert total[0] == 2**31 - 1
    assert "overflows i32" in message_of(OverflowError, run, np.int32([2**30] * 2), total * 0, blocks=1)[0]


def test_a_packed_dot_overflows_its_total():
    @ff.kernel
    def run(x: Array[i32]):
        x[0] = ff.dot4_i8(u32(0xFF02), u32(0x0101), x[0])

    x = np.int32([2**31 - 2])
    run(x, threads=1)
    assert x[0] == 2**31 - 1
    assert "overflows i32" in message_of(OverflowError, run, x, threads=1)[0]
