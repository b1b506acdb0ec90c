"""Runs the samples of PyTorch's op_db through Ingot, and compares the results with eager's."""

import argparse
import fnmatch
import functools
import gc
import logging
import os
import random
import sys
import warnings
from pathlib import Path

import torch

from . import gradients, report, results
from .executors import EXECUTORS
from .results import CRASHED, PASSED, REFUSED, WRONG, Outcome, Result
from .samples import DEFAULT_VARIANTS, OPINFOS, VARIANTS, applies
from .trial import outcomes_of
from .workers import LostError, in_workers

KNOWN_REFUSALS = Path(__file__).with_name("refusals.txt")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="OpInfos, such as div.* or 'linalg.*' (all)")
    add("--exclude", nargs="+", default=[], metavar="NAME", help="OpInfos to leave out")
    add("--variant", nargs="+", choices=VARIANTS, default=DEFAULT_VARIANTS, help="(the first 7)")
    add("--interpret", action="store_true", help="use the NumPy interpreter in place of C")
    add("--packed", action="store_true", help="use the executor and generic kernels")
    add("--max-samples", type=int, metavar="N", help="choose N samples of each OpInfo")
    add("--part", type=int, metavar="N", help="choose N of the OpInfos for each variant")
    add("--seed", type=int, default=0, help="decides those two choices")
    add("--jobs", type=int, default=1, metavar="N", help="run N processes")
    add("--timeout", type=float, default=1800, metavar="SECONDS", help="for one OpInfo")
    add("--results", type=Path, metavar="FILE", help="save to it, and skip what it already has")
    add("--retry", action="store_true", help="run again what did not pass in that file")
    add("--again", action="store_true", help="run again all that is chosen")
    add("--excluded", action="store_true", help="list what is not eligible, with reasons")
    add("--record", action="store_true", help=f"update {KNOWN_REFUSALS.name}")
    add("--quiet", action="store_true", help="print only the summary")
    options = parser.parse_args()
    for pattern in options.names:
        if not fnmatch.filter(OPINFOS, pattern):
            parser.error(f"no OpInfo matches {pattern}")
    return options


def chosen_cases(options):
    def matches(name, patterns):
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    names = [x for x in OPINFOS if matches(x, options.names) and not matches(x, options.exclude)]
    generator, cases = random.Random(options.seed), []
    for variant in options.variant:
        own = [(variant, name) for name in names if applies(name, variant)]
        cases += generator.sample(own, min(options.part, len(own))) if options.part else own
    return cases


def run_case(settings, case):
    def cpu_seconds():
        return sum(os.times()[:4])

    variant, name = case
    start, executor = cpu_seconds(), EXECUTORS[settings["executor"]]
    if VARIANTS[variant].requires_grad:
        outcomes = gradients.outcomes_of(
            name, VARIANTS[variant].order, settings["limit"], settings["seed"]
        )
    else:
        outcomes = outcomes_of(name, variant, executor, settings["limit"], settings["seed"])
    return Result(name, variant, settings, round(cpu_seconds() - start, 2), outcomes)


def run(options, cases):
    executor = "interpreted" if options.interpret else "packed" if options.packed else "compiled"
    settings = {"executor": executor, "limit": options.max_samples, "seed": options.seed}
    saved = results.load(options.results) if options.results and not options.again else {}
    found = {
        case: result
        for case, result in saved.items()
        if result.settings == settings
        and not (options.retry and result.status not in (PASSED, None))
    }
    pending = [case for case in cases if case not in found]
    work = functools.partial(run_case, settings)
    for (variant, name), result in in_workers(work, pending, options.jobs, options.timeout):
        if isinstance(result, LostError):
            result = Result(name, variant, settings, 0, [Outcome(0, CRASHED, str(result))])
        found[result.key] = result
        if options.results:
            results.append(options.results, result)
        if not options.quiet:
            print(report.progress(result), flush=True)
    return [found[case] for case in cases]


def new_refusals(found, record):
    """The cases that are refused although the file of known refusals does not list them."""
    lines = (line.split() for line in KNOWN_REFUSALS.read_text().splitlines())
    known = {(variant, name) for name, *variants in lines for variant in variants}
    found = [result for result in found if result.variant in DEFAULT_VARIANTS]
    refused = {result.key for result in found if result.status == REFUSED}
    if record:
        known = (known - {result.key for result in found}) | refused
        rows = (
            [name, *(variant for variant in DEFAULT_VARIANTS if (variant, name) in known)]
            for name in sorted({name for _, name in known})
        )
        KNOWN_REFUSALS.write_text("".join(f"{' '.join(row)}\n" for row in rows))
    return sorted(refused - known)


def main():
    options = parse_arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    # Collections would otherwise walk all of PyTorch and op_db, again and again.
    gc.freeze()
    gc.set_threshold(50_000)
    found = run(options, chosen_cases(options))
    print(report.summary(found, options.excluded))
    if regressions := new_refusals(found, options.record):
        listed = ", ".join(f"{name} ({variant})" for variant, name in regressions)
        print(f"\nRefused, but not in {KNOWN_REFUSALS.name}: {listed}")
    return bool(regressions) or any(result.status in (CRASHED, WRONG) for result in found)


if __name__ == "__main__":
    sys.exit(main())
