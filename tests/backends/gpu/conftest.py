"""Each test runs on a real GPU if there is one, or else on an emulated one of each dialect."""

import functools
import re
import shutil
from dataclasses import dataclass, field

import pytest
import torch

import ingot
from ingot._jit.backend import compile_graph
from ingot.backends.gpu.drivers.device import Device
from ingot.lower import devices
from tests.backends.gpu.emulator import WARPS, Emulated

KINDS = ["device"] if torch.cuda.is_available() else list(WARPS)

if "ingot" not in torch.compiler.list_backends():  # `make gpu` does not install it.
    torch._dynamo.register_backend(compile_graph, name="ingot")


@dataclass
class Bench:
    device: torch.device
    opened: Device
    sources: list[str] = field(default_factory=list)
    """Of the kernels that the test has asked for."""
    launches: int = 0

    def made(self, make, *arguments):
        """What a function makes, with its tensors on this GPU."""
        with self.device:
            return make(*arguments)

    def has(self, pattern):
        return any(re.search(pattern, text) for text in self.sources)


@functools.cache
def emulated(dialect):
    return devices.Gpu(Device(Emulated(dialect)), lambda: 0, lambda: None)


def _bench(kind, monkeypatch):
    if kind == "device":
        device = torch.device("cuda", 0)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    elif shutil.which("c++"):
        device = torch.device("cpu")
        monkeypatch.setitem(devices._OPENED, device, emulated(kind))
    else:
        pytest.skip("there is neither a GPU nor a C++ compiler")
    opened = devices.gpu_of(device).device
    bench, functions, launch = Bench(device, opened), opened.functions, opened.driver.launch

    def noting(wanted):
        bench.sources += [text for text, _ in wanted if text not in bench.sources]
        return functions(wanted)

    def counting(launches, stream):
        bench.launches += len(launches)
        launch(launches, stream)

    monkeypatch.setattr(opened, "functions", noting)
    monkeypatch.setattr(opened.driver, "launch", counting)
    yield bench
    ingot.synchronize()


@pytest.fixture(params=KINDS)
def gpu(request, monkeypatch):
    yield from _bench(request.param, monkeypatch)


@pytest.fixture
def one_gpu(monkeypatch):
    """For what does not depend on the size of a warp."""
    yield from _bench(KINDS[0], monkeypatch)


@pytest.fixture(autouse=True)
def fresh_dynamo_and_seed():
    torch.compiler.reset()
    torch.manual_seed(0)
