"""Feeds a runtime mutants of some packed models, with libFuzzer under ASan and UBSan."""

import argparse
import dataclasses
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from examples import echo, sparse_linear
from ingot import api
from ingot.artifacts.file.writer import write_memory
from ingot.artifacts.folder.sources import executor_sources
from ingot.backends.bytecode.encoding import FormulaRecord, Need, Operation, encode
from ingot.backends.bytecode.print_runtime import generate_runtime
from ingot.options import Options
from ingot.toolchain.compiler import COMPILE_FLAGS
from ingot.toolchain.targets import TARGETS

SANITIZERS = ["-fsanitize=fuzzer-no-link,address,undefined", "-fno-sanitize-recover=all"]
LIMITS = {
    "STATE_BYTES": 1 << 20,
    "WORKSPACE_BYTES": 1 << 23,
    "DATA_BYTES": 1 << 23,
    "ITERATIONS": 64,
    "POINTS": 1 << 24,
}
"""Low, so that a mutant within them is quick."""
VARYING = {0: torch.export.Dim("n", min=1, max=40)}


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(6))

    def forward(self, index):
        self.seen.index_add_(0, index, torch.rand(index.shape))
        return self.seen[index] * 2


def branches(x):
    _, grown = torch.while_loop(
        lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), (x.sum().long(), x)
    )
    return torch.cond(x.sum() > 0, torch.exp, torch.neg, (grown,))


def peels(x):
    """Its loop shrinks one tensor, and appends to another."""
    levels, found = x[:, 0], []
    while len(levels) > 0:
        found.append(x[0] if len(levels) % 2 else x[0, :3])
        levels = levels[1:][levels[1:] <= levels[0]]
    return torch.cat(found), len(found)


def attends(x):
    mask = x[..., :1] > x[..., :1].mT
    attend = functional.scaled_dot_product_attention
    return attend(x, x, x, mask) + attend(x, x[:, :1], x[:, :1], is_causal=True, enable_gqa=True)


def seeds():
    """Between them they use every generic kernel. Each is a source, an input and options."""
    rows, image = torch.randn(5, 24), torch.randn(2, 16, 6, 5)
    layers = nn.Sequential(nn.Linear(24, 20), nn.LayerNorm(20), nn.GELU())
    yield layers, rows, {}
    yield nn.Linear(24, 20), rows, {"precision": "int8"}
    yield nn.Linear(24, 20), rows, {"precision": "bfloat16"}
    yield nn.Linear(24, 20).half(), rows.half(), {}
    yield (lambda x: x @ x.T), rows, {}
    yield nn.Conv2d(16, 8, (2, 3), 2, 1, groups=2), image, {}
    yield nn.Conv2d(3, 4, 3, padding=1), image[:, :3], {}
    yield nn.Conv2d(32, 64, 3, padding=1), torch.randn(2, 32, 12, 12), {}
    yield nn.Conv2d(16, 16, 3, padding=1, groups=16), image, {}
    yield nn.Conv2d(16, 16, 3, 2, groups=4), image, {}
    yield attends, image, {}
    yield nn.GRU(24, 4), rows, {}
    yield branches, rows, {}
    yield peels, rows, {}
    yield (lambda x: (kept := x[x[:, 0] <= 0]) @ kept[1:].T), rows, {}
    yield (
        (lambda x: x.repeat_interleave(x[0, 0].long().abs() + x[:, 1].long() % 3 + 90, 0)),
        rows,
        {},
    )
    yield (lambda x: (x.topk(3).indices, x.cumsum(0), x.amax(0))), rows, {}
    yield (lambda x: functional.pad(x, (2, 2), "reflect").T.flatten()), rows, {}
    yield (lambda x: functional.interpolate(x, scale_factor=1.5)), image, {}
    yield Counting(), torch.zeros(5, dtype=torch.int64), {}
    yield echo.Echo(delay=50), torch.zeros(5), {}
    yield sparse_linear.SparseLinear(nn.Linear(3, 2)), torch.zeros(5, 3), {}


