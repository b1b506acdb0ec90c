"""Each tool, set up to run a case in float32 with the case's thread count.

Every call is handed its inputs, and returns outputs that the caller can read. Within that rule a
peer gets its best: it may skip its Python wrapper, and reuse its output buffers. Where it has
several ways to be called, the fastest for the case is the one that is timed.
"""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import artifacts, cold_start, footprint
from benchmarks.case import Case
from benchmarks.instructions import SETS, of_mlas, widest_in

Call = Callable[[], Any]


@dataclass(frozen=True)
class Runner:
    calls: dict[str, Call]
    facts: dict[str, Any] = field(default_factory=dict)
    file: Path | None = None
    """What a new process would load."""
    instructions: str | None = None
    """The widest vector instructions that it uses, if it can tell."""


def eager(case: Case) -> Runner:
    module, inputs = case.module, case.inputs
    used = widest_in(torch.backends.cpu.get_cpu_capability()) or SETS[0]
    return Runner({"module": lambda: module(*inputs)}, instructions=used)


def aotinductor(case: Case) -> Runner:
    from torch._inductor import aoti_load_package, cpu_vec_isa

    package = artifacts.aotinductor_package(case)
    # `run_single_threaded` means one caller, with no locks. The kernels still use every thread.
    run = aoti_load_package(str(package.path), run_single_threaded=True).loader.boxed_run
    inputs = case.inputs
    calls = {"loader": lambda: run([*inputs])}
    used = widest_in(cpu_vec_isa.pick_vec_isa()) or SETS[0]
    return Runner(calls, {"build_seconds": package.build_seconds}, package.path, used)


def onnxruntime(case: Case) -> Runner:
    file = artifacts.onnx_file(case)
    session = cold_start.onnxruntime_session(file.path, case.threads)
    feed = dict(zip((entry.name for entry in session.get_inputs()), case.arrays, strict=True))
    names = [entry.name for entry in session.get_outputs()]
    binding, outputs = session.io_binding(), [np.empty(x.shape, x.dtype) for x in case.expected]
    for name, array in zip(names, outputs, strict=True):
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def bound() -> Any:
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        return outputs

    calls = {"run": lambda: session.run(names, feed), "io_binding": bound}
    return Runner(calls, {"build_seconds": file.build_seconds}, file.path, of_mlas())


def openvino(case: Case) -> Runner:
    file, arrays = artifacts.onnx_file(case), case.arrays
    start = time.perf_counter()
    model = cold_start.openvino_model(file.path, case.threads)
    ov = import_module("openvino")
    seconds = file.build_seconds + time.perf_counter() - start
    request = model.create_infer_request()
    outputs = [np.empty(x.shape, x.dtype) for x in case.expected]
    for index, array in enumerate(outputs):
        request.set_output_tensor(index, ov.Tensor(array, shared_memory=True))
    infer = super(ov.InferRequest, request).infer

    def bound() -> Any:
        tensors = {i: ov.Tensor(array, shared_memory=True) for i, array in enumerate(arrays)}
        infer(tensors, share_outputs=True, decode_strings=False)
        return outputs

    nodes = model.get_runtime_model().get_ops()
    kinds = [node.get_rt_info()["primitiveType"].astype(str) for node in nodes]
    used = widest_in([of_mlas() if "mlas" in kind else kind for kind in kinds])
    return Runner({"shared_tensors": bound}, {"build_seconds": seconds}, file.path, used)


def cold_build(module: Any, inputs: Any, folder: Path) -> tuple[float, float]:
    """Seconds for a build with an empty cache: in all, and after export and functionalization."""
    from ingot import build
    from ingot.capture import program as capture

    export, exported = capture._export, []

    def timed_export(*args: Any) -> Any:
        result = export(*args)
        exported.append(time.perf_counter())
        return result

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, INGOT_CACHE_DIR=cache),
        mock.patch.object(capture, "_export", timed_export),
    ):
        start = time.perf_counter()
        build(module, inputs, out=folder)
        end = time.perf_counter()
    return end - start, end - exported[-1]


def ingot(case: Case) -> Runner:
    from ingot import load

    folder = artifacts.CACHE / f"{case.name}-ingot"
    total, own = cold_build(case.module, case.inputs, folder)
    model, arrays, library = load(folder, threads=case.threads), case.arrays, folder / "libmodel.so"
    facts = {
        "build_seconds": total,
        "own_build_seconds": own,
        "library_bytes": footprint.stripped_size(library),
        "needs": footprint.needed_libraries(library),
    }
    return Runner({"model": lambda: model(*arrays)}, facts, folder)


PEERS = {peer.__name__: peer for peer in (eager, aotinductor, onnxruntime, openvino)}
OURS: dict[str, Callable[[Case], Runner]] = {"ingot": ingot}
