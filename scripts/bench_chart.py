"""Draw the manual's chart from the JSON lines of `gpumem-bench --json` or `--save`."""

import argparse
import json
import math
import sys
from html import escape
from pathlib import Path
from typing import Any

Row = dict[str, Any]

PANELS: list[tuple[str, Row]] = [
    ("ncclMemAlloc + ncclMemFree in a row, 2 MiB", {"benchmark": "alloc-burst", "bytes": 2 << 20}),
    ("cudaMalloc + cudaFree, 2 MiB", {"benchmark": "cuda-malloc", "bytes": 2 << 20}),
    ("Pointer query, 1 thread", {"benchmark": "query", "threads": 1}),
    ("Pointer query, 8 threads", {"benchmark": "query", "threads": 8}),
    ("Warm IPC map + unmap, 2 MiB", {"benchmark": "ipc-map", "bytes": 2 << 20}),
]
PEER_NAMES = {
    "cub.so": "CUB's caching allocator",
    "rmm.so": "RMM's pool",
    "torch.so": "PyTorch's caching allocator",
}
WIDTH, MARGIN, LINE = 960, 20, 20
NAME_LEFT, PLOT_LEFT, PLOT_RIGHT, TIME_RIGHT = 92, 410, 780, 865
# It paints its own background, since a page's theme need not be the system's.
STYLE = """
svg { --paper: #fff; --ink: #1f2328; --quiet: #59636e; --grid: #d8dee4; --accent: #0b62d6; }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --quiet: #9ba5b0; --grid: #30363d; --accent: #58a6ff; }
}
rect { fill: var(--paper); }
text { fill: var(--ink); font: 13px system-ui, sans-serif; }
circle { fill: var(--quiet); }
line { stroke: var(--quiet); }
.grid { stroke: var(--grid); }
.quiet { fill: var(--quiet); }
.title, .gpumem text { font-weight: 600; }
.gpumem text, .gpumem circle { fill: var(--accent); }
.gpumem line { stroke: var(--accent); }
"""


def three_figures(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def duration(nanoseconds: float) -> str:
    for unit, size in [("ms", 1e6), ("\N{MICRO SIGN}s", 1e3)]:
        if nanoseconds >= size:
            return f"{three_figures(nanoseconds / size)} {unit}"
    return f"{three_figures(nanoseconds)} ns"


def text(x: float, y: float, words: str, kind: str = "", anchor: str = "start") -> str:
    place = f'x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}"'
    return f'<text {place} class="{kind}">{escape(words)}</text>'


class Axis:
    """Logarithmic, over whole decades."""

    def __init__(self, rows: list[Row]) -> None:
        self.first = math.floor(math.log10(min(row["median"] for row in rows)))
        self.last = math.floor(math.log10(max(row["median"] for row in rows))) + 1

    def x(self, nanoseconds: float) -> float:
        decades = math.log10(max(nanoseconds, 10.0**self.first)) - self.first
        share = min(decades / (self.last - self.first), 1)
        return round(PLOT_LEFT + share * (PLOT_RIGHT - PLOT_LEFT), 1)

    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.first, self.last + 1)]


def draw_row(row: Row, axis: Axis, y: float) -> str:
    ratio = row["stock_over_this"]
    speed_up = f"{three_figures(ratio)}\N{MULTIPLICATION SIGN}" if ratio else ""
    parts = [
        text(MARGIN, y, row["role"], "quiet"),
        text(NAME_LEFT, y, PEER_NAMES.get(row["subject"]) or row["subject"]),
        f'<line x1="{axis.x(row["lowest"])}" x2="{axis.x(row["highest"])}" y1="{y}" y2="{y}"/>',
        f'<circle cx="{axis.x(row["median"])}" cy="{y}" r="4.5"/>',
        text(TIME_RIGHT, y, duration(row["median"]), anchor="end"),
        text(WIDTH - MARGIN, y, speed_up, anchor="end"),
    ]
    return f'<g class="{escape(row["role"])}">{"".join(parts)}</g>'


def draw_panel(title: str, rows: list[Row], axis: Axis, y: float) -> list[str]:
    parts = [text(MARGIN, y, title, "title")]
    parts.append(text(WIDTH - MARGIN, y, "vs. stock", "quiet", "end"))
    top, bottom = y + LINE / 2, y + LINE * (len(rows) + 0.5)
    for tick in axis.ticks():
        x = axis.x(tick)
        parts.append(text(x, y, duration(tick), "quiet", "middle"))
        parts.append(f'<line class="grid" x1="{x}" x2="{x}" y1="{top}" y2="{bottom}"/>')
    return parts + [draw_row(row, axis, y + LINE * place) for place, row in enumerate(rows, 1)]


def draw(records: list[Row]) -> str:
    measured = [row for row in records if (row.get("median") or 0) > 0]
    panels = {
        title: rows
        for title, key in PANELS
        if (rows := [row for row in measured if key.items() <= row.items()])
    }
    if not panels:
        raise ValueError("it has none of the charted benchmarks")
    axis = Axis([row for rows in panels.values() for row in rows])
    caption = "Host time for each operation, on a log scale: the median, and the rounds' range"
    machine = ", ".join([records[0]["machine"], *records[0]["settings"]])
    parts = [text(MARGIN, LINE, caption, "title"), text(MARGIN, 2 * LINE, machine, "quiet")]
    y = 4 * LINE
    for title, rows in panels.items():
        parts += draw_panel(title, rows, axis, y)
        y += LINE * (len(rows) + 2)
    size = f'width="{WIDTH}" height="{y - LINE}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y - LINE}">',
        f"<title>{escape(caption)}</title><style>{STYLE}</style><rect {size}/>",
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    try:
        chart = draw([json.loads(line) for line in args.results.read_text().splitlines()])
    except (OSError, KeyError, ValueError) as error:
        sys.exit(f"cannot chart {args.results}: {error}")
    args.svg.write_text(chart, encoding="utf-8")


if __name__ == "__main__":
    main()
