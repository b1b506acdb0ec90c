"""Compares eager PyTorch with Ingot on random Python: state, sizes and changes between calls."""

import argparse
import gc
import logging
import os
import re
import shlex
import sys
import tempfile
import warnings
from collections import Counter, defaultdict

from .fragments import FRAGMENTS
from .programs import PATHS, draw
from .workers import run_all


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzzing.python", description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=300, metavar="N", help="programs, each on one path in turn")
    add("--seed", type=int, default=0, metavar="S")
    add("--jobs", type=int, default=1, metavar="J")
    add("--paths", nargs="+", default=PATHS, choices=PATHS)
    add("--only", type=int, metavar="NUMBER", help="run this program, cut it down and print it")
    add("--fragments", nargs="+", default=(), choices=FRAGMENTS, metavar="NAME", help="no others")
    add("--shrink", action="store_true", help="cut down every program that fails")
    add("--brief", action="store_true", help="print a line for a failure, without its program")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for one program")
    return parser.parse_args()


def prepare(folder):
    """Sets up what the workers inherit. The C is not what is tested here, so it is built fast."""
    compiler = os.environ.get("CC", "cc")
    os.environ["CC"] = shlex.join(["sh", "-c", f'exec {compiler} "$@" -O0', "cc"])
    os.environ.setdefault("INGOT_CACHE_DIR", os.path.join(folder, "cache"))
    os.environ["INGOT_NUM_THREADS"] = "1"
    import torch._dynamo

    torch.set_num_threads(1)
    # Most of the time goes to graphs for yet another value of a counter.
    torch._dynamo.config.recompile_limit = 4
    torch._logging.set_logs(all=logging.CRITICAL)
    warnings.simplefilter("ignore")
    logging.getLogger("ingot").addHandler(logging.NullHandler())
    gc.freeze()
    gc.set_threshold(50_000)


def reason(detail):
    """A message without what is particular to one program."""
    lines = [line.strip() for line in detail.splitlines() if line.strip()]
    text = " ".join(line for line in lines[:2] if not line.startswith("at "))
    return re.sub(r"\d+", "N", re.sub(r"`[^`]*`|\S+\.py:\d+", "_", text))[:160]


def summarize(verdicts, seconds, explained):
    for path, found in verdicts.items():
        print(f"\n{path}: {len(found)} programs, {seconds[path] / len(found):.2f} CPU seconds each")
        for outcome, count in Counter(each.outcome for each in found).most_common():
            print(f"{path}: {count} {outcome}")
            if outcome in explained:
                reasons = Counter(reason(x.detail) for x in found if x.outcome == outcome)
                for text, times in reasons.most_common(8):
                    print(f"    {times:4} {text}")


def main(options, folder):
    prepare(folder)
    from . import judge

    alone = options.only is not None

    def run(program):
        verdict = judge.judge(program, folder)
        if verdict.outcome in judge.FAILURES and (alone or options.shrink):
            return judge.shrunk(program, verdict, folder)
        return program, verdict

    programs = [
        draw(options.seed, number, options.paths[number % len(options.paths)], options.fragments)
        for number in ([options.only] if alone else range(options.count))
    ]
    verdicts, seconds, suspects = defaultdict(list), Counter(), Counter()
    results = run_all(run, programs, options.jobs, options.timeout)
    for done, (program, result, took) in enumerate(results, 1):
        if isinstance(result, ChildProcessError):
            result = program, judge.Verdict(judge.CRASH, str(result))
        program, verdict = result
        verdicts[program.path].append(verdict)
        seconds[program.path] += took
        names = sorted({part.name for part in program.parts})
        if failed := verdict.outcome in judge.FAILURES:
            suspects.update(names)
        if failed or alone:
            detail = verdict.detail.partition("\n")[0] if options.brief else verdict.detail
            print(f"{verdict.outcome}: {program.title} ({', '.join(names)}): {detail}", flush=True)
            if not options.brief:
                print(f"\n{program}", flush=True)
        if done % 100 == 0:
            print(f"{done} of {len(programs)}", file=sys.stderr, flush=True)
    explained = (judge.REFUSED, judge.REFUSED_WITHOUT_LINE, judge.REFUSED_CALL, judge.DYNAMO)
    summarize(verdicts, seconds, explained)
    if suspects:
        print(
            "\nMost often in failures:", ", ".join(f"{x} {n}" for x, n in suspects.most_common(15))
        )
    return bool(suspects)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(parse_arguments(), scratch))
