"""Gives a differentiating export the fake of each weight that the model holds outside a module.

Export replaces the weights within modules, but an optimizer keeps the real ones.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ingot import torch_compat
from ingot.capture.python.places import Gradient
from ingot.lower.origins import user_path


class LooseWeightStop(BaseException):
    """The model uses a tensor that needs a gradient, and that export does not know as a weight."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tuple(tensors)


class FakeWeights(TorchFunctionMode):
    def __init__(
        self, real: Mapping[str, Tensor], fakes: Mapping[str, Tensor], reached: Mapping[int, Tensor]
    ) -> None:
        """The first two have the weights by name. `reached` grows as the model finds tensors."""
        super().__init__()
        self._fakes = {id(x): fakes[name] for name, x in real.items()}
        self._places = {
            id(fakes[name]): Gradient(x, f"{user_path(name)}.grad") for name, x in real.items()
        }
        self._reached = reached

    def place_of(self, fake: Tensor) -> Gradient | None:
        return self._places.get(id(fake))

    def replace(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.replace, value))
        if not isinstance(value, Tensor) or torch_compat.is_fake(value):
            return value
        if id(value) not in self._fakes and self._is_loose(value):
            others = filter(self._is_loose, self._reached.values())
            raise LooseWeightStop(list({id(x): x for x in (value, *others)}.values()))
        return self._fakes.get(id(value), value)

    def _is_loose(self, tensor: Tensor) -> bool:
        with torch_compat.without_function_modes():
            is_real = torch_compat.unwrapped(tensor) is tensor and not torch_compat.is_fake(tensor)
            return is_real and tensor.requires_grad and id(tensor) not in self._fakes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        replaced = {key: self.replace(value) for key, value in (kwargs or {}).items()}
        return func(*self.replace(tuple(args)), **replaced)
