"""Runs IR on the interpreter, watching for what lockstep execution hides: races and false promises."""

import dataclasses
import math
import textwrap
from typing import NamedTuple

import numpy as np

from fourfold.dsl import ir
from fourfold.dsl.frontend.kernel import compile_kernel
from fourfold.dsl.passes import Options, pipeline
from fourfold.dsl.passes.specialize import specialize
from fourfold.dsl.text import format_kernels, parse_kernels
from fourfold.dsl.traverse import contains
from fourfold.dsl.validate import validate
from fourfold.runtime.interpreter.batch import batches
from fourfold.runtime.interpreter.machine import Machine
from fourfold.runtime.interpreter.memory import Memory

GPU = Options()
ALL_OPTIONS = (GPU, Options(unroll=True), Options(cpu=True), Options(checked=True))


def parse(text):
    (kernel,) = parse_kernels("ffir 1\n" + textwrap.dedent(text))
    return kernel


def show(kernel):
    return format_kernels([kernel], spans=False)


def lower(kernel, **bindings):
    return compile_kernel((kernel.specialize(**bindings) if bindings else kernel).definition).kernel


class View(NamedTuple):
    buffer: np.ndarray
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def addresses(self):
        indices = np.indices(self.shape).reshape(len(self.shape), math.prod(self.shape))
        return self.start + np.array(self.strides, np.int64) @ indices


def dense_strides(shape):
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def view_of(array):
    return View(array.reshape(-1), 0, array.shape, dense_strides(array.shape))


