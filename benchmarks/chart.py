"""Draws each tool's speed as a share of the fastest peer's."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Result
from benchmarks.report import TITLES

MARKERS = {"eager": "x", "aotinductor": "^", "onnxruntime": "s", "openvino": "D", "ingot": "o"}
TICKS = (0.03, 0.1, 0.3, 1, 3, 10)


def draw(results: Sequence[Result], file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = [result for result in results if result.speedup]
    figure = Figure(figsize=(8, 1.2 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for tool, marker in MARKERS.items():
        points = [
            (row.times[row.fastest_peer] / row.times[tool], at)
            for at, row in enumerate(rows)
            if tool in row.times and row.fastest_peer
        ]
        if points:
            color = "#c2410c" if tool == "ingot" else "#94a3b8"
            axes.scatter(*zip(*points, strict=True), marker=marker, c=color, label=TITLES[tool])
        for speed, at in points if tool == "ingot" else ():
            axes.annotate(f"{speed:.2f}x", (max(speed, 1) * 1.12, at), va="center", color=color)
    axes.axvline(1, color="#64748b", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS])
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.set(xlabel="Speed, relative to the fastest peer", ylim=(len(rows) - 0.4, -0.6))
    axes.margins(x=0.1)
    axes.grid(axis="y", color="#e2e8f0")
    axes.set_axisbelow(True)
    figure.legend(loc="outside upper center", ncols=len(MARKERS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ingot"}):
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
