"""What a case is, and what it is given to measure with."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import lang as ff
from ..runtime.device import Device
from ..runtime.discovery import devices_of
from . import inputs
from .results import COPY, OUR_CUDA, Peer, Row, Target, check, describe
from .timing import SCALES, time_launches, wall_clock


@dataclass(frozen=True)
class Case:
    """`measure` checks its result, raising WrongResult, and then yields a row for each peer."""

    name: str
    measure: Callable[[Bench], Iterator[Row]]
    # Whether it is measured on each device, or only once.
    per_device: bool = True
    # The share of our own CUDA speed that the card's other backends are held to, if any.
    share_of_cuda: float | None = None

    def rows(self, bench: Bench) -> Iterator[Row]:
        """What `measure` yields, and then each piece of work against our own CUDA."""
        firsts: dict[str, Row] = {}
        for row in self.measure(bench):
            firsts.setdefault(row.work, row)
            yield row
        if self.share_of_cuda is None:
            return
        on_card = functools.cache(lambda: firsts if bench.card is bench.device else bench.rows_on_card(self))

        def seconds(work: str) -> float:
            return on_card()[work].value or 0.0

        for work, row in firsts.items():
            # On CUDA itself this only keeps the time, for the backends that come after.
            peer = bench.peer(OUR_CUDA, (self.name, work), functools.partial(seconds, work))
            if bench.card is not bench.device:
                yield replace(row, peer=peer, target=Target("speed", self.share_of_cuda))


class Bench:
    """One device in one run. `peers` holds the times that the run's devices share."""

    def __init__(self, device: Device, peers: dict[Hashable, Peer]) -> None:
        self.device, self._peers = device, peers
        self.scale = SCALES["interpreter" if device.backend == "interpreter" else device.kind]

    @functools.cached_property
    def card(self) -> Device:
        """The same hardware through CUDA if it can be had, so that every backend meets the same peers."""
        if self.device.kind != "gpu" or self.device.backend == "cuda":
            return self.device
        return next((cuda for cuda in devices_of("cuda") if cuda.name in self.device.name), self.device)

    @functools.cached_property
    def torch_device(self) -> str | None:
        """PyTorch's name for this hardware, if it is installed and can use it."""
        if importlib.util.find_spec("torch") is None:
            return None
        if self.device.kind == "cpu":
            return "cpu"
        usable = self.card.backend == "cuda" and importlib.import_module("torch").cuda.is_available()
        return str(self.card) if usable else None

    def speed_target(self, cuda: float, others: float | None = None) -> Target | None:
        """Targets for speed hold on GPUs only."""
        bound = cuda if self.device.backend == "cuda" else others
        return Target("speed", bound) if bound and self.device.kind == "gpu" else None

    def upload(self, *hosts: NDArray[Any]) -> list[ff.DeviceArray]:
        return [ff.asarray(host, device=self.device) for host in hosts]

    def time(self, launch: Callable[..., object], arrays: Sequence[ff.DeviceArray]) -> float:
        """The device's seconds for `launch(*arrays)`, with nothing served from a cache."""
        count = self.scale.copies(sum(array.nbytes for array in arrays))
        sets = [arrays, *([_duplicate(array) for array in arrays] for _ in range(count - 1))]
        return time_launches(self.device.time, launch, sets, self.scale.repeats)

    def peer(self, name: str, work: Hashable, measure: Callable[[], float]) -> Peer:
        """A peer's time, measured once for this hardware. Its failure costs only the comparison."""
        hardware = self.card if self.device.kind == "gpu" else self.scale
        if (hardware, name, work) not in self._peers:
            try:
                found = Peer(name, measure())
            except Exception as error:
                found = Peer(name, problem=describe(error))
            self._peers[hardware, name, work] = found
        return self._peers[hardware, name, work]

    def rows_on_card(self, case: Case) -> dict[str, Row]:
        with self.card:
            return {row.work: row for row in case.measure(Bench(self.card, self._peers))}

    def torch_peer(self, work: Hashable, measure: Callable[[Any], float]) -> Peer:
        """`measure` is given the torch module."""
        if self.torch_device is None:
            return Peer("torch", problem="PyTorch is not installed, or can't use this device")
        return self.peer("torch", work, lambda: measure(importlib.import_module("torch")))

    def tensors(self, *hosts: NDArray[Any]) -> list[Any]:
        torch = importlib.import_module("torch")
        return [torch.from_numpy(host).to(self.torch_device, copy=True) for host in hosts]

    def time_torch(self, launch: Callable[..., object], tensors: Sequence[Any]) -> float:
        """As `time`. PyTorch's default stream is the one that the CUDA device times."""
        count = self.scale.copies(sum(tensor.nbytes for tensor in tensors))
        sets = [tensors, *([tensor.clone() for tensor in tensors] for _ in range(count - 1))]
        timer = wall_clock() if self.torch_device == "cpu" else self.card.time
        return time_launches(timer, launch, sets, self.scale.repeats)

    def finish_torch(self) -> None:
        if self.torch_device != "cpu":
            importlib.import_module("torch").cuda.synchronize(self.torch_device)

    def array_peers(
        self, work: Hashable, launch: Callable[..., Any], hosts: Sequence[Any], verify: Callable[[Any], None]
    ) -> Iterator[Peer]:
        """NumPy on a CPU, or CuPy if it is installed. `launch` takes that module and the arrays."""

        def measure(module: Any, finish: Callable[[], object], to_host: Callable[[Any], Any]) -> float:
            verify(to_host(launch(module, *map(module.array, hosts))))
            count = self.scale.copies(sum(host.nbytes for host in hosts))
            sets = [[module, *map(module.array, hosts)] for _ in range(count)]
            # CuPy's sorts wait for the device, which the device's own timer forbids.
            return time_launches(wall_clock(finish), launch, sets, self.scale.repeats)

        def with_cupy() -> float:
            cupy = importlib.import_module("cupy")
            with cupy.cuda.Device(self.card.index) as card:
                return measure(cupy, card.synchronize, cupy.asnumpy)

        if self.device.kind == "cpu":
            yield self.peer("NumPy", work, lambda: measure(np, lambda: None, np.asarray))
        elif self.card.backend == "cuda" and importlib.util.find_spec("cupy"):
            yield self.peer("CuPy", work, with_cupy)

    def copy_peer(self, traffic: int) -> Peer:
        """The time in which the hardware's fastest copy reads and writes `traffic` bytes in all."""
        host = functools.partial(inputs.tiled, inputs.normal, (self.scale.elements,))

        def with_torch(torch: Any) -> float:
            source, target = self.tensors(host(), host())
            return self.time_torch(torch.Tensor.copy_, (target, source))

        copies = [self.peer(COPY, self.card, lambda: Bench(self.card, self._peers).time_copy(host()))]
        if self.card.backend == "cuda":
            copies.append(self.torch_peer("copy", with_torch))
        times = [copy.seconds for copy in copies if copy.seconds]
        return Peer(COPY, min(times) * traffic / (8 * self.scale.elements)) if times else copies[0]

    def time_copy(self, host: NDArray[Any]) -> float:
        """The seconds that the driver's own copy takes."""
        (source,), target = self.upload(host), ff.zeros(host.shape, host.dtype, self.device)
        _copy(target, source)
        sample = inputs.sample_of(len(host), 1024)
        check(inputs.take(target, sample), inputs.take(host, sample))
        return self.time(_copy, (target, source))


def _copy(target: ff.DeviceArray, source: ff.DeviceArray) -> None:
    target.device.copy(target._buffer.handle, source._buffer.handle, source.nbytes)


def _duplicate(array: ff.DeviceArray) -> ff.DeviceArray:
    duplicate = ff.empty(array.shape, array.dtype, array.device)
    _copy(duplicate, array)
    return duplicate
