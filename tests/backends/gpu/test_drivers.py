"""The calls to the vendors' libraries. As a script, it makes them on stand-ins for the drivers."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ingot
from ingot.backends.gpu.drivers import cuda, hip
from ingot.backends.gpu.drivers.device import Device, compile_all, headers_for
from ingot.backends.gpu.drivers.driver import Launch
from ingot.lower import devices
from tests.backends.gpu import emulator
from tests.backends.gpu.test_kernels import PROGRAMS
from tests.helpers.jit import assert_agrees, through_jit
from tests.helpers.paths import ROOT

SMALL = '#include "gpu.h"\nIG_KERNEL k(float *x) { *x = IG_WARP; }'


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests use the real driver")
@pytest.mark.skipif(sys.platform != "linux", reason="makes ELF libraries")
def test_launches_go_through_nvidias_bindings_and_through_hip(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings.driver")
    sources = emulator.HERE / "drivers.c", emulator.HERE / "emulator.c"
    for name in ("libcuda.so.1", "libamdhip64.so"):
        shared = "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", tmp_path / name
        subprocess.run(["cc", *sources, *shared], check=True)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    printed = subprocess.check_output([sys.executable, __file__, tmp_path], text=True)
    assert printed.split() == ["cuda.h", "hip.h"]


def test_the_cache_tells_architectures_apart(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    older, newer = (compile_all(cuda.Nvrtc(x), [SMALL]) for x in (80, 90))
    assert older != newer
    assert b".target sm_" in compile_all(cuda.Nvrtc(990), [SMALL])[0]
    with pytest.raises(ingot.ToolchainError, match="does not compile for sm_20"):
        cuda.Nvrtc(20)
    monkeypatch.delattr(cuda.Nvrtc, "compile")
    assert compile_all(cuda.Nvrtc(80), [SMALL]) == older


def test_nvrtc_must_suit_the_driver_and_skips_its_own_cache():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, major, minor = nvrtc.nvrtcVersion()
    assert ("--no-cache" in cuda.Nvrtc(90, (major, 0)).options) == ((major, minor) >= (12, 9))
    with pytest.raises(ingot.ToolchainError, match=rf"too new for a driver of CUDA {major - 1}\.8"):
        cuda.Nvrtc(90, (major - 1, 8))
    with pytest.raises(ingot.ToolchainError, match="too new"):
        cuda.Nvrtc(990, (major, minor - 1))  # It would get PTX.


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("hipcc"), reason="hipcc is not installed")
@pytest.mark.parametrize(("architecture", "warp"), [("gfx90a", 64), ("gfx1030", 32)])
def test_the_hip_dialect_compiles(architecture, warp, one_gpu, tmp_path):
    for function, shapes, _ in PROGRAMS.values():
        through_jit(function)(*(torch.randn(x, device=one_gpu.device).half() for x in shapes))
    for name, text in {**headers_for("hip.h"), "k.hip": max(one_gpu.sources, key=len)}.items():
        (tmp_path / name).write_text(text)
    options = f"--offload-arch={architecture} -std=c++17 -DIG_WARP={warp} -DIG_BLOCK=256"
    subprocess.run(["hipcc", "--genco", *options.split(), "k.hip"], cwd=tmp_path, check=True)
    if find_library("hiprtc") or find_library("amdhip64"):
        assert all(compile_all(hip.Hiprtc(tmp_path, architecture, warp, 0), one_gpu.sources))


class ToFile(emulator.HostCompiler):
    def __init__(self, dialect, folder):
        super().__init__(dialect)
        self.identity, self._folder = str(folder), folder

    def compile(self, text, headers):
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            file.write(super().compile(text, headers))
        return file.name.encode() + b"\0"


def drive(driver, folder):
    def function(x, rows):
        return x[rows].softmax(1) * x.shape[0]

    driver.compiler = ToFile(driver.compiler.dialect, folder)
    devices._OPENED[torch.device("cpu")] = devices.Gpu(Device(driver), lambda: 0x5EED00000, int)
    fast, inputs = through_jit(function, dynamic=True), [torch.randn(5, 300), torch.arange(3)]
    assert_agrees(fast, function, lambda: inputs)
    with ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(fast, *inputs).result(), function(*inputs))
    fast(inputs[0], inputs[1] + 3)
    with pytest.raises(ingot.InputError, match="index 5 is out of bounds for an axis of size 5"):
        ingot.synchronize()
    print(driver.compiler.dialect)


if __name__ == "__main__":
    stand_ins = Path(sys.argv[1])
    ctypes.CDLL(stand_ins / "libcuda.so.1", ctypes.RTLD_GLOBAL)
    nvidia = cuda.Cuda(1)
    assert "sm_86" in nvidia.compiler.identity
    drive(nvidia, stand_ins)
    # As from a wheel that keeps its libraries in another package.
    sys.modules["rocm_sdk"] = SimpleNamespace(
        find_libraries=lambda _: [stand_ins / "libamdhip64.so"]
    )
    amd = hip.Hip(1, stand_ins / "empty", "gfx90a", 64)
    assert "60342131" in amd.compiler.identity
    with pytest.raises(ingot.InputError, match="too large for HIP"):
        amd.launch([Launch(None, (1 << 24, 1, 1), (256, 1, 1), 0)], 0)
    drive(amd, stand_ins)
    del sys.modules["rocm_sdk"]
    hip.Hip(1, stand_ins, "gfx90a", 64)
