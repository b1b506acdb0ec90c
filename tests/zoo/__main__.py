"""Builds the zoo's models and compares them with eager. A run of all writes docs/models.md."""

import argparse
import fnmatch
import gc
import importlib
import itertools
import os
import sys
import warnings

import torch
import transformers

from tests.conformance.workers import LostError, in_workers
from tests.zoo import PACKAGES, report
from tests.zoo.judging import Result, judge


def find_cases(patterns):
    """By "package/model". The packages take turns, so that a part of a run is a fair sample."""
    tables = []
    for package in PACKAGES:
        if any("/" not in x or fnmatch.fnmatch(package, x.partition("/")[0]) for x in patterns):
            models = importlib.import_module(f"tests.zoo.from_{package.replace('-', '_')}").MODELS
            tables.append([(f"{package}/{name}", case) for name, case in models.items()])
    return {
        name: case
        for name, case in filter(None, itertools.chain(*itertools.zip_longest(*tables)))
        if any(fnmatch.fnmatch(name, x if "/" in x else f"*/{x}") for x in patterns)
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="such as 'timm/*' or 'Llama*'")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=float, default=420, help="seconds for one model")
    parser.add_argument("--resume", action="store_true", help="skip models that have a result")
    parser.add_argument("--page", action="store_true", help="only write the page from the results")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    cases = find_cases(options.patterns or ["*"])
    if not cases:
        parser.error("no model has such a name")
    known = report.load() if options.resume or options.page else {}
    names = [] if options.page else [name for name in cases if name not in known]
    gc.freeze()  # The collector would otherwise walk all of the packages again and again.
    gc.set_threshold(50_000)
    for name, result in in_workers(lambda x: judge(cases[x]), names, options.jobs, options.timeout):
        if isinstance(result, LostError):
            result = Result("crashed", message=str(result))
        report.store(name, result)
        print(report.line(name, result), flush=True)

    results = {name: x for name, x in report.load().items() if name in cases}
    print(report.summary(results))
    if not options.patterns:
        report.write_page(results, len(cases))
    return not report.is_acceptable(results)


if __name__ == "__main__":
    sys.exit(main())