def on_generic_kernels(plan):
    needs = (Need("", "") if need.name[:1] == "#" else need for need in plan.needs)
    return dataclasses.replace(plan, needs=tuple(needs))


def unshared(plan):
    """Each size of an instruction gets a formula of its own, so that a mutation can alter one."""

    def of_entry(entry):
        formulas = list(entry.formulas)

        def own(size):
            if size < 0 or formulas[size].operation != Operation.CONSTANT:
                return size
            formulas.append(FormulaRecord(Operation.CONSTANT, formulas[size].left))
            return len(formulas) - 1

        def of_routine(routine):
            body = (dataclasses.replace(x, sizes=tuple(map(own, x.sizes))) for x in routine.body)
            return dataclasses.replace(routine, body=tuple(body))

        steps = tuple(dataclasses.replace(x, schemas=()) for x in entry.steps)
        routines = tuple(map(of_routine, entry.routines))
        return dataclasses.replace(entry, routines=routines, steps=steps, formulas=tuple(formulas))

    return dataclasses.replace(plan, entries=tuple(map(of_entry, plan.entries)))


def write_corpus(folder):
    """Gives the sources of a runtime for it."""
    folder.mkdir(exist_ok=True)
    offers, compiled = {}, {}
    for number, (source, example, options) in enumerate(seeds()):
        made = api.pack_in_memory(
            api.Request(source, (example,), (VARYING,), Options.parse(options)), "", len
        )
        artifact, plan = made.artifact, made.assembly.plan
        offers |= made.assembly.table_entries
        compiled |= made.assembly.compiled if number % 3 == 2 or number == 0 else {}
        objects = b"".join(
            len(x).to_bytes(64, "little") + x + bytes(-len(x) % 64) for x in artifact.objects
        )
        head = struct.pack("<BBHB", 1, 5, artifact.weights.size // 64, len(objects) // 64) + objects
        (folder / f"seed{number}").write_bytes(head + encode(plan))
        (folder / f"generic{number}").write_bytes(head + encode(unshared(on_generic_kernels(plan))))
        if artifact.weights.size < 1000:
            (folder / f"whole{number}").write_bytes(b"\0\5" + write_memory(artifact, {})[:])
    return executor_sources("runtime", generate_runtime(offers, compiled))


def build(sources, folder, optimization):
    sources = sources | {"files.c": Path(__file__).with_suffix(".c").read_bytes()}
    for name, content in sources.items():
        (folder / name).write_bytes(content)
    limits = [f"-DIG_MOST_{name}={limit}" for name, limit in LIMITS.items()]
    flags = [
        *COMPILE_FLAGS,
        *TARGETS["native"].variants[0].flags,
        *SANITIZERS,
        *limits,
        optimization,
        "-g1",
        "-w",
    ]
    units = [name for name in sources if name.endswith(".c")]
    with ThreadPoolExecutor(2) as workers:
        commands = (["clang", *flags, "-c", unit] for unit in units)
        list(workers.map(lambda x: subprocess.run(x, cwd=folder, check=True), commands))
    objects = [unit[:-1] + "o" for unit in units]
    link = ["clang", "-fsanitize=fuzzer,address,undefined", *objects, "-lm", "-o", "fuzzer"]
    subprocess.run(link, cwd=folder, check=True)
    return folder / "fuzzer"


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzzing.files", description=__doc__)
    parser.add_argument("--seconds", type=int, default=1200)
    parser.add_argument("--runs", type=int, default=-1, help="stop after so many mutants")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for the corpus and the program")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        fuzzer = build(
            write_corpus(folder / "corpus"), folder, "-O1" if options.runs < 0 else "-O0"
        )
        settings = {"max_total_time": options.seconds, "runs": options.runs, "seed": options.seed}
        settings |= {"timeout": 60, "artifact_prefix": f"{options.keep or '.'}/"}
        flags = [f"-{name}={value}" for name, value in settings.items()]
        return subprocess.run([fuzzer, *flags, folder / "corpus"]).returncode


if __name__ == "__main__":
    sys.exit(main())
