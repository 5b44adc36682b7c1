"""Draws the all-reduce times that compare.py has saved, as an SVG.

Several files may be given, such as one from a host and one from a GPU. Each panel takes the last that has it.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

Saved = dict[str, Any]
Line = dict[int, float]  # from bytes to microseconds

# The scenario of each panel, and what happens in it.
SCENARIOS = {
    "host-private": "private buffers",
    "gpu-plain-back-to-back": "back to back",
    "gpu-plain-kernel-between": "a kernel between calls",
}
WIDTH, LEFT, RIGHT, TOP, BOTTOM, LEGEND_STEP = 300, 54, 24, 58, 258, 17
# The picture brings its own ground, so it reads the same on light and dark pages.
GROUND, INK, FAINT, GRID, CLIQ = "#ffffff", "#1f2328", "#59636e", "#d8dee4", "#0060c0"
# Dashes tell the peers apart without colour too.
PEER_STYLES = [
    ("#c4500a", "7 3"),
    ("#00805c", "2 3"),
    ("#a0409a", "9 3 2 3"),
    ("#6e6e6e", "4 4"),
    ("#b8860b", "12 3"),
    ("#d1245f", "5 2 1 2"),
]


@dataclass
class Panel:
    title: str
    machine: str
    cliq: Line
    peers: dict[str, Line]
    speedups: dict[int, float]  # against the fastest peer


def size_text(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def time_text(exponent: int) -> str:
    thousands = min(max(exponent // 3, -1), 2)
    return f"{10 ** (exponent - 3 * thousands):g} {('ns', 'µs', 'ms', 's')[thousands + 1]}"


def make_panel(run: Saved, scenario: str) -> Panel | None:
    is_host = scenario.startswith("host")
    title = f"{'CPU' if is_host else 'GPU'}, {SCENARIOS[scenario]}"
    panel = Panel(title, f"{run['ranks']} processes, {run['processor' if is_host else 'gpu']}", {}, {}, {})
    for row in sorted(run["rows"], key=lambda row: row["bytes"]):
        if (row["collective"], row["scenario"]) == ("allreduce", scenario):
            panel.cliq[row["bytes"]] = row["median_us"]
            for peer, time in row["peers_us"].items():
                panel.peers.setdefault(peer, {})[row["bytes"]] = time
            if row["least_speedup"]:
                panel.speedups[row["bytes"]] = row["least_speedup"]
    return panel if panel.cliq else None


def find_panels(runs: Sequence[Saved]) -> list[Panel]:
    candidates = [[make_panel(run, scenario) for run in reversed(runs)] for scenario in SCENARIOS]
    return [next(filter(None, panels)) for panels in candidates if any(panels)]


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'


def stroke(points: Sequence[tuple[float, float]], colour: str, width: float, dashes: str = "none") -> str:
    places = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return (
        f'<polyline points="{places}" fill="none" stroke="{colour}" stroke-width="{width}" '
        f'stroke-dasharray="{dashes}"/>'
    )


def draw_panel(panel: Panel, styles: dict[str, tuple[str, str]]) -> Iterator[str]:
    lines = {"cliq": panel.cliq, **panel.peers}
    times = [time for line in lines.values() for time in line.values()]
    # The speed-ups need some room below cliq's line.
    low, high = math.floor(math.log10(min(times) / 2)), math.ceil(math.log10(max(times)))
    first, last = math.log(min(panel.cliq)), math.log(max(panel.cliq))

    def x_of(size: int) -> float:
        share = (math.log(size) - first) / (last - first) if last > first else 0.5
        return LEFT + 14 + share * (WIDTH - LEFT - RIGHT - 14)

    def y_of(time: float) -> float:
        return BOTTOM - (math.log10(time) - low) / (high - low) * (BOTTOM - TOP)

    yield text(12, 24, panel.title, 'font-size="14" font-weight="bold"')
    yield text(12, 41, panel.machine, f'fill="{FAINT}" font-size="11"')
    for exponent in range(low, high + 1):
        y = y_of(10.0**exponent)
        yield stroke([(LEFT, y), (WIDTH - 10, y)], GRID, 1)
        yield text(LEFT - 5, y + 4, time_text(exponent), f'fill="{FAINT}" text-anchor="end" font-size="11"')
    for index, (name, line) in enumerate(lines.items()):
        colour, dashes = styles[name]
        width = 2.5 if name == "cliq" else 1.6
        points = [(x_of(size), y_of(time)) for size, time in line.items()]
        yield stroke(points, colour, width, dashes)
        yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.6" fill="{colour}"/>' for x, y in points)
        y = BOTTOM + 44 + index * LEGEND_STEP
        yield stroke([(14, y - 4), (44, y - 4)], colour, width, dashes)
        yield text(52, y, name)
    labelled, drop = -math.inf, 15
    for size, time in panel.cliq.items():
        x = x_of(size)
        if x - labelled < 23:
            continue
        drop = 27 if x - labelled < 34 and drop == 15 else 15  # so that close figures do not collide
        labelled = x
        for y, word in zip((BOTTOM + 13, BOTTOM + 25), size_text(size).split()):
            yield text(x, y, word, f'fill="{FAINT}" text-anchor="middle" font-size="11"')
        if speedup := panel.speedups.get(size):
            style = f'fill="{CLIQ}" text-anchor="middle" font-size="11" font-weight="bold"'
            yield text(x + 6, y_of(time) + drop, f"{speedup:.{int(speedup < 10)}f}x", style)


def draw(panels: Sequence[Panel]) -> str:
    peers = sorted({peer for panel in panels for peer in panel.peers})
    styles = {peer: PEER_STYLES[index % len(PEER_STYLES)] for index, peer in enumerate(peers)}
    styles["cliq"] = CLIQ, "none"
    width = WIDTH * len(panels)
    height = BOTTOM + 90 + LEGEND_STEP * max(len(panel.peers) for panel in panels)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="{INK}">',
        "<title>Time of an all-reduce against its size, for cliq and its peers</title>",
        f'<rect width="{width}" height="{height}" rx="6" fill="{GROUND}"/>',
    ]
    for index, panel in enumerate(panels):
        parts += [f'<g transform="translate({index * WIDTH})">', *draw_panel(panel, styles), "</g>"]
    notes = "Time of an f32 all-reduce; lower is better.", "Figures: speed-up over the fastest peer."
    for y, note in zip((height - 24, height - 10), notes):
        parts.append(text(12, y, note, f'fill="{FAINT}" font-size="11"'))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="such as build/bench.json")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    try:
        panels = find_panels([json.loads(path.read_text()) for path in options.runs])
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"Cannot read what compare.py saved: {error!r}")
    if not panels:
        sys.exit("These runs have no all-reduce on the host or on a GPU")
    options.output.write_text(draw(panels), encoding="utf-8")


if __name__ == "__main__":
    main()
