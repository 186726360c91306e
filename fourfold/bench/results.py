"""What a benchmark reports."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

# These two stand where a peer does, but are yardsticks: nobody would use one in place of an op.
COPY, OUR_CUDA = "copy", "our CUDA"


class WrongResult(Exception):
    """The work to be timed gave a wrong answer."""


def check(found: ArrayLike, expected: ArrayLike, rtol: float = 0.0, atol: float = 0.0) -> None:
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    if found.shape != expected.shape:
        raise WrongResult(f"the shape is {found.shape}, not {expected.shape}")
    wrong = ~np.isclose(found, expected, rtol, atol)
    if wrong.any():
        example = f"{found[wrong][0]:.9g} for {expected[wrong][0]:.9g}"
        raise WrongResult(f"{wrong.sum()} of {wrong.size} checked values are wrong, such as {example}")


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@dataclass(frozen=True)
class Target:
    """A floor under speed over the peer's, or a ceiling on time over the peer's or on the value itself."""

    quantity: Literal["speed", "time", "value"]
    bound: float


@dataclass(frozen=True)
class Peer:
    """Someone else's time for the same work, or why there is none."""

    name: str
    seconds: float | None = None
    problem: str = ""


@dataclass(frozen=True)
class Row:
    # Seconds or bytes. None if the work could not be measured.
    value: float | None
    # Bytes that the work must move, counting each input and output once.
    traffic: int = 0
    peer: Peer | None = None
    target: Target | None = None
    unit: Literal["s", "B"] = "s"
    problem: str = ""
    wrong: bool = False
    # The runner puts the name of the case before this, so a case gives only the size, if any.
    work: str = ""
    device: str = ""
    # Operations that the work needs, and whether matrix units may do them, in 16 bits.
    flops: int = 0
    is_narrow: bool = False
    # What `traffic` and `flops` allow on this hardware. The runner fills it in.
    least_seconds: float | None = None

    @property
    def bandwidth(self) -> float | None:
        return self.traffic / self.value if self.traffic and self.value else None

    @property
    def ratio_of(self) -> str:
        return "time" if self.target and self.target.quantity == "time" else "speed"

    @property
    def ratio(self) -> float | None:
        """Our speed over the peer's, or our time over its time where the target is stated so."""
        if not (self.value and self.peer and self.peer.seconds):
            return None
        return self.value / self.peer.seconds if self.ratio_of == "time" else self.peer.seconds / self.value

    @property
    def met(self) -> bool | None:
        """None if there is no target, or nothing to hold against it."""
        if self.target is None:
            return None
        figure = self.value if self.target.quantity == "value" else self.ratio
        if figure is None:
            return None
        return figure >= self.target.bound if self.target.quantity == "speed" else figure <= self.target.bound


def with_mean(rows: Iterator[Row], target: Target | None) -> Iterator[Row]:
    """The rows, and then their geometric mean, if each has a time and so has its peer."""
    seen: list[Row] = []
    for row in rows:
        seen.append(row)
        yield row
    timed = [(row.value, row.peer.seconds) for row in seen if row.value and row.peer and row.peer.seconds]
    if len(timed) == len(seen) > 1 and seen[0].peer:
        ours, theirs = map(statistics.geometric_mean, zip(*timed, strict=True))
        yield Row(ours, peer=Peer(seen[0].peer.name, theirs), target=target, work="geometric mean")
