"""Makes quantized modules traceable for the time of a capture."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ingot.capture.quantized.operators import emulate
from ingot.capture.quantized.values import unpacked

_FAKE_QUANTIZERS = ("FakeQuantize.forward", "FusedMovingAvgObsFakeQuantize.forward")
_PACKAGES = ("torch.ao.", "torchao.")


@contextlib.contextmanager
def emulating_quantization(roots: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module in dict.fromkeys(x for root in roots for x in root.modules()):
            attributes = vars(module)
            for name, value in _substitutes(module):
                if name in attributes:
                    undo.callback(attributes.__setitem__, name, attributes[name])
                else:
                    undo.callback(attributes.pop, name)
                attributes[name] = value
        yield


def _substitutes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    if isinstance(module, torch.jit.ScriptModule):
        return
    forward = type(module).forward
    is_pytorchs = type(module).__module__.startswith(_PACKAGES)
    for name, packed in list(vars(module).items()) if is_pytorchs else ():
        if isinstance(packed, torch.ScriptObject):
            yield name, unpacked(packed)
    is_fake = (getattr(forward, "__module__", None) or "").startswith(
        _PACKAGES
    ) and forward.__qualname__ in _FAKE_QUANTIZERS
    if is_fake and not module.get_buffer("observer_enabled").item():
        yield "forward", _frozen(module)
    elif (is_pytorchs and type(module).__name__ == "Quantize") or _quantizes(module):
        yield "forward", functools.partial(_with_quantized_values, module.forward)


def _quantizes(module: nn.Module) -> bool:
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    return any(node.target is torch.quantize_per_tensor for node in nodes)


class _Quantizing(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.quantize_per_tensor:
            return emulate(function, args, kwargs or {})
        return function(*args, **kwargs or {})


def _with_quantized_values(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _Quantizing():
        return forward(*args, **kwargs)


def _frozen(module: Any) -> Callable[[Tensor], Tensor]:
    """What a fake quantizer computes once its observer is off, without its state."""
    if not module.fake_quant_enabled.item():
        return lambda x: x
    observer, twin = module.activation_post_process, copy.deepcopy(module)
    axis, limits = max(module.ch_axis, 0), (observer.quant_min, observer.quant_max)
    # The fused kind derives its scales from the observed range in each call.
    channels = max(
        module.scale.numel(), observer.min_val.numel() if hasattr(observer, "min_val") else 1
    )
    twin(torch.zeros(*[1] * axis, channels, 1))
    scales, zeros = twin.scale.detach(), twin.zero_point.detach()
    if module.is_per_channel:
        return lambda x: torch.fake_quantize_per_channel_affine(x, scales, zeros, axis, *limits)
    scale, zero = float(scales), int(zeros)
    return lambda x: torch.fake_quantize_per_tensor_affine(x, scale, zero, *limits)
