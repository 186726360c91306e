"""What every device offers. A driver fills in the abstract methods from source text and a manifest entry."""

from __future__ import annotations

import abc
import contextvars
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from ..codegen.manifest import EntryPoint
from ..codegen.targets import Target
from ..dsl.errors import error_class
from .errors import DeviceError
from .memory import Buffer, Pool
from .steps import Step, lasting, observers, recorder, submit

if TYPE_CHECKING:
    from .spec import Spec

Kind = Literal["gpu", "cpu"]
Bytes = NDArray[np.uint8]
# Queues one launch, given the handle of each buffer in binding order, and the parameter block.
Launch = Callable[[Sequence[Any], bytes], None]
# Queues a graph's steps, given the new parameter block of each whose scalars have changed.
Replay = Callable[[Mapping[Step, bytes]], None]

# The devices of the enclosing `with` blocks, innermost last.
chosen: contextvars.ContextVar[tuple[Device, ...]] = contextvars.ContextVar("fourfold_device", default=())


@dataclass(frozen=True)
class Limits:
    max_block: int
    max_shared_bytes: int
    max_buffer_bytes: int
    # Which of f64, i64 and u64 kernels may use.
    wide_types: frozenset[str]


class Program(abc.ABC):
    """One compiled entry point."""

    @abc.abstractmethod
    def prepare(self, groups: tuple[int, int]) -> Launch: ...

    def prepare_with_maps(self, groups: tuple[int, int], arrays: Sequence[Spec]) -> Launch:
        """For an entry point with tensor maps, given the array of each."""
        raise DeviceError("this device has no tensor maps")


@dataclass(frozen=True, eq=False)
class StatusWord:
    """Where a program records its first failure."""

    buffer: Buffer
    kernel: str
    entry: EntryPoint


class Device(abc.ABC):
    """A place to run kernels. In a `with` block it is where new arrays go and NumPy arguments are taken.

    Work runs in the order in which it was queued, from whichever thread. `upload`, `clear` and `copy` may
    also overwrite the bytes up to the next multiple of 4, which every buffer has.
    """

    backend: str
    # Its number among its driver's devices, where other libraries know it by that.
    ordinal = 0

    def __init__(self, name: str, kind: Kind, limits: Limits, target: Target | None) -> None:
        self.name, self.kind, self.limits, self.target = name, kind, limits, target
        self.index = 0
        # Whether it was opened by the process that this one forked from, and so can't be used.
        self.inherited = False
        self.pool = Pool(self)
        self.programs: dict[tuple[str, EntryPoint], Program] = {}
        self.unread_status: dict[StatusWord, None] = {}
        self.errors: list[Exception] = []

    def __enter__(self) -> Self:
        chosen.set((*chosen.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        chosen.set(chosen.get()[:-1])

    def __str__(self) -> str:
        return f"{self.backend}:{self.index}"

    def __repr__(self) -> str:
        return f"<device {self} {self.name!r} ({self.kind})>"

    def synchronize(self) -> None:
        """Wait for all launches, and raise the first error that one of them recorded."""
        self.finish()
        self.raise_failures()

    def raise_failures(self) -> None:
        for status in list(self.unread_status):
            self.unread_status.pop(status, None)
            code = np.zeros(1, np.uint32)
            self.download(status.buffer.handle, 0, code.view(np.uint8))
            if code[0]:
                self.clear(status.buffer.handle, status.buffer.size)
                failure = status.entry.failures[int(code[0]) - 1]
                self.record_failure(failure.error, failure.message, status.kernel, failure.source)
        if self.errors:
            first, self.errors = self.errors[0], []
            raise first

    def record_failure(self, error: str, message: str, kernel: str, source: str) -> None:
        if not self.errors:
            self.errors.append((error_class(error) or DeviceError)(f"{message} (in {kernel}, {source})"))

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on what `work` queues."""
        self.finish()
        start = time.perf_counter()
        work()
        self.finish()
        return time.perf_counter() - start

    def fill_buffer(self, buffer: Buffer, data: Bytes) -> None:
        """`upload`, as a capture sees it. The next two are the same for `clear` and `copy`."""
        if observers and (capture := recorder.get()):
            capture.upload(self, buffer, data)
        else:
            self.upload(buffer.handle, data)

    def clear_buffer(self, buffer: Buffer) -> None:
        if observers:
            held = [lasting(buffer)]
            submit(Step("(clear)", self, self.clear, (buffer.handle, buffer.size), held, held, buffer.size))
        else:
            self.clear(buffer.handle, buffer.size)

    def copy_buffer(self, target: Buffer, source: Buffer, size: int) -> None:
        if observers:
            held, arguments = [lasting(target), lasting(source)], (target.handle, source.handle, size)
            submit(Step("(copy)", self, self.copy, arguments, held, held[:1], 2 * size))
        else:
            self.copy(target.handle, source.handle, size)

    def prepare_graph(self, steps: Sequence[Step]) -> Replay:
        """A driver that can repeat work more cheaply than from a list does so here."""
        calls = [(step.function, step.arguments) for step in steps]

        def replay(changed: Mapping[Step, bytes]) -> None:
            for function, arguments in calls:
                function(*arguments)

        return replay

    def flush(self) -> None:  # noqa: B027
        """Start any work that is being held back for a larger batch, without waiting for it."""

    def handle_at(self, handle: Any, offset: int) -> Any:
        """What to bind for an array that starts `offset` bytes into a buffer."""
        return handle

    def use_stream(self, stream: int) -> None:
        """Queue this thread's work on a CUDA stream from now on, after all earlier work on any stream."""
        raise DeviceError(f"{self} has no streams")

    def current_stream(self) -> int:
        """A CUDA stream that all of this thread's later work will follow."""
        raise DeviceError(f"{self} has no streams")

    def order_before(self, stream: int) -> None:
        """Make later work on a CUDA stream wait for all that this device has queued."""
        raise DeviceError(f"{self} has no streams")

    @abc.abstractmethod
    def allocate(self, size: int) -> Any:
        """A handle to new memory. Raises MemoryError if there is none."""

    @abc.abstractmethod
    def free(self, handle: Any) -> None: ...

    @abc.abstractmethod
    def upload(self, handle: Any, data: Bytes) -> None:
        """Write to the start of a buffer. `data` may change as soon as this returns."""

    @abc.abstractmethod
    def download(self, handle: Any, offset: int, data: Bytes) -> None:
        """Wait for earlier work, and read into `data`."""

    @abc.abstractmethod
    def clear(self, handle: Any, size: int) -> None: ...

    @abc.abstractmethod
    def copy(self, target: Any, source: Any, size: int) -> None:
        """The driver's own copy between the starts of two buffers."""

    @abc.abstractmethod
    def compile(self, source: str, entry: EntryPoint) -> Program: ...

    @abc.abstractmethod
    def finish(self) -> None:
        """Wait for all queued work."""
