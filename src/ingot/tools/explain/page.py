"""Draws an explanation as one HTML page, with no script and nothing to fetch.

It works from `Explanation.data()`. Names come from the model, so every string is escaped.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from ingot.tools.tables import byte_size

Data = Mapping[str, Any]

# Lengths in pixels.
_ROW, _MARGIN = 26, 130
_PLOT_WIDTH, _PLOT_HEIGHT, _AXIS = 1040, 300, 64


def page(report: Data, summary: str, entry_summaries: Sequence[str]) -> str:
    operators = ((x["operator"], x["calls"], x["status"], x["detail"]) for x in report["operators"])
    parts = [
        f"<p>{escape(summary)}</p>",
        "<h2>Operators</h2>",
        _table(("Operator", "Calls", "Status", "Rule or reason"), operators),
    ]
    for entry, text in zip(report["entries"], entry_summaries, strict=True):
        parts += [f"<h2>{escape(entry['name'])}</h2>", f"<p>{escape(text)}.</p>"]
        if entry["allocations"]:
            parts += ["<h3>Memory over time</h3>", "".join(_memory(entry))]
        parts += ["<h3>Kernel graph</h3>", "".join(_graph(entry["calls"]))]
    parts.append("<h2>Kernels</h2>")
    for name, source in report["kernels"].items():
        code = f'<pre id="{escape(name)}">{escape(source)}</pre>'
        parts.append(f"<details><summary>{escape(name)}</summary>{code}</details>")
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return Template(template).substitute(body="\n".join(parts))


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(x))}</{tag}>" for x in cells) + "</tr>"

    return f"<table>{line('th', titles)}{''.join(line('td', row) for row in rows)}</table>"


def _graph(calls: Sequence[Data]) -> Iterator[str]:
    """Draws the calls in order, with an arc from each call to those that read its results."""
    height = _ROW * (len(calls) + 1)
    yield f'<div class="graph"><svg width="{_MARGIN}" height="{height}" aria-hidden="true">'
    for number, call in enumerate(calls):
        x, y = _MARGIN - 12, _ROW * (number + 1.5)
        for earlier in call["needs"]:
            start, reach = _ROW * (earlier + 1.5), min(x * 1.3, 16 * (abs(number - earlier) - 1))
            yield f'<path d="M{x} {start}C{x - reach} {start} {x - reach} {y} {x} {y}"/>'
    for number in range(len(calls)):
        yield f'<circle cx="{_MARGIN - 12}" cy="{_ROW * (number + 1.5)}" r="4"/>'
    titles = ("Call", "Kernel", "Results", "MFLOP", "Its fusion ends because", "Layer")
    yield "</svg><table><tr>" + "".join(f"<th>{title}</th>" for title in titles) + "</tr>"
    for number, call in enumerate(calls):
        name = escape(call["kernel"])
        about = escape(f"{', '.join(call['operators'])}\n{call['line']}")
        megaflops = f"{call['flops'] / 1e6:.3g}"
        cells = (", ".join(call["results"]), megaflops, call["ended"], call["layer"])
        yield f'<tr title="{about}"><td>{number}</td><td><a href="#{name}">{name}</a></td>'
        yield "".join(f"<td>{escape(cell)}</td>" for cell in cells) + "</tr>"
    yield "</table></div>"


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _memory(entry: Data) -> Iterator[str]:
    """Draws each buffer as a rectangle, with its lifetime across and its addresses up."""
    count, arena = len(entry["calls"]), max(1, entry["arena_bytes"])
    across, up, top = _PLOT_WIDTH / max(1, count), _PLOT_HEIGHT / arena, 10
    yield f'<svg class="memory" viewBox="0 0 {_PLOT_WIDTH + _AXIS + 10} {_PLOT_HEIGHT + 52}">'
    for quarter in range(5):
        y = top + _PLOT_HEIGHT * (1 - quarter / 4)
        yield f'<line x1="{_AXIS}" x2="{_AXIS + _PLOT_WIDTH}" y1="{y}" y2="{y}"/>'
        yield _label(_AXIS - 6, y + 4, byte_size(arena * quarter / 4), "end")
    for number in range(0, count, max(1, count // 10)):
        yield _label(_AXIS + (number + 0.5) * across, _PLOT_HEIGHT + 28, str(number))
    yield _label(_AXIS + _PLOT_WIDTH / 2, _PLOT_HEIGHT + 46, "call")
    for held in entry["allocations"]:
        first, last, size = held["first_call"], held["last_call"], held["bytes"]
        x, y = _AXIS + first * across, top + _PLOT_HEIGHT - (held["offset"] + size) * up
        about = escape(f"{held['type']}, {byte_size(size)}, calls {first} to {last}")
        extent = f'width="{(last - first + 1) * across:.1f}" height="{max(1, size * up):.1f}"'
        yield f'<rect x="{x:.1f}" y="{y:.1f}" {extent}><title>{about}</title></rect>'
    yield "</svg>"
