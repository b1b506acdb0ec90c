"""Makes the results of an operator that is native code, for that code to fill."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot import torch_compat
from ingot.custom_ops.signature import Accepted, CSignature
from ingot.errors import IngotError
from ingot.lower.objects import custom_object


class Results:
    def __init__(
        self, name: str, signature: CSignature, accepted: Accepted, shape: Callable[..., Any] | None
    ) -> None:
        self._name, self._signature, self._accepted, self.shape = name, signature, accepted, shape
        has_model = any(x.kind == "Tensor" and not x.is_optional for x in signature.arguments)
        if not shape and not has_model and any(x.kind == "Tensor" for x in signature.results):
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
            self._accepted.check(self._name, slot, tensor.dtype)
        count = sum(slot.kind == "Tensor" for slot in self._signature.results)
        first = tensors[0][1] if tensors else None
        described: Any = [first] * count
        if self.shape and count:
            described = self.shape(*(custom_object(x) or x for x in values))
            described = [described] if count == 1 else described
        if not isinstance(described, list | tuple) or len(described) != count:
            raise IngotError(f"the shape function of {self._name} must describe {count} tensors")
        return [self._empty(each, first) for each in described]

    def _empty(self, described: Any, first: torch.Tensor | None) -> torch.Tensor:
        device = "cpu" if first is None else first.device
        if isinstance(described, torch.Tensor):
            return torch.empty(described.shape, dtype=described.dtype, device=device)
        is_shape = isinstance(described, list | tuple)
        if not is_shape or not all(isinstance(x, int | torch.SymInt) for x in described):
            raise IngotError(
                f"the shape function of {self._name} gave {described!r}; give a tuple of sizes, "
                "or an empty tensor like the result"
            )
        dtype = torch.float32 if first is None else first.dtype
        return torch.empty(described, dtype=dtype, device=device)
