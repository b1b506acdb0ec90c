"""Checks that the closure of a model's root operators holds all that the model compiles to.

It takes the samples of PyTorch's op_db, or the benchmark's workloads, and needs no C compiler.
"""

import argparse
import collections
import fnmatch
import functools
import gc
import logging
import sys
import warnings

import torch

from benchmarks.workloads import WORKLOADS
from ingot.lower.policy.policy import Policy
from tests.artifacts.closure_check import Checker

from .samples import OPINFOS, VARIANTS, applies, export_arguments, samples_of
from .workers import LostError, in_workers


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.conformance.closure", description=__doc__
    )
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="OpInfos or workloads, such as 'linalg.*' (all)")
    add("--workloads", action="store_true", help="take the workloads in place of op_db")
    add("--variant", nargs="+", choices=VARIANTS, default=["float32"])
    add("--max-samples", type=int, metavar="N", help="choose N samples of each OpInfo")
    add("--seed", type=int, default=0, help="decides that choice")
    add("--jobs", type=int, default=1, metavar="N", help="run N processes")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for one OpInfo")
    return parser.parse_args()


def check_samples(checker, samples, gradients):
    """How many of them compile, and what those miss."""
    if not samples:
        return 0, set()
    try:
        captured = checker.capture(*export_arguments(samples), gradients=gradients)
    except Exception:
        if len(samples) == 1:
            return 0, set()
        each = [check_samples(checker, [sample], gradients) for sample in samples]
        return sum(count for count, _ in each), set().union(*(misses for _, misses in each))
    return len(samples), checker.misses(captured)


def run_case(checker, options, case):
    variant, name = case
    gradients = VARIANTS[variant].requires_grad
    if options.workloads:
        return 1, checker.misses(checker.capture(*WORKLOADS[name](), gradients=gradients))
    samples = samples_of(name, variant, options.max_samples, options.seed)
    dense = [x for x in samples if all(tensor.layout is torch.strided for tensor in x.tensors)]
    return check_samples(checker, dense, gradients)


def main():
    options = parse_arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(50_000)
    cases = [
        (variant, name)
        for variant in options.variant
        for name in (WORKLOADS if options.workloads else OPINFOS)
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.names)
        if options.workloads or applies(name, variant)
    ]
    work = functools.partial(run_case, Checker(Policy()), options)
    totals = collections.defaultdict(collections.Counter)
    for (variant, name), result in in_workers(work, cases, options.jobs, options.timeout):
        count, misses = (0, {str(result)}) if isinstance(result, LostError) else result
        totals[variant].update(cases=min(count, 1), samples=count, failed=min(len(misses), 1))
        for miss in sorted(misses):
            print(f"{name} ({variant}): {miss}", flush=True)
    for variant, total in totals.items():
        print("{}: {samples} samples of {cases} compiled; {failed} missed".format(variant, **total))
    return any(total["failed"] for total in totals.values())


if __name__ == "__main__":
    sys.exit(main())
