"""Times each of PyTorch's operators against eager, on one thread, on a sample grown large."""

import argparse
import fnmatch
import gc
import logging
import statistics
import sys
import warnings
from dataclasses import dataclass

import torch

import ingot
from benchmarks import timing
from benchmarks.report import table
from benchmarks.scaled_samples import scaled
from tests.conformance.eligibility import IneligibleError, Observed, run_eagerly, uncounted
from tests.conformance.judge import WrongError, judge
from tests.conformance.samples import OPINFOS, Sample, applies, export_arguments
from tests.conformance.workers import LostError, in_workers

DTYPES = ["float32", "float64", "int64"]
ROUNDS, TURN_SECONDS, PATIENCE_SECONDS = 3, 0.005, 120


@dataclass(frozen=True)
class Timed:
    arguments: str
    eager: float
    ours: float
    difference: str
    """How the results differ from eager's, by the rules of the conformance run."""

    @property
    def ratio(self) -> float:
        return self.ours / self.eager


def measure(case: tuple[str, str]) -> Timed | None:
    """Nothing is timed if no sample can be grown, or Ingot refuses it or its values."""
    if (sample := scaled(*case)) is None:
        return None
    module, (inputs,), _ = export_arguments([sample])
    given = sample.inputs()
    try:
        model = ingot.compile(module, (inputs,), threads=1)
        (results,) = model([given])
    except ingot.IngotError:
        return None
    difference = _difference(case[0], sample, Observed(results, given))
    calls = (lambda: sample(inputs[0])), (lambda: model(inputs))
    rounds = [[timing.median_seconds(x, TURN_SECONDS) for x in calls] for _ in range(ROUNDS)]
    eager, ours = map(statistics.median, zip(*rounds, strict=True))
    return Timed(str(sample), eager, ours, difference)


def _difference(name: str, sample: Sample, actual: Observed) -> str:
    try:
        expected = run_eagerly(sample)
        if not uncounted(OPINFOS[name], expected):
            judge(OPINFOS[name], sample, actual, expected)
    except IneligibleError:
        pass
    except WrongError as error:
        return str(error)
    return ""


def _row(case: tuple[str, str], timed: Timed) -> dict[str, str]:
    return {
        "Operator": case[0],
        "Arguments": timed.arguments,
        "Eager, ms": f"{timed.eager * 1e3:.3g}",
        "Ingot over eager": f"{timed.ratio:.2f}",
        "Difference": timed.difference,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="OpInfos, such as 'linalg.*' (all)")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--above", type=float, default=3, help="list the ratios above this (3)")
    parser.add_argument("--jobs", type=int, default=1, help="processes, each with a core (1)")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    gc.freeze()
    names = [x for x in OPINFOS if any(fnmatch.fnmatchcase(x, y) for y in options.names)]
    cases = [(name, dtype) for dtype in options.dtype for name in names if applies(name, dtype)]
    found: dict[tuple[str, str], Timed] = {}
    for case, timed in in_workers(measure, cases, options.jobs, PATIENCE_SECONDS):
        if isinstance(timed, LostError):
            print(*case, "failed:", timed, flush=True)
        elif timed:
            found[case] = timed
            print(case[1], *_row(case, timed).values(), sep=" | ", file=sys.stderr)
    listed = sorted(found.items(), key=lambda x: -x[1].ratio)
    if rows := [_row(case, x) for case, x in listed if x.ratio > options.above or x.difference]:
        print(table(rows), end="\n\n")
    for dtype in options.dtype:
        if ratios := [timed.ratio for case, timed in found.items() if case[1] == dtype]:
            mean = statistics.geometric_mean(ratios)
            print(f"{dtype}: {len(ratios)} operators, geometric mean {mean:.2f}")


if __name__ == "__main__":
    main()
