"""Times models that are loaded as data against their static builds, and weighs some runtimes."""

import argparse
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import yaml

import ingot
from benchmarks import machine, workloads
from benchmarks.case import as_arrays, make_case
from benchmarks.report import table
from benchmarks.scaling import milliseconds
from ingot.cli.application import execute


def source_of(name: str) -> str:
    return f"{workloads.__file__}:{name}"


def runtime(out: Path, *arguments: str) -> Path:
    if execute(["runtime", *arguments, "-o", str(out)]):
        raise RuntimeError(f"cannot build a runtime from {arguments}")
    return out


def speed(name: str, folder: Path, rounds: int) -> dict[str, str]:
    """The runtimes are made first, and then the weights change, as in fine-tuning."""
    case = make_case(name, machine.cores())
    own = runtime(folder / "own", source_of(name))
    operators = yaml.safe_load((own / "selected_operators.yaml").read_text())["operators"]
    roots = {x.partition(".")[0] for x, use in operators.items() if use["is_root_operator"]}
    (folder / "roots.txt").write_text("\n".join(roots))
    bare = runtime(folder / "bare", "--ops", str(folder / "roots.txt"))
    for weight in case.module.parameters():
        weight.mul_(1 + torch.randn_like(weight) / 100)
    case = replace(case, expected=as_arrays(case.module(*case.inputs)))
    ingot.build(case.module, case.inputs, out=folder / "static")
    ingot.pack(case.module, case.inputs, out=folder / "tuned.ingot")
    models = {"static": ingot.load(folder / "static", threads=case.threads, mapped=True)}
    for kind, each in (("compiled", own), ("generic", bare)):
        # One file for all, since where its pages lie is worth a few percent.
        models[kind] = ingot.load(
            folder / "static", runtime=each, threads=case.threads, mapped=True
        )
        tuned = ingot.load(folder / "tuned.ingot", runtime=each)
        if not case.error(tuned(*case.arrays)) < 1e-4:
            raise RuntimeError(f"{name}, packed, is wrong on {kind} kernels")
    found = milliseconds({kind: (case, model) for kind, model in models.items()}, rounds)
    return {
        "Workload": name,
        "Static build, ms": f"{found['static']:.4g}",
        "Its own runtime": f"{found['compiled'] / found['static']:.2f}",
        "Generic kernels": f"{found['generic'] / found['static']:.2f}",
        "Its own runtime, KB": kilobytes(own),
        "From bare names, KB": kilobytes(bare),
    }


def kilobytes(folder: Path) -> str:
    return f"{(folder / 'libruntime.so').stat().st_size / 1000:.1f}"


def sizes(folder: Path) -> list[dict[str, str]]:
    choices = {
        "the executor alone": [],
        "the three small workloads": list(map(source_of, workloads.GROUPS["small"])),
        "minilm and resnet50": list(map(source_of, ("minilm", "resnet50"))),
        "every operator in float32": ["--all", "--dtype", "float32"],
        "every operator in every dtype": ["--all"],
    }
    rows = []
    for number, (title, arguments) in enumerate(choices.items()):
        with mock.patch.dict(os.environ, INGOT_CACHE_DIR=str(folder / f"cache{number}")):
            start = time.perf_counter()
            made = runtime(folder / str(number), *arguments)
            seconds = f"{time.perf_counter() - start:.1f}"
        rows.append(
            {"Runtime": title, "Stripped library, KB": kilobytes(made), "Cold build, s": seconds}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.runtimes", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help="in place of all, and the sizes"
    )
    parser.add_argument("--rounds", type=int, default=9)
    options, tables = parser.parse_args(), [list[dict[str, str]]()]
    with redirect_stdout(sys.stderr), torch.no_grad():
        for name in options.names or workloads.WORKLOADS:
            with tempfile.TemporaryDirectory() as folder:
                tables[0].append(speed(name, Path(folder), options.rounds))
        if not options.names:
            with tempfile.TemporaryDirectory() as folder:
                tables.append(sizes(Path(folder)))
    print(*map(table, tables), sep="\n\n")


if __name__ == "__main__":
    main()
