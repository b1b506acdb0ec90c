"""What a trace sees in place of quantized tensors and packed weights, which export refuses."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ingot.errors import UnsupportedError
from ingot.torch_compat import torchscript

REMEDY = "compile the float model, with precision='int8' and calibration"
RANGES = {torch.quint8: (0, 255), torch.qint8: (-128, 127)}


class Emulated:
    """Takes over each function of PyTorch that it is passed to."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        from ingot.capture.quantized.operators import emulate  # It builds on these classes.

        return emulate(function, args, kwargs or {})


class QuantizedValue(Emulated):
    """The reals that a tensor with one scale stands for. It is no Tensor, so no use goes unseen."""

    is_quantized = True

    def __init__(self, source: Tensor, scale: Any, zero: Any, dtype: torch.dtype) -> None:
        """Rounds `source`. The scale and the zero point are numbers or tensors."""
        if dtype not in RANGES:
            raise UnsupportedError(f"the model quantizes to {dtype}; use quint8 or qint8")
        self.scale, self.zero, self.dtype = scale, zero, dtype
        self.is_aliased = False
        if type(scale) is float and type(zero) is int:
            self.reals = torch.fake_quantize_per_tensor_affine(source, scale, zero, *RANGES[dtype])
        else:
            scales, zeros = _vector(scale, torch.float32), _vector(zero, torch.int32)
            one = torch.fake_quantize_per_channel_affine(
                source[None], scales, zeros, 0, *RANGES[dtype]
            )
            self.reals = one[0]

    def like(self, source: Tensor) -> "QuantizedValue":
        return QuantizedValue(source, self.scale, self.zero, self.dtype)

    def __getattr__(self, name: str) -> Any:
        if name in (
            "shape",
            "ndim",
            "device",
            "requires_grad",
            "is_cuda",
            "is_nested",
            "size",
            "dim",
            "numel",
        ):
            return getattr(self.reals, name)
        if name.startswith("_") or not callable(method := getattr(Tensor, name, None)):
            raise AttributeError(f"Ingot does not know '{name}' of a quantized tensor")
        return lambda *args, **kwargs: self.__torch_function__(method, (), (self, *args), kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self.__torch_function__(Tensor.__getitem__, (), (self, index))

    def __len__(self) -> int:
        return len(self.reals)


def _vector(number: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(number, Tensor):
        return number.to(dtype).reshape(1)
    return torch.full((1,), number, dtype=dtype)


@dataclass(frozen=True, eq=False)
class PackedWeights(Emulated):
    """Those of a linear layer or a convolution."""

    reals: Tensor
    bias: Tensor | None
    grid: tuple[Tensor, Tensor, int] | None
    """The scales, the zero points and their axis; or None for weights of float16."""
    settings: dict[str, Any]
    """The keyword arguments of a convolution."""

    def weight(self) -> Tensor:
        if self.grid is None:
            return self.reals
        return torch.fake_quantize_per_channel_affine(self.reals, *self.grid, *RANGES[torch.qint8])

    def linear(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight(), self.bias)

    def dynamic_linear(self, x: Tensor, reduce_range: bool = False) -> Tensor:
        return self.linear(self.rounded_input(x, reduce_range))

    def rounded_input(self, x: Tensor, reduce_range: bool) -> Tensor:
        """Dynamic quantization rounds all of it on one grid, which spans its values and 0."""
        if self.grid is None:
            return x
        levels = 127 if reduce_range else 255
        low, high = x.min().clamp(max=0).double(), x.max().clamp(min=0).double()
        scale = torch.where(high > low, (high - low) / levels, 0.1)
        zero = (-low / scale).round().clamp(0, levels).float()
        steps = ((x * scale.float().reciprocal()).round() + zero).clamp(0, 255)
        return (steps - zero) * scale.float()


@dataclass(frozen=True, eq=False)
class PackedCell(Emulated):
    """The weights of one direction of one recurrent layer."""

    from_input: PackedWeights
    from_hidden: PackedWeights
    reduces_range: bool


@dataclass(frozen=True, eq=False)
class PackedTable(Emulated):
    """The rows of an embedding, each with a scale and an offset."""

    codes: Tensor
    """Bytes, of which each holds one step or two. The low bits come first."""
    bits: int
    scales: Tensor
    offsets: Tensor

    def rows(self, indices: Tensor) -> Tensor:
        steps, scales, offsets = (
            functional.embedding(indices, x) for x in (self.codes, self.scales, self.offsets)
        )
        if self.bits == 4:
            steps = torch.stack([steps & 15, steps >> 4], -1).flatten(-2)
        return steps.float() * scales + offsets


def unpacked(packed: Any) -> Emulated:
    """Takes one of PyTorch's objects of a C++ class."""
    kind = torchscript.class_name(packed)
    if kind == "EmbeddingPackedParamsBase":
        return _table(packed.unpack(), packed.bit_rate())
    if kind == "CellParamsBase":
        _, _, _, flags, matrices = packed.__getstate__()[0]
        if len(matrices) == 2:
            return PackedCell(_weights(matrices[0]), _weights(matrices[1]), any(flags))
    return _weights(packed)


def _table(table: Tensor, bits: int) -> PackedTable:
    """With 4 bits, the kernels hold their scales and offsets as float16."""
    scales = table.q_per_channel_scales().float()[:, None]
    grid = scales, -table.q_per_channel_zero_points().float()[:, None] * scales
    held = (x.half().float() if bits == 4 else x for x in grid)
    return PackedTable(table.int_repr().reshape(len(table), -1), bits, *held)


def _weights(packed: Any) -> PackedWeights:
    kind = torchscript.class_name(packed)
    if not kind.startswith(("Linear", "Conv")) or not kind.endswith("PackedParamsBase"):
        remedy = REMEDY if "Params" in kind else "write it as an ingot.Library"
        raise UnsupportedError(f"the model holds an object of the C++ class {kind}; {remedy}")
    is_linear = kind.startswith("Linear")
    weight, bias = torch.ops.quantized.linear_unpack(packed) if is_linear else packed.unpack()
    names = [] if is_linear else ["stride", "padding", "dilation", "groups"]
    names += ["output_padding"] if names and packed.transpose() else []
    settings = {name: getattr(packed, name)() for name in names}
    bias = None if bias is None else bias.detach()
    if not weight.is_quantized:
        return PackedWeights(weight.detach(), bias, None, settings)
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scales, zeros = (
            torch.full(weight.shape[:1], x) for x in (weight.q_scale(), weight.q_zero_point())
        )
        axis = 0
    else:
        scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        axis = weight.q_per_channel_axis()
    return PackedWeights(weight.dequantize(), bias, (scales.float(), zeros.int(), axis), settings)
