"""Work for a device as data, so that a capture can keep it and a profile can time it.

Warm launches know nothing of this. While anyone observes, they miss their caches, and so take the long way,
through `submit`.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .settings import check_setting

if TYPE_CHECKING:
    from .device import Device
    from .graphs import Recorder
    from .memory import Buffer


@dataclass(eq=False)
class Step:
    """One launch, clear or copy. It holds the buffers that it uses."""

    name: str
    device: Device
    function: Callable[..., object]
    arguments: tuple[Any, ...]
    buffers: Sequence[Buffer]
    written: Sequence[Buffer]
    # The bytes that it moves if it reads or writes all of each array once.
    traffic: int
    # A launch's function is its plan, whose arguments are the arrays and a list of the scalars.
    is_launch: bool = False

    def run(self) -> None:
        self.function(*self.arguments)

    @property
    def plan(self) -> Any:
        return self.function if self.is_launch else None

    @property
    def scalars(self) -> list[Any]:
        return self.arguments[1] if self.is_launch else []

    def with_scalars(self, scalars: list[Any]) -> Step:
        return replace(self, arguments=(self.arguments[0], scalars))


# Takes a step, and a function that runs it, which it must call.
Listener = Callable[[Step, Callable[[], object]], object]

# One entry for each capture or listener, on any thread.
observers: list[Listener | None] = []
recorder: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("fourfold_capture", default=None)

OBSERVED = "observed"
_lock = threading.Lock()
_setting: Any = check_setting
_usual_setting = _setting.__reduce__()[2]


@contextlib.contextmanager
def observing(listener: Listener | None = None) -> Iterator[None]:
    """Every cache of launches has `check_setting()` in its key. In here, that gives what no key holds."""
    with _lock:
        observers.append(listener)
        _setting.__setstate__((str, (OBSERVED,), None, None))
    try:
        yield
    finally:
        with _lock:
            observers.remove(listener)
            if not observers:
                _setting.__setstate__(_usual_setting)


@contextlib.contextmanager
def recording(into: Recorder | None) -> Iterator[None]:
    token = recorder.set(into)
    try:
        yield
    finally:
        recorder.reset(token)


def lasting(buffer: Buffer) -> Buffer:
    """What a step must hold to keep a buffer's memory. A capture may then reuse that for later arrays."""
    return getattr(buffer, "memory", buffer)


def submit(step: Step) -> None:
    if capture := recorder.get():
        capture.add(step)
    else:
        _run(step, [listener for listener in observers if listener])


def _run(step: Step, listeners: Sequence[Listener]) -> None:
    if listeners:
        listeners[0](step, lambda: _run(step, listeners[1:]))
    else:
        step.run()


def refuse_in_capture(doing: str) -> None:
    if observers and recorder.get():
        raise RuntimeError(
            f"can't {doing} inside ff.capture(), where nothing has run yet; keep results in device arrays, "
            "and read them after graph.replay()"
        )
