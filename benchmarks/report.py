"""Results as Markdown, and as data for JSON."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from benchmarks.cold_start import LOADERS
from benchmarks.measure import Outcome, Result

TITLES = {
    "eager": "eager",
    "aotinductor": "AOTInductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "ingot": "Ingot",
}


def mean_speedups(results: Sequence[Result]) -> dict[str, float]:
    """The geometric mean for each group, unless one of its workloads has no ratio."""
    groups: dict[str, list[Any]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result.speedup)
    return {name: statistics.geometric_mean(x) for name, x in groups.items() if None not in x}


def failures(results: Sequence[Result]) -> list[str]:
    return [
        f"{TITLES[runner]} failed on {result.name}: {outcome.failure}"
        for result in results
        for runner, outcome in result.outcomes.items()
        if outcome.failure
    ]


def as_data(results: Sequence[Result], machine: dict[str, Any]) -> dict[str, Any]:
    workloads = {
        result.name: asdict(result)
        | {
            "fastest_peer": result.fastest_peer,
            "speedup": result.speedup,
            "share_of_limit": {runner: result.share_of_limit(runner) for runner in result.times},
        }
        for result in results
    }
    return {"machine": machine, "workloads": workloads, "mean_speedups": mean_speedups(results)}


def as_markdown(results: Sequence[Result], machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [
        f"{machine['cpu']}, {machine['cores']} cores, {machine['instructions']}; "
        f"{machine['compiler']}; {versions}.",
        "Milliseconds a call. The speed-up is the fastest peer's time over Ingot's.",
        table([speed_row(result) for result in results]),
    ]
    if means := mean_speedups(results):
        listed = ", ".join(f"{group} {mean:.2f}x" for group, mean in means.items())
        parts.append(f"Geometric means: {listed}.")
    if built := [build_row(result) for result in results if "ingot" in result.times]:
        parts += ["Ingot's builds. The error is relative L2, against eager.", table(built)]
    parts += [
        "A new Python process: milliseconds from its start to the first result, and its peak MB.",
        table([start_row(result) for result in results]),
        "The limit is the time of the multiply-adds at the peak rate or, if that is longer, of "
        "reading as many bytes as the weights, inputs and outputs hold.",
        table([limit_row(result) for result in results]),
        *failures(results),
    ]
    return "\n\n".join(parts)


def speed_row(result: Result) -> dict[str, str]:
    row = {"Workload": result.name, "Threads": str(result.threads)}
    for runner, outcome in result.outcomes.items():
        cell = "failed" if outcome.seconds is None else f"{outcome.seconds * 1e3:.4g}"
        best = outcome.seconds == min(result.times.values(), default=0)
        row[TITLES[runner]] = f"**{cell}**" if best else cell
    return row | {"Speed-up": optional(result.speedup, "{:.2f}x")}


def build_row(result: Result) -> dict[str, str]:
    outcome, peer = result.outcomes["ingot"], result.outcomes.get("aotinductor", Outcome())
    return {
        "Workload": result.name,
        "Error": optional(outcome.error, "{:.1e}"),
        "Cold build, s": f"{outcome.facts['build_seconds']:.1f}",
        "After export, s": f"{outcome.facts['own_build_seconds']:.1f}",
        "AOTInductor's, s": optional(peer.facts.get("build_seconds"), "{:.0f}"),
        "Stripped library, KB": f"{outcome.facts['library_bytes'] / 1e3:.0f}",
        "Needs": ", ".join(outcome.facts["needs"]),
    }


def start_row(result: Result) -> dict[str, str]:
    def cell(facts: dict[str, Any]) -> str:
        if "start_seconds" not in facts:
            return ""
        peak = f", {facts['peak_bytes'] / 1e6:.0f} MB" if "peak_bytes" in facts else ""
        return f"{facts['start_seconds'] * 1e3:.0f} ms{peak}"

    tools = (tool for tool in LOADERS if tool in result.outcomes)
    return {"Workload": result.name} | {TITLES[x]: cell(result.outcomes[x].facts) for x in tools}


def limit_row(result: Result) -> dict[str, str]:
    limit = result.limit
    return {
        "Workload": result.name,
        "GFLOP": f"{limit.flops / 1e9:.3g}",
        "Peak GFLOP/s": f"{limit.peak_flops_per_second / 1e9:.0f}",
        "MB": f"{limit.bytes / 1e6:.3g}",
        "Read GB/s": f"{limit.read_bytes_per_second / 1e9:.0f}",
        "Limit, ms": f"{limit.seconds * 1e3:.3g}",
        "Fastest peer's share": optional(result.share_of_limit(result.fastest_peer), "{:.0%}"),
        "Ingot's share": optional(result.share_of_limit("ingot"), "{:.0%}"),
    }


def optional(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def table(rows: Sequence[dict[str, str]]) -> str:
    titles = list(rows[0])
    lines = [titles, ["---"] * len(titles), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
