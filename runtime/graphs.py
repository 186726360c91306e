"""Recording launches once, and repeating them with little work on the host."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from . import steps
from .device import Bytes, Device, Replay
from .errors import DeviceError
from .memory import Buffer
from .scalars import Scalar, current, scalars_in
from .steps import Step
from .tensors import is_tensor


class _Lease(Buffer):
    """Memory for an array that was made in a capture. When the array goes, that capture may use it again."""

    __slots__ = ("memory", "recorder", "shelf")

    def __init__(self, memory: Buffer, recorder: Recorder, device: Device) -> None:
        super().__init__(memory.handle, memory.size)
        self.memory, self.recorder, self.shelf = memory, weakref.ref(recorder), (device, memory.size)

    def __del__(self) -> None:
        if recorder := self.recorder():
            recorder.spare[self.shelf].append(self.memory)


class Recorder:
    """A capture in progress."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.spare: defaultdict[tuple[Device, int], list[Buffer]] = defaultdict(list)

    def add(self, step: Step) -> None:
        if self.steps and step.device is not self.steps[0].device:
            raise DeviceError(
                f"a graph runs on one device, but this one began on {self.steps[0].device} and {step.name} "
                f"is on {step.device}; capture a graph for each"
            )
        self.steps.append(step)

    def take(self, device: Device, size: int) -> Buffer:
        spare = self.spare[device, size]
        with steps.recording(None):
            return _Lease(spare.pop() if spare else device.pool.take(size), self, device)

    def upload(self, device: Device, buffer: Buffer, data: Bytes) -> None:
        """Every replay starts the array from these values, as the graph may go on to write it."""
        with steps.recording(None):
            values = device.pool.take(len(data))
        device.upload(values.handle, data)
        # An op may keep a table for later calls, which need not follow a replay.
        device.upload(buffer.handle, data)
        device.copy_buffer(buffer, values, len(data))


class Graph:
    """The work of an `ff.capture()` block."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._ready = False
        self._run: Replay | None = None
        self._lock = threading.Lock()
        # The steps that take an `ff.scalar`, with their arguments as they were given.
        self._given: dict[Step, tuple[Any, ...]] = {}
        self._users: dict[Scalar, list[Step]] = {}
        self._values: dict[Scalar, Any] = {}
        # Memory of other libraries, which choose the stream and must hear of writes.
        self._borrowed: list[Buffer] = []
        self._written: list[Buffer] = []

    def __len__(self) -> int:
        """The number of launches, clears and copies."""
        return len(self._steps)

    def __repr__(self) -> str:
        return f"<graph of {len(self)} steps{f' on {self._steps[0].device}' if self._steps else ''}>"

    def _finish(self, recorded: list[Step]) -> None:
        self._steps = [self._adopt(step) for step in recorded]
        self._values = {scalar: scalar._value for scalar in self._users}
        self._borrowed = _of_others([buffer for step in recorded for buffer in step.buffers])
        self._written = _of_others([buffer for step in recorded for buffer in step.written])
        # The user may give a tensor other memory, as `module.to(...)` does.
        self._storages = [b.owner.untyped_storage() for b in self._borrowed if is_tensor(b.owner)]
        if recorded:
            self._run = recorded[0].device.prepare_graph(self._steps)
        self._ready = True

    def _adopt(self, step: Step) -> Step:
        """A step that takes an `ff.scalar` gets a list of plain values, which replays rewrite."""
        found = scalars_in(step.scalars)
        if not found:
            return step
        own = step.with_scalars(list(current(step.scalars)))
        self._given[own] = tuple(step.scalars)
        for scalar in found:
            self._users.setdefault(scalar, []).append(own)
        return own

    def replay(self) -> None:
        """Queue the recorded work again, on the same arrays. Like a launch, it does not wait."""
        if not self._ready:
            raise RuntimeError("a graph can be replayed only after its ff.capture() block has ended cleanly")
        if self._run is None:
            return
        with self._lock:
            for buffer in self._borrowed:
                buffer.before_use(self._steps[0].device)
            if steps.observers and (steps.recorder.get() or any(steps.observers)):
                for step in self._steps:
                    given = self._given.get(step)
                    steps.submit(step if given is None else step.with_scalars(list(given)))
            else:
                self._run_with_current_values(self._run)
            for buffer in self._written:
                buffer.after_write()

    def _run_with_current_values(self, run: Replay) -> None:
        changed = {s: s._value for s, value in self._values.items() if s._value is not value}
        stale = {step: b"" for scalar in changed for step in self._users[scalar]}
        for scalar in changed:
            # If a value is refused, some steps may have taken it already.
            self._values[scalar] = None
        for step in stale:
            step.scalars[:] = current(self._given[step])
            stale[step] = step.plan.pack(step.scalars)
        run(stale)
        self._values |= changed


def _of_others(buffers: Sequence[Buffer]) -> list[Buffer]:
    return list({id(buffer.owner): buffer for buffer in buffers if buffer.owner is not None}.values())


@contextlib.contextmanager
def capture() -> Iterator[Graph]:
    """Record this thread's launches instead of running them. `graph.replay()` then runs them all."""
    if steps.recorder.get():
        raise RuntimeError("ff.capture() blocks can't nest; replay one graph inside the capture of another")
    graph, recorder = Graph(), Recorder()
    with steps.observing(), steps.recording(recorder):
        yield graph
    graph._finish(recorder.steps)
