"""Times minilm in int8 and bfloat16 against float32 and the peers, and checks its embeddings."""

import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ingot
from benchmarks import artifacts, cold_start, integers, machine, text, timing
from benchmarks.case import Case, make_case
from benchmarks.report import table

NAME = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDS, SAMPLES = 9, 64

Tool = tuple[Callable[[list[Any]], Any], int]
"""What maps the inputs to the hidden states, and the bytes of its weights."""


def ours(case: Case, precision: str, folder: Path) -> Tool:
    ingot.build(case.module, case.inputs, out=folder / precision, precision=precision)
    model = ingot.load(folder / precision, threads=case.threads)
    return lambda arrays: model(*arrays), (folder / precision / "model.ingot").stat().st_size


def onnxruntime_int8(case: Case, folder: Path) -> Tool:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph, file = onnx.load(artifacts.onnx_file(case).path), folder / "int8.onnx"
    del graph.graph.value_info[:]  # The quantizer's own shape inference disagrees with these.
    quantize_dynamic(graph, file)
    session = cold_start.onnxruntime_session(file, case.threads)
    names = [entry.name for entry in session.get_inputs()]
    return lambda x: session.run(None, dict(zip(names, x, strict=True)))[0], file.stat().st_size


def openvino_bfloat16(case: Case) -> Tool:
    model = cold_start.openvino_model(artifacts.onnx_file(case).path, case.threads, "bf16")
    request = model.create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0], 0


def embeddings(run: Callable[[list[Any]], Any], texts: list[list[Any]]) -> Any:
    """Of unit length, as the model's authors pool them."""
    pooled = np.array([(run(each)[0] * each[1][0, :, None]).sum(0) for each in texts])
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


@torch.no_grad()
def measure(folder: Path) -> list[dict[str, str]]:
    from transformers import AutoTokenizer

    case, tokenize = make_case("minilm", machine.cores()), AutoTokenizer.from_pretrained(NAME)
    padded = {
        "padding": "max_length",
        "truncation": True,
        "max_length": 128,
        "return_tensors": "np",
    }

    def tokenized(sentences: list[str]) -> list[list[Any]]:
        tokens = (tokenize(sentence, **padded) for sentence in sentences)
        return [[each["input_ids"], each["attention_mask"]] for each in tokens]

    texts = tokenized(text.sentences())
    samples = tokenized(text.sentences(text.for_calibration())[:SAMPLES])
    tools = {f"Ingot, {x}": ours(case, x, folder) for x in ("float32", "bfloat16", "int8")}
    if re.search(r"\b(avx512_|amx_)?bf16\b", machine.instruction_sets()):  # Or it is emulated.
        tools["OpenVINO, bfloat16"] = openvino_bfloat16(case)
    tools["ONNX Runtime, dynamic int8"] = onnxruntime_int8(case, folder)
    static = integers.static_tools(case, samples, folder, is_transformer=True)
    tools |= {name: (run, 0) for name, run in static.items()}
    exact = embeddings(lambda x: case.module(*map(torch.from_numpy, x)).numpy(), texts)
    cosines = {k: (embeddings(run, texts) * exact).sum(1).min() for k, (run, _) in tools.items()}
    calls = {name: lambda run=run: run(case.arrays) for name, (run, _) in tools.items()}
    times = {k: statistics.median(x) for k, x in timing.interleave(calls, ROUNDS).items()}
    return [
        {
            "minilm": name,
            "ms": f"{1e3 * times[name]:.3g}",
            "Over Ingot's float32": f"{times['Ingot, float32'] / times[name]:.2f}x",
            f"Lowest cosine of {len(texts)}": f"{cosines[name]:.4f}",
            "Weights, MB": f"{size / 1e6:.1f}" if size else "",
        }
        for name, (run, size) in tools.items()
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        rows = measure(Path(scratch))
    print(table(rows))
