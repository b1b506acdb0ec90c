"""Keeps the zoo's results, and writes them into docs/models.md."""

import dataclasses
import json
import re
import statistics
import textwrap
from collections import Counter, defaultdict
from importlib.metadata import version

from filelock import FileLock

from tests.helpers.paths import ROOT
from tests.zoo import PACKAGES
from tests.zoo.judging import CALLS, MOST_ERROR, OUTCOMES, Result

RESULTS, PAGE = ROOT / "build/zoo.json", ROOT / "docs/models.md"
HEADING = "## Tested models\n"
LEAST_RIGHT = 0.97
_MARKS = {"all": "", "batch": "†", "none": "‡"}


def load():
    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    return {name: Result(**fields) for name, fields in stored.items()}


def store(name, result):
    """Another run may be adding its results too, and either may be killed."""
    RESULTS.parent.mkdir(exist_ok=True)
    with FileLock(RESULTS.with_suffix(".lock")):
        stored = {key: dataclasses.asdict(x) for key, x in {**load(), name: result}.items()}
        draft = RESULTS.with_suffix(".new")
        draft.write_text(json.dumps(stored, indent=1, sort_keys=True))
        draft.replace(RESULTS)


def line(name, result):
    figures = f"{result.library_bytes // 1000:4} KB  error {result.error:.0e}"
    text = f"{name:56}{result.outcome:8}axes: {result.axes:6}{result.seconds:4.0f} s"
    text += f" {figures}" if result.outcome == "right" else ""
    return f"{text}\n{textwrap.indent(result.message, '    ')}".rstrip()


def summary(results):
    counts = Counter(x.outcome for x in results.values())
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES)


def is_acceptable(results):
    counts = Counter(x.outcome for x in results.values())
    return not (counts["wrong"] or counts["crashed"]) and (
        counts["right"] >= LEAST_RIGHT * len(results)
    )


def _short(name):
    """Without its package and its head."""
    return re.sub(r"(For[A-Z]\w+|(LMHead)?Model)(?=-|$)", "", name.partition("/")[2])


def _cause(result):
    """The fault and its line, without the quoted source and the remedy."""
    text = " ".join(result.message.partition("Traceback")[0].split())
    text = re.sub(r"^\w+Error: (Ingot cannot compile this model: )?", "", text)
    place = re.search(r" at \S+\.py:\d+", text)
    fault = re.split(r"; | at \S+\.py:", text)[0]
    return textwrap.shorten(fault, 100).replace("|", r"\|") + (place[0] if place else "")


def _section(results, total):
    right = {name: x for name, x in results.items() if x.outcome == "right"}
    axes = Counter(x.axes for x in right.values())
    kilobytes = statistics.median(x.library_bytes for x in right.values()) / 1000
    ran = f"{len(results)}" if len(results) == total else f"{len(results)} of the {total}"
    yield textwrap.fill(
        f"`make zoo` builds unmodified models in small configurations with random weights, and "
        f"compares every output with eager's on {CALLS} fresh inputs of varying sizes. The "
        f"relative error must be under {MOST_ERROR:.0e}, or comparable to eager's own distance "
        f"from float64. With PyTorch {version('torch')}, {ran} models ran: "
        f"**{summary(results)}**. The median library has {kilobytes:.0f} KB.".replace("e-0", "e-"),
        120,
    )
    rows = ["| Package | Right | Models |", "| --- | --- | --- |"]
    for package in PACKAGES:
        own = sorted((x for x in results if x.startswith(f"{package}/")), key=str.lower)
        names = [_short(x) + _MARKS[right[x].axes] for x in own if x in right]
        rows.append(
            f"| {package} {version(package)} | {len(names)}/{len(own)} | {', '.join(names)} |"
        )
    yield "\n".join(rows)
    yield textwrap.fill(
        "The batch is dynamic, as are most lengths, the sizes of graphs, and many image sizes. "
        f"Only the batch could be for {axes['batch']} (†), and no axis for {axes['none']} (‡).",
        120,
    )
    failures = defaultdict(list)
    for name, result in results.items():
        if name not in right:
            failures[result.outcome, _cause(result)].append(_short(name))
    if failures:
        rows = [f"| {', '.join(x)} | {kind} | {cause} |" for (kind, cause), x in failures.items()]
        yield "\n".join(["| Model | Outcome | Cause |", "| --- | --- | --- |", *rows])


def write_page(results, total):
    """The results are the page's last section."""
    opening = PAGE.read_text().partition(HEADING)[0]
    PAGE.write_text("\n".join([opening + HEADING, "\n\n".join(_section(results, total)), ""]))
