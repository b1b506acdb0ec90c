"""What a trace sees in place of quantized tensors and packed weights, which export refuses."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot.errors import UnsupportedError
from ingot.torch_compat import torchscript

REMEDY = "compile the float model, with precision='int8' and calibration"
_RANGES = {torch.quint8: (0, 255), torch.qint8: (-128, 127)}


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
        if dtype not in _RANGES:
            raise UnsupportedError(f"the model quantizes to {dtype}; use quint8 or qint8")
        self.scale, self.zero, self.dtype = scale, zero, dtype
        self.is_aliased = False
        if type(scale) is float and type(zero) is int:
            self.reals = torch.fake_quantize_per_tensor_affine(source, scale, zero, *_RANGES[dtype])
        else:
            scales, zeros = _vector(scale, torch.float32), _vector(zero, torch.int32)
            one = torch.fake_quantize_per_channel_affine(
                source[None], scales, zeros, 0, *_RANGES[dtype]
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
        return torch.fake_quantize_per_channel_affine(self.reals, *self.grid, *_RANGES[torch.qint8])


def unpacked(packed: Any) -> PackedWeights:
    """Takes one of PyTorch's objects of a C++ class."""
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
