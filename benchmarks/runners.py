"""Each tool, set up to run a case in float32 with the case's thread count.

Every call is handed its inputs, and returns outputs that the caller can read. Within that rule a
peer gets its best: it may skip its Python wrapper, and reuse its output buffers. Where it has
several ways to be called, the fastest for the case is the one that is timed.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import artifacts, footprint
from benchmarks.case import Case

Call = Callable[[], Any]


@dataclass(frozen=True)
class Runner:
    calls: dict[str, Call]
    facts: dict[str, Any] = field(default_factory=dict)


def eager(case: Case) -> Runner:
    module, inputs = case.module, case.inputs
    return Runner({"module": lambda: module(*inputs)})


def aotinductor(case: Case) -> Runner:
    from torch._inductor import aoti_load_package

    package = artifacts.aotinductor_package(case)
    # `run_single_threaded` means one caller, with no locks. The kernels still use every thread.
    run = aoti_load_package(str(package.path), run_single_threaded=True).loader.boxed_run
    inputs = case.inputs
    return Runner({"loader": lambda: run([*inputs])}, {"build_seconds": package.build_seconds})


def onnxruntime(case: Case) -> Runner:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    file = artifacts.onnx_file(case)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = case.threads, 1
    session = ort.InferenceSession(file.path, options, providers=["CPUExecutionProvider"])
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
    return Runner(calls, {"build_seconds": file.build_seconds})


def openvino(case: Case) -> Runner:
    # Its telemetry is in the model converter, which reports even being imported, and is optional.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino as ov

    file, arrays = artifacts.onnx_file(case), case.arrays
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # It would pick bfloat16 where the CPU has it.
        "INFERENCE_NUM_THREADS": case.threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    start = time.perf_counter()
    model = ov.Core().compile_model(file.path, "CPU", settings)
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

    return Runner({"shared_tensors": bound}, {"build_seconds": seconds})


def ingot(case: Case) -> Runner:
    from ingot import build, load

    with tempfile.TemporaryDirectory(prefix="ingot-bench-") as scratch:
        folder = Path(scratch, "out")
        # An empty cache makes it a cold build.
        with mock.patch.dict(os.environ, INGOT_CACHE_DIR=str(Path(scratch, "cache"))):
            start = time.perf_counter()
            build(case.module, case.inputs, out=folder)
            seconds = time.perf_counter() - start
        model, arrays = load(folder, threads=case.threads), case.arrays
        library = folder / "libmodel.so"
        facts = {
            "build_seconds": seconds,
            "library_bytes": footprint.stripped_size(library),
            "needs": footprint.needed_libraries(library),
        }
        model(*arrays)  # Whatever it opens lazily is open before the folder goes.
    return Runner({"model": lambda: model(*arrays)}, facts)


PEERS = {peer.__name__: peer for peer in (eager, aotinductor, onnxruntime, openvino)}
RUNNERS = {**PEERS, "ingot": ingot}
