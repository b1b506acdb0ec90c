"""Times programs with branches and loops on data against eager, TorchScript and ONNX Runtime.

SSDLite runs only where torchvision is installed, which needs a PyTorch of its own.
"""

import argparse
import importlib.util
import io
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

import ingot
from benchmarks import detectors, timing
from benchmarks.control_flow import Decoder, EarlyExits, LongLoop, Suppression
from benchmarks.report import table

ROUNDS = 7


class Boxes(nn.Module):
    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor) -> Tensor:
        scores: Tensor = self.detector([image])[0]["scores"]
        return scores


@dataclass
class Program:
    source: Any
    inputs: tuple[Any, ...]
    peers: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """Those that cannot be made from the source in the usual way."""


def suppression() -> Program:
    corner = torch.rand(200, 2) * 10
    boxes = torch.cat([corner, corner + 1 + torch.rand(200, 2)], 1)
    return Program(Suppression(), (boxes, torch.rand(200)))


def decoder() -> Program:
    module = Decoder().eval()
    longest = max((torch.randn(1, 8) for _ in range(50)), key=lambda x: len(module(x)))
    return Program(module, (longest,))


def silero() -> Program:
    spec = importlib.util.find_spec("silero_vad")
    assert spec and spec.origin
    folder, chunk = Path(spec.origin).parent / "data", torch.randn(1, 512) / 10
    script, session = (
        torch.jit.load(folder / "silero_vad.jit"),
        session_of(folder / "silero_vad.onnx"),
    )
    window, state = (
        torch.cat([torch.zeros(1, 64), chunk], 1).numpy(),
        torch.zeros(2, 1, 128).numpy(),
    )
    feed = {"input": window, "state": state, "sr": torch.tensor(16000).numpy()}
    peers = {
        "TorchScript": lambda: script(chunk, 16000),
        "ONNX Runtime": lambda: session.run(None, feed),
    }
    return Program(torch.jit.load(folder / "silero_vad.jit"), (chunk, 16000), peers)


def ssdlite(candidates: int) -> Program:
    image = torch.rand(3, 320, 320)
    script = torch.jit.script(detector := detectors.ssdlite(image, candidates))
    whole = Boxes(detector).eval()
    peers = {"TorchScript": lambda: script([image])[1][0]["scores"]}
    return Program(whole, (image,), peers | {"ONNX Runtime": exported(whole, (image,))})


PROGRAMS: dict[str, Callable[[], Program]] = {
    "suppression": suppression,
    "decoder": decoder,
    "silero": silero,
    "early_exits": lambda: Program(EarlyExits().eval(), (torch.randn(6),)),
    "long_loop": lambda: Program(LongLoop().eval(), (torch.randn(1000, 1, 16),)),
    "ssdlite": lambda: ssdlite(500),
    "ssdlite_crowded": lambda: ssdlite(10_000),
}


def session_of(model: Path | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options)


def exported(source: Any, inputs: tuple[Tensor, ...]) -> Callable[[], Any]:
    """Only the exporter for TorchScript takes a loop on data."""
    file = io.BytesIO()
    names = [f"input{at}" for at in range(len(inputs))]
    # Otherwise it takes the size of a shrinking tensor for a constant.
    axes = {x: [0] for x in names} if len(names) > 1 else None
    torch.onnx.export(source, inputs, file, dynamo=False, input_names=names, dynamic_axes=axes)  # type: ignore[arg-type]
    session = session_of(file.getvalue())
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def peers_of(program: Program) -> dict[str, Callable[[], Any]]:
    source, inputs = program.source, program.inputs
    if isinstance(source, torch.jit.ScriptModule):
        return program.peers
    peers = {"eager": lambda: source(*inputs), **program.peers}
    if not program.peers:
        script = torch.jit.script(source)
        peers["TorchScript"] = lambda: script(*inputs)
        try:
            peers["ONNX Runtime"] = exported(script, inputs)
            torch.testing.assert_close(peers["ONNX Runtime"](), source(*inputs), atol=1e-4, rtol=0)
        except Exception as error:  # The exporter and the runtime raise many types.
            peers.pop("ONNX Runtime", None)
            print(f"ONNX Runtime is left out: {str(error).splitlines()[0][:200]}", file=sys.stderr)
    return peers


def row(name: str, folder: Path) -> dict[str, str]:
    torch.manual_seed(0)
    program = PROGRAMS[name]()
    start = time.perf_counter()
    ingot.build(program.source, program.inputs, out=folder)
    seconds, model = time.perf_counter() - start, ingot.load(folder, threads=1)
    peers = peers_of(program)
    expected = next(iter(peers.values()))()
    torch.testing.assert_close(model(*program.inputs), expected, atol=1e-4, rtol=1e-4)
    # Each tool gets its own kind of array, as ONNX Runtime does.
    arrays = [x.numpy() if isinstance(x, Tensor) else x for x in program.inputs]
    rounds = timing.interleave({"Ingot": lambda: model(*arrays), **peers}, ROUNDS)
    times = {tool: statistics.median(each) for tool, each in rounds.items()}
    tools = ("Ingot", "eager", "TorchScript", "ONNX Runtime")
    return {
        "Program": name,
        **{f"{x}, µs": f"{times[x] * 1e6:,.1f}" if x in times else "" for x in tools},
        "Best peer / Ingot": f"{min(times[x] for x in peers) / times['Ingot']:.2f}",
        "Build, s": f"{seconds:.1f}",
        "Library, KB": f"{(folder / 'libmodel.so').stat().st_size / 1000:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help=", ".join(PROGRAMS))
    has_vision = importlib.util.find_spec("torchvision")
    names = parser.parse_args().names or [x for x in PROGRAMS if has_vision or "ssdlite" not in x]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        print(table([row(name, Path(folder) / name) for name in names]))


if __name__ == "__main__":
    main()
