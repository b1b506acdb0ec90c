"""The time from the start of a Python process to a tool's first result, and its peak memory.

The new process imports only the tool, loads the file that was made for it, and calls it twice.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import generators

Arrays = Sequence[Any]
Call = Callable[[], object]
TRIES = 3


def aotinductor(file: str, threads: int, arrays: Arrays) -> Call:
    import torch
    from torch._inductor import aoti_load_package

    torch.set_num_threads(threads)
    model = aoti_load_package(file)
    return lambda: model(*map(torch.from_numpy, arrays))


def onnxruntime_session(file: str | Path, threads: int) -> Any:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    return ort.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def onnxruntime(file: str, threads: int, arrays: Arrays) -> Call:
    session = onnxruntime_session(file, threads)
    feed = dict(zip((entry.name for entry in session.get_inputs()), arrays, strict=True))
    return lambda: session.run(None, feed)


def openvino_model(file: Any, threads: int, precision: str = "f32") -> Any:
    # Its telemetry is in the model converter, which reports even being imported, and is optional.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino as ov

    settings = {
        "INFERENCE_PRECISION_HINT": precision,  # It would pick bfloat16 where the CPU has it.
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    return ov.Core().compile_model(file, "CPU", settings)


def openvino(file: str, threads: int, arrays: Arrays) -> Call:
    model = openvino_model(file, threads)
    return lambda: model(list(arrays))


def ingot(file: str, threads: int, arrays: Arrays) -> Call:
    from ingot import load

    model = load(file, threads=threads)
    return lambda: model(*arrays)


def onnxruntime_task(file: str, threads: int, arrays: Arrays) -> Call:
    """The one array is the size of a batch."""
    from benchmarks import embedders

    session = onnxruntime_session(file, threads)
    tokenizer, texts = embedders.library_tokenizer(embedders.NAME), embedders.sentences()
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    return lambda: embedders.in_batches(session, tokenizer, texts, int(arrays[0]))


def ingot_task(file: str, threads: int, _: Arrays) -> Call:
    from benchmarks import embedders

    return ingot(file, threads, [embedders.sentences()])


_ON_TENSORS = (aotinductor, onnxruntime, openvino, ingot)
_TASKS = (onnxruntime_task, ingot_task, *generators.LOADERS)
LOADERS = {loader.__name__: loader for loader in (*_ON_TENSORS, *_TASKS)}


def measure(tool: str, file: Path, threads: int, arrays: Arrays) -> dict[str, float]:
    """The best of a few tries, so the files are in the page cache. Memory is measured on Linux."""
    tries = []
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(inputs := Path(scratch, "inputs.npz"), *arrays)
        command = [sys.executable, "-m", __name__, tool, str(file), str(threads), str(inputs)]
        for _ in range(1 if tool == "aotinductor" else TRIES):  # That one takes seconds.
            start = time.time()
            found = json.loads(subprocess.check_output(command).splitlines()[-1])
            tries.append(found | {"start_seconds": found["start_seconds"] - start})
    return min(tries, key=lambda found: found["start_seconds"])


def main(tool: str, file: str, threads: str, inputs: str) -> None:
    call = LOADERS[tool](file, int(threads), list(np.load(inputs).values()))
    call()
    found = {"start_seconds": time.time()}
    call()
    # Unlike getrusage, this leaves out what the parent had before the exec.
    if (status := Path("/proc/self/status")).exists():
        found["peak_bytes"] = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
