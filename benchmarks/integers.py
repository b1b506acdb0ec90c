"""Times calibrated int8 against float32 and the peers' static int8, and checks its answers."""

import argparse
import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

import ingot
from benchmarks import artifacts, cold_start, machine, photographs, timing
from benchmarks.case import Case, make_case
from benchmarks.report import table

Arrays: TypeAlias = Sequence[Any]
Run: TypeAlias = Callable[[Arrays], Any]

NORMALIZATIONS = {
    "resnet50": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    "vit_base": ([0.5] * 3, [0.5] * 3),
}
"""Of the pretrained models, which get photographs. The others get noise, as their norms did."""
NAMES = ("resnet50", "mobilenet", "detector_backbone", "vit_base")
CALIBRATION_SAMPLES, SCORED_SAMPLES, ROUNDS = 16, 96, 7


def ours(case: Case, folder: Path, **options: Any) -> Run:
    out = Path(tempfile.mkdtemp(dir=folder))
    ingot.build(case.module, case.inputs, out=out, **options)
    model = ingot.load(out, threads=case.threads)
    return lambda arrays: model(*arrays)


def onnxruntime_file(
    case: Case, samples: Sequence[Arrays], folder: Path, is_transformer: bool
) -> Path:
    """By channel, with the whole range of the weights where the CPU cannot saturate.

    Of a transformer only the linear layers are quantized, or its mask would spoil everything.
    """
    import onnx
    from onnxruntime import quantization

    graph, file = onnx.load(artifacts.onnx_file(case).path), folder / f"{case.name}.onnx"
    del graph.graph.value_info[:]  # The quantizer's own shape inference disagrees with these.
    names = [entry.name for entry in graph.graph.input]
    feeds = (dict(zip(names, arrays, strict=True)) for arrays in samples)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Any:
            return next(feeds, None)

    quantization.quantize_static(
        graph,
        file,
        Reader(),
        op_types_to_quantize=["MatMul", "Gemm"] if is_transformer else None,
        extra_options={"MatMulConstBOnly": is_transformer},
        per_channel=True,
        reduce_range=not re.search(r"vnni|asimddp", machine.instruction_sets()),
        activation_type=quantization.QuantType.QUInt8,
    )
    return file


def onnxruntime(file: Path, threads: int) -> Run:
    session = cold_start.onnxruntime_session(file, threads)
    names = [entry.name for entry in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def openvino(source: Any, threads: int) -> Run:
    request = cold_start.openvino_model(source, threads).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def by_nncf(case: Case, samples: Sequence[Arrays], is_transformer: bool) -> Any:
    """OpenVINO's own quantizer, without its telemetry."""
    for name in ("openvino.tools.ovc", "openvino_telemetry"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    import nncf
    import openvino as ov

    graph = ov.Core().read_model(artifacts.onnx_file(case).path)
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    data = nncf.Dataset([list(arrays) for arrays in samples])
    return nncf.quantize(graph, data, model_type=kind, subset_size=len(samples))


def static_tools(
    case: Case, samples: Sequence[Arrays], folder: Path, is_transformer: bool
) -> dict[str, Run]:
    file = onnxruntime_file(case, samples, folder, is_transformer)
    return {
        "Ingot, calibrated int8": ours(case, folder, precision="int8", calibration=samples),
        "ONNX Runtime, static int8": onnxruntime(file, case.threads),
        "OpenVINO, on that file": openvino(file, case.threads),
        "OpenVINO, with NNCF": openvino(by_nncf(case, samples, is_transformer), case.threads),
    }


def inputs_for(case: Case, for_calibration: bool) -> list[Arrays]:
    count = CALIBRATION_SAMPLES if for_calibration else SCORED_SAMPLES
    if case.name in NORMALIZATIONS:
        tensors = photographs.crops(count, for_calibration, *NORMALIZATIONS[case.name])
    else:
        tensors = [torch.randn_like(case.inputs[0]) for _ in range(CALIBRATION_SAMPLES)]
    return [[tensor.numpy()] for tensor in tensors]


@torch.no_grad()
def measure(name: str, threads: int, folder: Path) -> list[dict[str, str]]:
    case = make_case(name, threads)
    samples, scored = inputs_for(case, True), inputs_for(case, False)
    tools = {"Ingot, float32": ours(case, folder)}
    tools |= static_tools(case, samples, folder, is_transformer=name == "vit_base")
    results = {k: np.concatenate([np.array(run(x)) for x in scored]) for k, run in tools.items()}
    exact = results["Ingot, float32"]
    calls = {key: lambda run=run: run(scored[0]) for key, run in tools.items()}
    times = {k: statistics.median(x) for k, x in timing.interleave(calls, ROUNDS).items()}
    return [
        {
            "Workload": name,
            "Tool": key,
            "ms": f"{1e3 * times[key]:.3g}",
            "Over Ingot's int8": f"{times[key] / times['Ingot, calibrated int8']:.2f}",
            "Relative error": f"{np.linalg.norm(result - exact) / np.linalg.norm(exact):.3f}",
            "Same top class": f"{(result.argmax(1) == exact.argmax(1)).mean():.0%}"
            if name in NORMALIZATIONS
            else "",
        }
        for key, result in results.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.integers", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", default=NAMES)
    parser.add_argument("--threads", type=int, default=machine.cores())
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        rows = [x for name in given.names for x in measure(name, given.threads, Path(scratch))]
    print(table(rows))


if __name__ == "__main__":
    main()
