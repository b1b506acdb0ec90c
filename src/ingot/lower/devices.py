"""Maps PyTorch's devices to Ingot's. A GPU is opened once, when a graph first needs it."""

import atexit
import functools
import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from ingot import torch_compat
from ingot.backends.gpu.drivers.cuda import Cuda
from ingot.backends.gpu.drivers.device import Device
from ingot.backends.gpu.drivers.driver import Driver, UnavailableError
from ingot.backends.gpu.drivers.hip import Hip
from ingot.errors import InputError


@dataclass(frozen=True)
class Gpu:
    device: Device
    current_stream: Callable[[], int]
    wait: Callable[[], None]


_OPENED: dict[torch.device, Gpu] = {}
_OPENING = threading.Lock()


def gpu_of(device: torch.device) -> Gpu | None:
    """Returns None for the CPU. Raises `UnavailableError` for a device that Ingot cannot use."""
    with _OPENING:
        if device not in _OPENED and device.type != "cpu":
            _OPENED[device] = _open(device)
            atexit.register(_log_unreported_fault, _OPENED[device].device)
        return _OPENED.get(device)


def gpu_among(values: Iterable[object]) -> torch.device | None:
    """Returns the device of the first tensor on a GPU, whether or not Ingot can use that GPU."""
    found = (value.device for value in values if isinstance(value, torch.Tensor))
    return next((device for device in found if device.type != "cpu" or device in _OPENED), None)


def _open(device: torch.device) -> Gpu:
    if device.type != "cuda":
        raise UnavailableError(f"Ingot compiles for cpu and cuda, not for the device {device.type}")
    driver: Driver
    if torch.version.hip:
        properties = torch.cuda.get_device_properties(device)
        folder = Path(torch.__file__).with_name("lib")
        driver = Hip(device.index, folder, properties.gcnArchName, properties.warp_size)
    else:
        driver = Cuda(device.index)
    stream = functools.partial(torch_compat.current_stream, device.index)
    return Gpu(Device(driver), stream, functools.partial(torch.cuda.synchronize, device))


def synchronize() -> None:
    for gpu in list(_OPENED.values()):
        gpu.wait()
        gpu.device.faults.check()


def _log_unreported_fault(device: Device) -> None:
    try:
        device.faults.check()
    except InputError as error:
        logging.getLogger("ingot").error("A fault on the GPU was never reported: %s", error)
