"""The oracle: CPython runs a case's own text, one thread after another, watching for the four faults.

The only change to the text is a `yield` at each barrier and collective, where a thread waits for the others.
"""

import ast
import functools
import itertools
import math
import operator
import types

import ml_dtypes
import numpy as np
from fuzz_numbers import MATHS, TYPES, Undefined, exact, i32, maximum, meet, minimum, plain, u32

DTYPES = {name: np.dtype(f"{name[0]}{int(name[1:]) // 8}") for name in TYPES if name != "bf16"}
DTYPES |= {"bf16": np.dtype(ml_dtypes.bfloat16), "bool": np.dtype(bool)}
_ELEMENTS = {dtype: TYPES.get(name, bool) for name, dtype in DTYPES.items()}
# What a case's buffers and views are written with.
HOST_NAMES = {"np": np, "bfloat16": ml_dtypes.bfloat16, "nan": math.nan, "inf": math.inf, "math": math}
_COMBINERS = {"sum": operator.add, "min": minimum, "max": maximum}
_ATOMICS = {"add": operator.add, "min": minimum, "max": maximum, "exchange": lambda old, new: new}
_ATOMICS |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_ATOMICS["compare_exchange"] = lambda old, expected, new: new if old == expected else old
_WAITING = {"barrier", "block_reduce", "block_scan", "block_broadcast", "subgroup_shuffle", "subgroup_ballot"}
_WAITING |= {f"{scope}_{name}" for scope in ("block", "subgroup") for name in _COMBINERS}
_SEVERAL = object()
_MAX_STEPS = 200_000


class _Yields(ast.NodeTransformer):
    def __init__(self):
        self.generators, self.function = set(), None

    def visit_FunctionDef(self, node):
        self.function = node.name
        return self.generic_visit(node)

    def visit_While(self, node):
        node.body.insert(0, ast.Expr(ast.Call(ast.Name("_step", ast.Load()), [], [])))
        return self.generic_visit(node)

    def visit_Call(self, node):
        self.generic_visit(node)
        waits = getattr(node.func, "attr", None) in _WAITING
        if not waits and getattr(node.func, "id", None) not in self.generators:
            return node
        self.generators.add(self.function)
        return ast.Yield(node) if waits else ast.YieldFrom(node)


class _Array:
    """`history` is of the whole buffer, by `grain` bytes; a local array needs none."""

    def __init__(self, launch, data, history=None, start=0, grain=1, unwritten=False):
        self.launch, self.data, self.element = launch, data, _ELEMENTS[data.dtype]
        self.shape = tuple(map(i32, data.shape))
        self.history, self.start, self.grain = history, start, grain
        self.written = set() if unwritten else None

    def _reach(self, index, access):
        index = tuple(map(plain, index)) if isinstance(index, tuple) else (plain(index),)
        address = self.start
        for position, extent, stride in zip(index, self.data.shape, self.data.strides, strict=True):
            if not 0 <= position < extent:
                raise Undefined("an index out of bounds")
            address += position * stride
        if self.written is not None:
            if access != "write" and index not in self.written:
                raise Undefined("a read of unwritten shared memory")
            self.written.add(index)
        if self.history is not None:
            for at in range(address, address + self.data.itemsize, self.grain):
                self._note(self.history.setdefault(at, {}), access)
        return index

    def _note(self, accesses, access):
        """Threads may share an element only to read it, or to apply one atomic that commutes."""
        block, thread, phase = now = self.launch.block, self.launch.thread, self.launch.phase
        for earlier, (its_block, its_thread, its_phase) in list(accesses.items()):
            if its_block == block and (its_thread == thread or its_phase < phase):
                continue
            if earlier != access or "write" in access or "exchange" in access:
                raise Undefined("a data race")
            now = block if its_block == block else _SEVERAL, _SEVERAL, phase
        accesses[access] = now

    def __getitem__(self, index):
        return self.element(self.data.item(self._reach(index, "read")))

    def __setitem__(self, index, value):
        self.data[self._reach(index, "write")] = plain(self.element(value))

    def atomic(self, index, *operands, name):
        index = self._reach(index, name)
        old = self.element(self.data.item(index))
        self.data[index] = _ATOMICS[name](old, *map(self.element, operands)).value
        return old


def _range(*bounds):
    common, *values = meet(*bounds, i32(0)) if all(type(b) is int for b in bounds) else meet(*bounds)
    passes = range(*values[: len(bounds)])
    if passes[1000:]:
        raise Undefined("a long loop")
    return map(common.of, passes)