def random_view(rng, dtype, shape, form="dense"):
    """Random elements amid random padding, so that a stray write shows."""
    start, strides = {"offset": 16, "misaligned": 1}.get(form, 0), dense_strides(shape)
    if form in ("padded", "ragged"):
        pitch = -(-shape[-1] // 16) * 16 + (16 if form == "padded" else 1)
        strides = dense_strides((*shape[:-1], pitch))
    elif form in ("strided", "reversed"):
        strides = tuple(stride * (2 if form == "strided" else -1) for stride in strides)
    reach = sum(max(0, extent - 1) * abs(stride) for extent, stride in zip(shape, strides, strict=True))
    size = start + reach + 40
    if np.dtype(dtype).kind in "iub":
        data = rng.integers(0, 2**32, size) if dtype == np.uint32 else rng.integers(-100, 100, size)
    else:
        data = rng.normal(size=size)
    return View(data.astype(dtype), reach if form == "reversed" else start, shape, strides)


def layout_of(view, group, bounded):
    """The most that is true of a view."""
    last = view.shape[-1] if view.shape else 1
    combined = 16 | math.gcd(last, *view.strides[:-1])
    dense = view.strides == dense_strides(view.shape)
    return ir.Layout(
        order="dense" if dense else "rows" if view.strides[-1] == 1 else "strided",
        aligned=view.start * view.buffer.itemsize % 16 == 0,
        row_multiple=combined & -combined if len(view.shape) > 1 else 1,
        row_bound=max(64, 1 << (last - 1).bit_length()) if bounded else 0,
        offset=bool(view.start or group),
        alias_group=group,
    )


def specialized(kernel, views, bounded=True):
    sharers = [[i for i, other in enumerate(views) if other.buffer is view.buffer] for view in views]
    layouts = [
        layout_of(view, group[0] + 1 if len(group) > 1 else 0, bounded)
        for view, group in zip(views, sharers, strict=True)
    ]
    same_as = [
        next(i for i in group if views[i][1:] == view[1:]) for view, group in zip(views, sharers, strict=True)
    ]
    return specialize(kernel, layouts, same_as)


class Trace:
    """A copy of one buffer, and which threads touched each element."""

    def __init__(self, buffer):
        self.data, self.reads = buffer.copy(), np.zeros(len(buffer), int)
        # The least and the greatest thread, of those that access and of those that write.
        self.least, self.greatest = np.full((2, len(buffer)), 2**40), np.full((2, len(buffer)), -1)

    def note(self, addresses, threads, is_write):
        np.add.at(self.reads, addresses, int(not is_write))
        for row in range(1 + is_write):
            np.minimum.at(self.least[row], addresses, threads)
            np.maximum.at(self.greatest[row], addresses, threads)

    def has_race(self):
        return bool(((self.greatest[1] >= 0) & (self.least[0] != self.greatest[0])).any())

    def shares_runs(self, length):
        starts = np.arange(0, len(self.data), length)
        least, greatest = (
            np.minimum.reduceat(self.least[1], starts),
            np.maximum.reduceat(self.greatest[1], starts),
        )
        return bool((least < greatest).any())


class _Watcher(Machine):
    """The interpreter itself checks that each run is aligned, and between the array's ends."""

    def load(self, array, address, mask):
        self._note(array, address, mask, False)
        return super().load(array, address, mask)

    def store(self, array, address, values, mask):
        self._note(array, address, mask, True)
        super().store(array, address, values, mask)

    def _note(self, array, address, mask, is_write):
        if (name := array.decl.name) in self.traces:
            threads = self.running(mask)
            addresses = np.broadcast_to(address, self.batch.count)[threads]
            assert self.inside[name][addresses].all(), f"an access falls between the elements of {name}"
            self.traces[name].note(addresses, threads + self.batch.first * self.batch.block_size, is_write)


@dataclasses.dataclass
class Outcome:
    traces: dict[str, Trace]
    failures: set[str]


def run(kernel, views, scalars, grid):
    decls = [param for param in kernel.params if isinstance(param, ir.ArrayDecl)]
    copies = {id(view.buffer): Trace(view.buffer) for view in views}
    outcome, memory, inside = Outcome({}, set()), {}, {}
    for decl, view in zip(decls, views, strict=True):
        trace = outcome.traces[decl.name] = copies[id(view.buffer)]
        memory[decl.name] = Memory(decl, trace.data, np.int64(view.start), view.shape, view.strides)
        inside[decl.name] = np.bincount(view.addresses(), minlength=len(view.buffer)) > 0
    values = {var.name: var.type.dtype.type(x) for var, x in zip(kernel.scalars, scalars, strict=True)}
    for batch in batches(kernel, grid):
        machine = _Watcher(kernel, batch, memory, lambda stmt: outcome.failures.add(stmt.error))
        machine.traces, machine.inside = outcome.traces, inside
        machine.run(values)
    for decl in decls:
        trace, owned = outcome.traces[decl.name], decl.layout.owned_run
        assert contains(kernel.body, ir.Barrier) or not trace.has_race(), f"threads race on {decl.name}"
        assert owned == 1 or not trace.shares_runs(owned), f"threads share a run of {decl.name}"
    return outcome


def assert_same(got, wanted, regroups):
    """Bit for bit, unless the kernel `regroups` float sums."""
    assert got.failures == wanted.failures
    for name, trace in wanted.traces.items():
        ours, theirs = got.traces[name].data, trace.data
        if regroups and theirs.dtype.kind not in "iub":
            # A sum that differs in its last bits may round to the neighbouring narrow float.
            tolerance = 1e-5 if theirs.itemsize >= 4 else 2**-7
            np.testing.assert_allclose(
                ours.astype(float), theirs.astype(float), tolerance, 1e-5, err_msg=name
            )
        else:
            bits = f"u{theirs.itemsize}"
            np.testing.assert_array_equal(ours.view(bits), theirs.view(bits), err_msg=name)


def check_passes(kernel, views, scalars, grid, options=ALL_OPTIONS, regroups=False, bounded=True):
    """Every pass leaves a valid kernel with the original's results. Gives the first options' final kernel."""
    wanted, seen, finals = run(kernel, views, scalars, grid), set(), []
    for each in (*options, dataclasses.replace(options[0], grid_multiple=math.gcd(grid[-1], 16))):
        current = kernel
        for name, step in {"specialize": lambda k: specialized(k, views, bounded), **pipeline(each)}.items():
            current = step(current)
            if current in seen:
                continue
            seen.add(current)
            try:
                validate(current)
                assert_same(run(current, views, scalars, grid), wanted, regroups)
            except Exception as error:
                error.add_note(f"after {name}, with {each}, on {[v[1:] for v in views]}:\n{show(current)}")
                raise
        finals.append(current)
    return finals[0]
