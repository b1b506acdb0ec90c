"""Allocates the results of an operator in C or CUDA, for that code to fill."""

from collections.abc import Sequence
from typing import Any

import torch

from ingot import torch_compat
from ingot.custom_ops.definitions import OperatorSpec
from ingot.custom_ops.signature import AcceptedDtypes, CSignature
from ingot.errors import IngotError
from ingot.lower.objects import custom_object


class ResultAllocator:
    def __init__(self, name: str, signature: CSignature, spec: OperatorSpec) -> None:
        self._name, self._signature, self.shape = name, signature, spec.shape
        self.accepted = AcceptedDtypes(spec.dtypes, signature)
        has_tensor = any(x.kind == "Tensor" and not x.is_optional for x in signature.arguments)
        if not spec.shape and not has_tensor and any(x.kind == "Tensor" for x in signature.results):
            raise IngotError("give `shape`, since it has no tensor for its results to be like")

    def fake(self, *values: Any) -> list[Any]:
        tensors = iter(self.empty(values))
        return [
            next(tensors) if slot.kind == "Tensor" else torch_compat.unknown_integer()
            for slot in self._signature.results
        ]

    def empty(self, values: Sequence[Any]) -> list[torch.Tensor]:
        self._signature.check_objects(self._name, values)
        tensors = list(self._signature.tensors(values))
        for slot, tensor in tensors:
            self.accepted.check(self._name, slot, tensor.dtype)
        count = sum(slot.kind == "Tensor" for slot in self._signature.results)
        first = tensors[0][1] if tensors else None
        shapes: Any = [first] * count
        if self.shape and count:
            shapes = self.shape(*(custom_object(x) or x for x in values))
            shapes = [shapes] if count == 1 else shapes
        if not isinstance(shapes, list | tuple) or len(shapes) != count:
            raise IngotError(f"the shape function of {self._name} must describe {count} tensors")
        return [self._empty(each, first) for each in shapes]

    def _empty(self, shape: Any, first: torch.Tensor | None) -> torch.Tensor:
        device = "cpu" if first is None else first.device
        if isinstance(shape, torch.Tensor):
            return torch.empty(shape.shape, dtype=shape.dtype, device=device)
        is_shape = isinstance(shape, list | tuple)
        if not is_shape or not all(isinstance(x, int | torch.SymInt) for x in shape):
            raise IngotError(
                f"the shape function of {self._name} gave {shape!r}; give a tuple of sizes, "
                "or an empty tensor like the result"
            )
        dtype = torch.float32 if first is None else first.dtype
        return torch.empty(shape, dtype=dtype, device=device)