def _load(data, offset, to):
    return to(sum(data[offset + k].value << 8 * k for k in range(to.bits // 8)))


def _collective(name, arguments):
    """Each thread's result, from each thread's arguments."""
    scope, _, operation = name.partition("_")
    values, count = [each[0] for each in arguments if each], len(arguments)
    if operation in ("broadcast", "shuffle"):
        if scope == "block" and not 0 <= arguments[0][1] < count:
            raise Undefined("no such thread")
        return [values[plain(source) % count] for _, source in arguments]
    if operation == "ballot":
        return [u32(sum(bool(value) << lane for lane, value in enumerate(values)))] * count
    if not values:
        return [None] * count
    combine = arguments[0][1] if len(arguments[0]) > 1 else _COMBINERS.get(operation, operator.add)
    if combine is operator.add and (values[0].is_float or values[0].low):
        # The terms may be added in any order.
        (exact if values[0].is_float else values[0].result)(sum(abs(each.value) for each in values))
    prefixes = list(itertools.accumulate(values, combine))
    return prefixes if operation == "scan" else [prefixes[-1]] * count


class _Launch:
    def __init__(self, subgroup_size):
        self.width, self.buffers, self.steps = subgroup_size, [], 0
        self.block, self.thread, self.phase, self.shared = (), 0, 0, {}

    def names(self):
        ff = types.SimpleNamespace(
            **MATHS,
            **{name: lambda *args, name=name: (name, args) for name in _WAITING},
            **{f"atomic_{name}": functools.partial(_Array.atomic, name=name) for name in _ATOMICS},
            kernel=self._kernel,
            func=lambda function: function,
            unroll=lambda items: items,
            load=_load,
            local=lambda element, shape: _Array(self, np.zeros(shape, DTYPES[element.__name__])),
            shared=self._shared,
            global_id=self._global_id,
            grid_size=lambda axis=0: i32(self.grid[axis]),
            block_id=lambda axis=0: i32(self.block[axis]),
            thread_id=lambda axis=0: i32(self.positions[self.thread][axis]),
            subgroup_size=lambda: i32(self.width),
            subgroup_id=lambda: i32(self.thread // self.width),
            subgroup_lane=lambda: i32(self.thread % self.width),
        )
        python = {"min": minimum, "max": maximum, "range": _range, "len": lambda array: array.shape[0]}
        return {**HOST_NAMES, **TYPES, **python, "ff": ff, "Array": list, "_step": self._step}

    def _step(self):
        self.steps += 1
        if self.steps > _MAX_STEPS:
            raise Undefined("a long loop")

    def _kernel(self, function=None, block=1):
        self.shape = block if isinstance(block, tuple) else (block,)
        return function or (lambda function: function)

    def _global_id(self, axis=0):
        if not self.cooperates:
            return i32(self.block[axis])
        return i32(self.block[axis] * self.shape[axis] + self.positions[self.thread][axis])

    def _shared(self, element, shape):
        """Every thread of a block declares the same arrays in the same order."""
        self.declared[self.thread] += 1
        data = np.zeros(shape, DTYPES[element.__name__])
        fresh = _Array(self, data, {}, grain=data.itemsize, unwritten=True)
        return self.shared.setdefault(self.declared[self.thread], fresh)

    def _arguments(self, kernel, given):
        owners = [next((b for b in self.buffers if np.may_share_memory(b, x)), None) for x in given]
        histories = {id(buffer): {} for buffer in self.buffers}
        for value, owner, annotation in zip(given, owners, kernel.__annotations__.values(), strict=True):
            if owner is None:
                yield annotation(value)
                continue
            grain = min(x.itemsize for x, other in zip(given, owners, strict=True) if other is owner)
            yield _Array(self, value, histories[id(owner)], value.ctypes.data - owner.ctypes.data, grain)

    def run(self, kernel, *given, threads=None, blocks=None):
        self.cooperates, grid = bool(blocks), threads or blocks
        self.grid = grid if isinstance(grid, tuple) else (grid,)
        self.positions = list(np.ndindex(self.shape)) if blocks else [()]
        arguments = list(self._arguments(kernel, given))
        for block in np.ndindex(self.grid):
            self.block, self.phase, self.shared, self.declared = block, 0, {}, [0] * len(self.positions)
            self._run_block(lambda: (yield from kernel(*arguments) or ()))

    def _run_block(self, body):
        count = len(self.positions)
        threads, waits = [body() for _ in range(count)], [None] * count
        results = dict.fromkeys(range(count))
        subgroups = [range(first, min(count, first + self.width)) for first in range(0, count, self.width)]
        while results:
            for self.thread, result in results.items():
                try:
                    waits[self.thread] = threads[self.thread].send(result)
                except StopIteration:
                    waits[self.thread] = None, ()
            groups = [group for group in subgroups if "subgroup" in str(waits[group[0]][0])]
            results = {}
            for group in groups or [range(count)]:
                name, *others = {waits[thread][0] for thread in group}
                if others:
                    raise Undefined("threads wait in different places")
                if name:
                    self.phase += name == "barrier"
                    results.update(zip(group, _collective(name, [waits[t][1] for t in group]), strict=True))


@functools.lru_cache(64)
def evaluate(text, subgroup_size):
    """A case's buffers after its launch."""
    launch = _Launch(subgroup_size)
    names = launch.names()
    exec(compile(ast.fix_missing_locations(_Yields().visit(ast.parse(text))), "<case>", "exec"), names)
    buffers = names["buffers"]()
    launch.buffers = list(buffers.values())
    try:
        names["launch"](functools.partial(launch.run, names["fuzzed"]), **buffers)
    except ZeroDivisionError:
        raise Undefined("a float divided by zero") from None
    return buffers
