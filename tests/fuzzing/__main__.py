"""Compares eager PyTorch with Ingot on random programs, with the C under ASan and UBSan."""

import argparse
import dataclasses
import gc
import logging
import os
import re
import shlex
import subprocess
import sys
import traceback
import warnings
from collections import Counter

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
PATH_NAMES = ("static", "packed", "state", "gradients", "symbolic", "gpu")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzzing", description=__doc__)
    parser.add_argument("--programs", type=int, default=200, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--paths", nargs="+", default=["static", "gradients"], choices=PATH_NAMES)
    parser.add_argument(
        "--batch", type=int, default=20, metavar="N", help="programs in one compile"
    )
    parser.add_argument(
        "--control", action="store_true", help="draw branches, loops and sizes from data"
    )
    parser.add_argument("--no-sanitizers", action="store_true")
    return parser.parse_args()


def restart_under_sanitizers():
    """ASan must be in the process from its start, but not in the compilers that it runs."""
    compiler = os.environ.get("CC", "cc")
    if SANITIZERS in compiler:
        os.environ.pop("LD_PRELOAD", None)
        return
    asking = (
        [*shlex.split(compiler), f"-print-file-name={x}"] for x in ("libasan.so", "libstdc++.so")
    )
    preloaded = " ".join(subprocess.check_output(x, text=True).strip() for x in asking)
    changes = {
        # The last -O counts, and sanitized code takes twice as long to compile at -O2.
        "CC": shlex.join(["sh", "-c", f'exec {compiler} {SANITIZERS} "$@" -O1', "cc"]),
        "LD_PRELOAD": preloaded,
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
    }
    os.execve(sys.executable, sys.orig_argv, os.environ | changes)


def drawn(count, seed, with_control):
    """That many programs. Hypothesis likes to vary only the end, so they must start differently."""
    import hypothesis

    from .steps import programs

    found, rounds = {}, 0
    while len(found) < count:

        @hypothesis.seed(f"{seed}/{rounds}")
        @hypothesis.settings(
            max_examples=200,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(programs(with_control))
        def collect(program):
            if len(program.lines) >= 3 and program.results and program.has_control == with_control:
                found.setdefault((program.lines[:3], program.inputs[:2]), program)

        collect()
        rounds += 1
    return list(found.values())[:count]


def fault_of(path, programs):
    try:
        path(programs)
    except Exception as error:
        return error
    return None


def shrunk(path, program, fault):
    """Without the results and the lines that the fault does not need."""
    for field in ("results", "lines"):
        for item in reversed(getattr(program, field)):
            rest = tuple(x for x in getattr(program, field) if x != item)
            smaller = dataclasses.replace(program, **{field: rest})
            try:
                smaller.function()(*smaller.tensors())
            except Exception:
                continue
            if rest and type(again := fault_of(path, [smaller])) is type(fault):
                program, fault = smaller, again
    return program, fault


def is_known_limit(fault):
    """A refusal, or the error of a call in which eager broadcasts a size from data that is 1."""
    from ingot import InputError, UnsupportedError

    is_broadcast = re.match(r"sizes that depend on the data must satisfy \w+ == \w+,", str(fault))
    return isinstance(fault, UnsupportedError) or (isinstance(fault, InputError) and is_broadcast)


def check(name, programs, tally):
    from .paths import PATHS, SkippedError

    fault = fault_of(PATHS[name].run, programs)
    if fault is None:
        tally[name, "passed"] += len(programs)
    elif len(programs) > 1:
        before = tally[name, "passed"]
        for half in (programs[: len(programs) // 2], programs[len(programs) // 2 :]):
            check(name, half, tally)
        if tally[name, "passed"] - before == len(programs):
            tally[name, "failed"] += 1
            print(f"These fail only together on the {name} path: {fault!r}", *programs, sep="\n")
    elif isinstance(fault, SkippedError):
        tally[name, "skipped"] += 1
    elif programs[0].has_control and is_known_limit(fault):
        tally[name, "refused"] += 1
        print(f"Refused: {fault}", flush=True)
    else:
        tally[name, "failed"] += 1
        program, fault = shrunk(PATHS[name].run, programs[0], fault)
        print(
            f"This fails on the {name} path:\n{program}",
            *traceback.format_exception(fault, limit=-2)[-3:],
            flush=True,
        )


def main():
    options = parse_arguments()
    if not options.no_sanitizers:
        restart_under_sanitizers()
    import torch

    from .paths import PATHS

    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    programs, tally = drawn(options.programs, options.seed, options.control), Counter()
    gc.freeze()
    gc.set_threshold(50_000)
    for start in range(0, len(programs), options.batch):
        # A sanitizer ends the process, so this line is what tells where.
        print(f"seed {options.seed}, programs from {start}", file=sys.stderr, flush=True)
        for name in options.paths:
            batch = programs[start : start + options.batch]
            possible = list(filter(PATHS[name].takes, batch))
            tally[name, "skipped"] += len(batch) - len(possible)
            if possible:
                check(name, possible, tally)
    print(
        *(f"{name}: {count} {outcome}" for (name, outcome), count in sorted(tally.items())),
        sep="\n",
    )
    return any(outcome == "failed" for _, outcome in tally)


if __name__ == "__main__":
    sys.exit(main())
