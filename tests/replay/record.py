"""Writes the generated C of the workloads and of some operator samples. No C compiler runs."""

import fnmatch
import hashlib
import random
import re
import sys
from pathlib import Path

import torch

from benchmarks.workloads import WORKLOADS
from ingot.capture.program import capture
from ingot.errors import IngotError
from ingot.lower.policy.policy import Policy
from ingot.pipeline import compile_program

SAMPLES_OF_EACH = 2
VARIANTS = ("float32", "dynamic", "int64", "bfloat16")


def generated(*arguments):
    """The text of each file by its name, with a digest of the plan for runtimes."""
    try:
        program = capture(*arguments, Policy()).program
        artifact = compile_program(program, dump=None, progress=lambda _: None, schemas={})
    except IngotError as error:
        return {"refused.txt": type(error).__name__}
    # Comments quote the model's lines, whose numbers are no part of the code.
    files = {name: re.sub(r"\.py:\d+", ".py", text) for name, text in artifact.sources.items()}
    plan = re.sub(rb"\.py:\d+", b".py", artifact.bytecode)
    return files | {"plan.txt": hashlib.sha256(plan).hexdigest()}


def workloads(pattern):
    for name in fnmatch.filter(WORKLOADS, pattern):
        yield name, (*WORKLOADS[name](), None)


def operators(count, seed):
    from tests.conformance import samples  # This freezes the flags of `torch.backends`.

    chooser = random.Random(seed)
    for name in chooser.sample(sorted(samples.OPINFOS), count):
        if variants := [x for x in VARIANTS if samples.applies(name, x)]:
            variant = chooser.choice(variants)
            chosen = samples.samples_of(name, variant, SAMPLES_OF_EACH, seed)
            yield f"{name}-{variant}", samples.export_arguments(chosen)


@torch.no_grad()
def main(out, pattern, count, seed):
    for cases in (workloads(pattern), operators(int(count), int(seed))):
        for name, arguments in cases:
            (folder := Path(out, name)).mkdir(parents=True)
            for file, text in generated(*arguments).items():
                (folder / file).write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
