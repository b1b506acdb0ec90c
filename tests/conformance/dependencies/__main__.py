"""Records what each operator depends on, and writes the table that ships with Ingot.

Without names it records every case, and replaces the table. With names it adds what those cases
find. It needs no C compiler.
"""

import argparse
import fnmatch
import functools
import gc
import logging
import sys
import warnings
from collections import defaultdict

import torch

from ingot.artifacts.folder.size_report import BASE
from ingot.artifacts.operators.dependencies import (
    DTYPE,
    PRIMITIVE,
    TABLE_FILE,
    DependencyGraph,
    recorded_rows,
)
from tests.conformance.workers import LostError, in_workers

from . import table
from .cases import all_cases, record_case, supported


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make dependencies", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="cases, such as 'linalg.*', aten::add or 'extra:*' (all)")
    add("--check", action="store_true", help="only report the edges that the table lacks")
    add("--part", type=int, nargs=2, metavar=("K", "N"), help="check the Kth of every N cases")
    add("--max-samples", type=int, metavar="N", help="check only the first N samples of a case")
    add("--jobs", type=int, default=1, metavar="N", help="run N processes")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for one case")
    options = parser.parse_args()
    if (options.part or options.max_samples) and not options.check:
        parser.error("--part and --max-samples go with --check")
    for pattern in options.names:
        if not fnmatch.filter(all_cases(), pattern):
            parser.error(f"no case matches {pattern}")
    return options


def is_from_this_pytorch():
    return TABLE_FILE.read_text().startswith(table.HEADER)


def recorded(options):
    """Yields each chosen case with its forward and backward edges."""
    patterns, (first, step) = options.names or ["*"], options.part or (0, 1)
    cases = [x for x in all_cases() if any(fnmatch.fnmatchcase(x, each) for each in patterns)]
    work = functools.partial(record_case, most_samples=options.max_samples)
    for case, result in in_workers(work, cases[first::step], options.jobs, options.timeout):
        if not isinstance(result, LostError):
            yield case, *result
        elif is_from_this_pytorch() or not options.check:  # Others crash on other samples.
            sys.exit(f"the case {case} failed: {result}")


def missing_edges(forward, backward):
    """Describes what the table does not reach. On another PyTorch, only kernels count."""
    graph, is_same_pytorch = DependencyGraph(), is_from_this_pytorch()
    for edges, gradients in ((forward, False), (backward, True)):
        for name in edges:
            if name not in recorded_rows():
                if is_same_pytorch:
                    yield f"{name} has no row"
                continue
            found = table.shown(name, edges[name])
            if not is_same_pytorch:
                found = {x for x in graph.closure(found) if x.startswith((PRIMITIVE, DTYPE))}
            held = graph.closure({name}, gradients) | graph.closure({BASE})
            if missing := sorted(found - held):
                yield f"{name}{' with gradients' if gradients else ''} needs {', '.join(missing)}"


def check(options):
    stale = []
    for case, forward, backward in recorded(options):
        if missing := list(missing_edges(forward, backward)):
            print(f"{case}: {'; '.join(missing)}")
            stale.append(case)
    if stale:
        command = f"make dependencies ARGS='{' '.join(stale)}'"
        sys.exit(f"{TABLE_FILE.name} is out of date; to add these edges, run {command}")


def update(options):
    forward, backward = defaultdict(set), defaultdict(set)
    for _, *found in recorded(options):
        for total, edges in zip((forward, backward), found, strict=True):
            for name, nodes in edges.items():
                total[name] |= nodes
    for name, row in recorded_rows().items() if options.names else ():
        # A row that depends on everything had no sample, but now it may have one.
        if table.EVERYTHING not in row.forward:
            forward[name] |= row.forward
            backward[name] |= row.backward
    TABLE_FILE.write_text(table.text_of(table.rows_of(forward, backward, supported())))


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    options = parse_arguments()
    gc.freeze()
    gc.set_threshold(50_000)
    (check if options.check else update)(options)


if __name__ == "__main__":
    main()
