"""Scores as an SVG chart: a bar for each piece of work, from the speed of its best peer to ours."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from .scores import Score

# Bars are on a scale of doublings, and stop at this many each way.
_DOUBLINGS, _PER_DOUBLING = 2, 90
_LINE, _LETTER, _MARGIN, _NOTES = 20, 6.8, 16, 300
_STYLE = (
    "text{font:12px sans-serif;fill:#24292f}.title{font-weight:bold}line{stroke:#d0d7de}"
    ".ahead{fill:#1f6feb}.behind{fill:#d4690f}"
)


def draw(scores: Sequence[Score], titles: Mapping[str, str]) -> str:
    """`titles` names the devices. Work with no peer is left out."""
    compared = [score for score in scores if score.speed_over_best_peer]
    left = 2 * _MARGIN + round(_LETTER * max((len(score.work) for score in compared), default=0))
    shapes: list[str] = []
    top = _MARGIN
    for device, title in titles.items():
        if own := [score for score in compared if score.device == device]:
            shapes += _panel(title, own, left, top)
            top += _LINE * (len(own) + 3)
    if not shapes:
        shapes, top = [_text(_MARGIN, _LINE, "No peer could be timed.")], 2 * _LINE
    size = f'width="{left + 2 * _DOUBLINGS * _PER_DOUBLING + _NOTES}" height="{top}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', f"<style>{_STYLE}</style>"
    return "\n".join([*head, f'<rect {size} fill="white"/>', *shapes, "</svg>", ""])


def _text(x: int, y: int, words: str, attribute: str = 'text-anchor="start"') -> str:
    return f'<text x="{x}" y="{y}" {attribute}>{escape(words)}</text>'


def _panel(title: str, scores: Sequence[Score], left: int, top: int) -> Iterator[str]:
    middle, first = left + _DOUBLINGS * _PER_DOUBLING, top + 2 * _LINE
    yield _text(_MARGIN, top + 12, f"{title}: speed over the best peer's", 'class="title"')
    for doublings in range(-_DOUBLINGS, _DOUBLINGS + 1):
        x = middle + doublings * _PER_DOUBLING
        yield _text(x, first - 6, f"{2.0**doublings:g}", 'text-anchor="middle"')
        yield f'<line x1="{x}" x2="{x}" y1="{first}" y2="{first + _LINE * len(scores)}"/>'
    for at, score in enumerate(scores):
        y, speed = first + at * _LINE, score.speed_over_best_peer or 1.0
        length = max(1, round(_PER_DOUBLING * min(abs(math.log2(speed)), _DOUBLINGS)))
        side, x = ("ahead", middle) if speed >= 1 else ("behind", middle - length)
        yield _text(left - _MARGIN, y + 14, score.work, 'text-anchor="end"')
        yield f'<rect class="{side}" x="{x}" y="{y + 4}" width="{length}" height="{_LINE - 8}"/>'
        note = f"{speed:.2f} of {score.best_peer}{', target missed' * score.missed}"
        yield _text(2 * middle - left + _MARGIN, y + 14, note)
