"""Speed for one user against throughput, as lines of text and as an SVG file. Both axes begin at 0."""

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

ACROSS, UP = "Tokens/s for one user", "Tokens/s for all users"
_COLUMNS, _ROWS = 60, 12
_LEFT, _TOP, _WIDTH, _HEIGHT = 70, 40, 400, 300


@dataclass(frozen=True)
class Point:
    mark: str
    label: str
    tpot_ms: float
    throughput: float
    colour: str = "#57606a"

    @property
    def speed(self) -> float:
        return 1000 / self.tpot_ms


def points_of_trials(result: Mapping[str, Any]) -> list[Point]:
    """The best comes last, so that nothing is drawn over it."""
    best, points = (result.get("best") or {}).get("trial"), []
    for at, trial in sorted(enumerate(result["trials"]), key=lambda pair: pair[0] == best):
        verdict = "best" if at == best else trial["verdict"].replace("_", " ")
        colour = "#1a7f37" if at == best else "#cf222e" if verdict.startswith("failed") else Point.colour
        label = trial["idea"] if verdict == trial["idea"] else f"{trial['idea']}: {verdict}"
        if trial["tpot_ms"]:
            points.append(Point(str(at), label, trial["tpot_ms"], trial["output_tokens_per_s"], colour))
    return points


def points_of_levels(result: Mapping[str, Any]) -> list[Point]:
    figures = ((one["concurrency"], one["time_per_token_ms"], one["output_tokens_per_s"]) for one in result["levels"])
    return [Point(str(count), f"{count} at once", tpot, total) for count, tpot, total in figures if tpot]


def text_chart(points: Sequence[Point]) -> list[str]:
    """Marks that fall on one place stand side by side."""
    right, top = _ends(points)
    rows = [""] * (_ROWS + 1)
    for point in sorted(points, key=lambda point: point.speed):
        row = _ROWS - round(_ROWS * point.throughput / top)
        rows[row] = (rows[row] and f"{rows[row]} ").ljust(round(_COLUMNS * point.speed / right)) + point.mark
    ticks = {0: f"{top:,.10g}", _ROWS // 2: f"{top / 2:,.10g}", _ROWS: "0"}
    return [
        UP,
        *(f"{ticks.get(at, ''):>8} |{row}" for at, row in enumerate(rows)),
        f"{'':>8} +{'-' * (_COLUMNS + 1)}",
        f"{'':>10}0{ACROSS:^{_COLUMNS - 6}}{right:>6,.10g}",
    ]


def svg(title: str, points: Sequence[Point]) -> str:
    (right, top), bottom, legend = _ends(points), _TOP + _HEIGHT, _LEFT + _WIDTH + 24
    parts = [
        _text(_LEFT, 24, title, 'font-weight="bold"'),
        _text(_LEFT + _WIDTH / 2, bottom + 40, ACROSS, 'text-anchor="middle"'),
        _text(-_TOP - _HEIGHT / 2, 18, UP, 'text-anchor="middle" transform="rotate(-90)"'),
    ]
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = _LEFT + share * _WIDTH, bottom - share * _HEIGHT
        parts.append(f'<path d="M{x:g} {_TOP}V{bottom}M{_LEFT} {y:g}h{_WIDTH}" stroke="#d0d7de"/>')
        parts.append(_text(x, bottom + 18, f"{share * right:,.10g}", 'text-anchor="middle"'))
        parts.append(_text(_LEFT - 6, y + 4, f"{share * top:,.10g}", 'text-anchor="end"'))
    for point in points:
        x, y = _LEFT + _WIDTH * point.speed / right, bottom - _HEIGHT * point.throughput / top
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="10" fill="{point.colour}" stroke="white"/>')
        parts.append(_text(x, y + 4, point.mark, 'text-anchor="middle" fill="white" font-size="10"'))
    for line, point in enumerate(sorted(points, key=lambda point: int(point.mark))):
        parts.append(_text(legend, _TOP + 12 + 20 * line, f"{point.mark}: {point.label}", f'fill="{point.colour}"'))
    frame = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 400" font-family="sans-serif" font-size="12"'
    return "\n".join([f"<svg {frame}>", '<rect width="800" height="400" fill="white"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{html.escape(text)}</text>'


def _ends(points: Sequence[Point]) -> tuple[float, float]:
    return _round_above([one.speed for one in points]), _round_above([one.throughput for one in points])


def _round_above(figures: Sequence[float]) -> float:
    most = max([*figures, 0.1])
    unit = 10.0 ** math.floor(math.log10(most))
    return next(step * unit for step in (1.2, 1.6, 2, 3, 4, 6, 8, 10, 12) if step * unit > most)
