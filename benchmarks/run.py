"""Times Ingot against its peers, interleaved in one process, and prints Markdown tables.

Each result is checked against eager PyTorch first. The exit status is 1 if any runner failed.
"""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch

from benchmarks import artifacts, chart, instructions, machine, report
from benchmarks.case import make_case
from benchmarks.limits import Probes
from benchmarks.measure import measure
from benchmarks.runners import OURS, PEERS
from benchmarks.workloads import GROUPS, WORKLOADS


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    known = [*GROUPS, *WORKLOADS]
    parser = argparse.ArgumentParser("python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{', '.join(known)} (default: all)")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    add("--peers", nargs="*", choices=PEERS, help="default: all")
    add("--avx2", action="store_true", help="hold all to AVX2, without a peer that cannot be")
    add("--ours", nargs="*", choices=OURS, default=list(OURS), help="default: all")
    add("--chart", type=Path, metavar="FILE", help="draw the speed-ups there")
    add("--rounds", type=positive, default=5, help="default: 5")
    add("--threads", type=positive, default=machine.cores(), help="the small group always has 1")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no workload or group is called {unknown[0]}; choose from {', '.join(known)}")
    for file in filter(None, (options.json, options.chart)):
        if not file.parent.is_dir():
            parser.error(f"the folder {file.parent} does not exist")
    chosen = (name for entry in options.names or GROUPS for name in GROUPS.get(entry, [entry]))
    if options.peers is None:
        is_narrowed = options.avx2 and instructions.of_machine() != "AVX2"
        is_narrowed &= not instructions.can_hide()
        options.peers = [x for x in PEERS if not (is_narrowed and x == "onnxruntime")]
    options.names = list(dict.fromkeys(chosen))
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if options.avx2 and not instructions.is_held():
        held = instructions.avx2_environment() | instructions.hiding_avx512(artifacts.CACHE)
        os.execve(sys.executable, sys.orig_argv, held)
    runners = {name: PEERS[name] for name in options.peers}
    runners |= {name: OURS[name] for name in options.ours}
    description = machine.describe() | {
        "instructions": instructions.expected() or "its own vectors"
    }
    probes, results = Probes(), []
    # Progress, and whatever the tools print, stays out of the tables.
    with redirect_stdout(sys.stderr), torch.no_grad():
        for number, name in enumerate(options.names, 1):
            print(f"[{number}/{len(options.names)}] {name}", flush=True)
            case = make_case(name, options.threads)
            results.append(measure(case, runners, options.rounds, probes))
            if options.json:
                data = report.as_data(results, description)
                options.json.write_text(json.dumps(data, indent=2) + "\n")
    print(report.as_markdown(results, description))
    if options.chart:
        chart.draw(results, options.chart)
    # That a peer fails, as OpenVINO does in float64, is a finding, and is in the report.
    return any(result.outcomes[name].failure for result in results for name in options.ours)


if __name__ == "__main__":
    sys.exit(main())
