"""One workload made ready to measure: its module, inputs, true outputs and amount of work."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import GROUPS, WORKLOADS


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    threads: int
    module: nn.Module
    inputs: tuple[Tensor, ...]
    expected: list[NDArray[Any]]

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [tensor.numpy() for tensor in self.inputs]

    def error(self, outputs: Any) -> float:
        """The largest relative L2 error of any output; infinite for a NaN or a wrong shape."""
        actual = as_arrays(outputs)
        if [array.shape for array in actual] != [array.shape for array in self.expected]:
            return math.inf
        errors = [
            float(np.linalg.norm(got.astype(np.float64) - true) / np.linalg.norm(true))
            for got, true in zip(actual, self.expected, strict=True)
        ]
        return max(math.inf if math.isnan(error) else error for error in errors)

    def flops(self) -> int:
        """Twice the multiply-adds in matmuls, convolutions and attention, done the plain way."""
        # The counter does not see into the fused CPU kernels for attention and LSTM.
        plain = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
        with plain, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self.module(*self.inputs)
        return int(counter.get_total_flops())

    def bytes_touched(self) -> int:
        """Weights, inputs and outputs. A table that is only looked up in does not count."""
        weights = {
            id(weight): weight.nbytes
            for layer in self.module.modules()
            if not isinstance(layer, nn.Embedding)
            for weight in layer.parameters(recurse=False)
        }
        return sum(weights.values()) + sum(array.nbytes for array in self.arrays + self.expected)


def as_arrays(outputs: Any) -> list[NDArray[Any]]:
    flat = outputs if isinstance(outputs, tuple | list) else [outputs]
    return [np.asarray(output) for output in flat]


def make_case(name: str, threads: int) -> Case:
    """Also sets PyTorch's thread count: `threads`, or 1 for the small group. Needs `no_grad`."""
    group = next(group for group, names in GROUPS.items() if name in names)
    threads = 1 if group == "small" else threads
    torch.set_num_threads(threads)
    module, inputs = WORKLOADS[name]()
    return Case(name, group, threads, module, inputs, as_arrays(module(*inputs)))
