"""The files that the peers load. They are slow to make, so they are kept under build/bench."""

import hashlib
import inspect
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import instructions, machine
from benchmarks.case import Case

CACHE = Path(__file__).resolve().parent.parent / "build" / "bench"


@dataclass(frozen=True)
class Artifact:
    path: Path
    build_seconds: float  # From the run that made it.


def aotinductor_package(case: Case) -> Artifact:
    def make(path: Path) -> None:
        from torch._inductor import aoti_compile_and_package

        program = torch.export.export(case.module, case.inputs)
        aoti_compile_and_package(
            program, package_path=str(path), inductor_configs={"freezing": True}
        )

    # Its code is specific to the CPU and the thread count.
    conditions = machine.instruction_sets(), instructions.expected(), case.threads
    return cached(case, "model.pt2", make, *conditions)


def onnx_file(case: Case) -> Artifact:
    def make(path: Path) -> None:
        torch.onnx.export(case.module, case.inputs, path, dynamo=True, verbose=False)

    return cached(case, "model.onnx", make, machine.versions().get("onnxscript"))


def fingerprint(case: Case, *conditions: object) -> str:
    versions = machine.versions()
    facts = [
        versions["torch"],
        versions.get("transformers"),
        inspect.getsource(type(case.module)),
        case.module,
        [(tensor.shape, tensor.dtype) for tensor in case.inputs],
        conditions,
    ]
    digest = hashlib.sha256(repr(facts).encode())
    for tensor in case.module.state_dict().values():
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]


def cached(case: Case, file: str, make: Callable[[Path], None], *conditions: object) -> Artifact:
    folder = CACHE / f"{case.name}-{Path(file).suffix[1:]}-{fingerprint(case, *conditions)}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # The folder appears whole or not at all, so an interrupted run leaves nothing stale.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            start = time.perf_counter()
            make(draft / file)
            (draft / "seconds.json").write_text(json.dumps(time.perf_counter() - start))
            if not folder.exists():
                draft.rename(folder)
    return Artifact(folder / file, json.loads((folder / "seconds.json").read_text()))
