"""Makes a trace take the fast paths that PyTorch's transformer layers take in eager inference.

The fast paths give other results than the ordinary ones: an encoder zeroes padded positions, any
nonzero mask entry hides a key, and a query that sees no key gives NaN. In all versions, the layers
avoid them when traced. So their own `forward` runs, with its own conditions, but sees a `torch`
that hides the tracer and computes the fused operators from ordinary ones.
"""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import activation, transformer
from torch.utils._device import DeviceContext

from ingot import host
from ingot.torch_compat.refusals import refusal

_POSITIONWISE = frozenset(
    {functional.dropout, functional.gelu, functional.layer_norm, functional.linear, functional.relu}
)
_NO_NESTING = "make the encoder with enable_nested_tensor=False"
_REPLACED: dict[int, Mapping[str, object]] = {}
"""By thread, the functions that the layers see in place of PyTorch's."""
_LOCK: Any = threading.Lock()
host.after_fork(lambda: _LOCK._at_fork_reinit())
_IS_TRACING: Callable[[], bool] = vars(activation)["_is_make_fx_tracing"]


def eager_fast_paths() -> contextlib.AbstractContextManager[None]:
    """Applies the replacements in this thread only."""
    return _replacing(
        has_torch_function=_has_user_mode,
        is_compiling=lambda: False,
        _is_make_fx_tracing=lambda: False,
        # This depends on the mask's values, so `_Nested` covers both answers.
        _nested_tensor_from_mask_left_aligned=lambda *_: True,
        _nested_tensor_from_mask=_nest,
        _transformer_encoder_layer_fwd=_encoder_layer,
        _native_multi_head_attention=_multi_head_attention,
    )


@contextlib.contextmanager
def _replacing(**functions: object) -> Iterator[None]:
    """Installs replacements. Threads may exit in any order, so the last one restores `torch`."""
    thread = threading.get_ident()
    with _LOCK:
        outer, _REPLACED[thread] = _REPLACED.get(thread), functions
        _install(_Overlay(torch), lambda: _replaced("_is_make_fx_tracing", _IS_TRACING)())
    try:
        yield
    finally:
        with _LOCK:
            if outer is None:
                del _REPLACED[thread]
            else:
                _REPLACED[thread] = outer
            if not _REPLACED:
                _install(torch, _IS_TRACING)


def _install(module: object, is_tracing: Callable[[], bool]) -> None:
    vars(transformer).update(torch=module)
    vars(activation).update(torch=module, _is_make_fx_tracing=is_tracing)


def _replaced(name: str, original: object) -> Any:
    return _REPLACED.get(threading.get_ident(), {}).get(name, original)


class _Overlay:
    """A proxy for a Python module, which applies the replacements of the calling thread."""

    def __init__(self, module: object) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        original = getattr(self._module, name)
        is_inner = name in ("compiler", "overrides")
        return _Overlay(original) if is_inner else _replaced(name, original)


def _has_user_mode(_: object) -> bool:
    """Whether a function mode is active that is not a tracer's, so that eager would have it too."""
    return any(
        isinstance(mode, DeviceContext) or not mode.__module__.startswith(("torch.", "ingot."))
        for mode in torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    )


@dataclass(frozen=True, eq=False)
class _Nested:
    """Models an encoder's nested tensor, or its dense one if the mask is not left-aligned."""

    dense: Tensor
    hidden: Tensor
    """The keys that a fused layer hides, by batch and position."""
    dropped: Tensor
    """The positions that the nested tensor lacks. If eager makes none, there are none."""
    bias: Tensor
    """What an unfused layer, such as one with hooks, adds to the scores of each key."""

    is_nested = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name not in ("device", "dim", "dtype", "ndim", "requires_grad"):
            _refuse(name)
        return getattr(self.dense, name)

    def to_padded_tensor(self, padding: float, size: Sequence[int] | None = None) -> Tensor:
        if size is None:
            _refuse("to_padded_tensor")
        return self.dense.masked_fill(self.dropped[..., None], padding)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _POSITIONWISE or not isinstance(args[0], cls):
            _refuse(func.__name__)
        return replace(args[0], dense=func(args[0].dense, *args[1:], **kwargs or {}))

    def _combine(self, function: Callable[..., Tensor], other: object) -> "_Nested":
        if not isinstance(other, _Nested | int | float):
            _refuse(function.__name__)
        return replace(self, dense=function(self.dense, getattr(other, "dense", other)))

    def __add__(self, other: object) -> "_Nested":
        return self._combine(torch.add, other)

    def __mul__(self, other: object) -> "_Nested":
        return self._combine(torch.mul, other)

    __radd__, __rmul__ = __add__, __mul__


def _refuse(name: str) -> NoReturn:
    raise refusal(f"uses {name} on the nested tensor inside an nn.TransformerEncoder", _NO_NESTING)


def _nest(source: Tensor, kept: Tensor, mask_check: bool) -> _Nested:
    caller = sys._getframe(1).f_locals
    encoder, mask = caller["self"], caller["src_key_padding_mask"]
    # Nesting cuts a sequence to the count of its kept positions, wherever those are.
    beyond = torch.arange(kept.shape[1], device=kept.device) >= kept.sum(1, keepdim=True)
    hidden, dropped, bias = beyond, beyond, torch.zeros_like(mask).masked_fill(beyond, -math.inf)
    if getattr(encoder, "mask_check", True):
        if any(type(x).forward is not nn.TransformerEncoderLayer.forward for x in encoder.layers):
            action = "has encoder layers with a forward of their own, which get a nested tensor or "
            raise refusal(
                action + "a dense one, depending on the padding mask's values", _NO_NESTING
            )
        is_aligned = (beyond != kept).all()
        hidden, dropped, bias = ~kept, beyond & is_aligned, torch.where(is_aligned, bias, mask)
    # A NaN in the padding must not reach the other positions.
    return _Nested(source.masked_fill(dropped[..., None], 0), hidden, dropped, bias)


def _attend(
    x: Tensor, heads: int, weights: Sequence[Tensor], mask: Tensor | None, need_weights: bool
) -> tuple[Tensor, Tensor | None]:
    """Self-attention. A boolean mask is true for hidden keys; any other is added to the scores."""
    projected = functional.linear(x, *weights[:2])
    query, key, value = (
        torch.unflatten(part, -1, (heads, -1)).transpose(1, 2) for part in projected.chunk(3, -1)
    )
    probabilities = None
    if need_weights:
        scores = query / math.sqrt(query.shape[-1]) @ key.mT
        probabilities = (scores if mask is None else scores.masked_fill(mask, -math.inf)).softmax(
            -1
        )
        mixed = probabilities @ value
    elif mask is None or mask.is_floating_point():
        mixed = functional.scaled_dot_product_attention(query, key, value, mask)
    else:
        mixed = functional.scaled_dot_product_attention(query, key, value, ~mask)
        mixed = mixed.masked_fill(mask.all(-1, keepdim=True), math.nan)
    return functional.linear(mixed.transpose(1, 2).flatten(2), *weights[2:]), probabilities


def _hidden_keys(mask: Tensor | None) -> Tensor | None:
    """A mask as booleans by batch, head, query and key. Only a padding mask has two axes."""
    if mask is None:
        return None
    return (mask[:, None, None] if mask.ndim == 2 else mask).to(torch.bool)


def _multi_head_attention(
    query: Tensor | _Nested, key: object, value: object, width: int, heads: int, *rest: Any
) -> tuple[Tensor | _Nested, Tensor | None]:
    *weights, mask, need_weights, averages, _ = rest
    if isinstance(query, _Nested):
        if need_weights:
            _refuse("need_weights")
        output, _ = _attend(query.dense, heads, weights, query.bias[:, None, None], False)
        return replace(query, dense=output), None
    output, probabilities = _attend(query, heads, weights, _hidden_keys(mask), need_weights)
    return output, probabilities.mean(
        1
    ) if probabilities is not None and averages else probabilities


def _add_residual(result: Tensor, residual: Tensor) -> Tensor:
    """Eager adds in place, so under autocast the sum keeps the narrow dtype."""
    total = result + residual
    return total if total.dtype is result.dtype else total.to(result.dtype)


def _encoder_layer(source: Tensor | _Nested, width: int, heads: int, *rest: Any) -> Any:
    attention, (use_gelu, norm_first, eps), norms = rest[:4], rest[4:7], (rest[7:9], rest[9:11])
    up, down, mask = rest[11:13], rest[13:15], rest[15]
    x, mask = (source.dense, source.hidden) if isinstance(source, _Nested) else (source, mask)

    def attend(x: Tensor) -> Tensor:
        return _attend(x, heads, attention, _hidden_keys(mask), need_weights=False)[0]

    def feed_forward(x: Tensor) -> Tensor:
        wide = functional.linear(x, *up)
        return functional.linear(functional.gelu(wide) if use_gelu else wide.relu(), *down)

    for block, (scale, shift) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = _add_residual(block(functional.layer_norm(x, [width], scale, shift, eps)), x)
        else:
            x = functional.layer_norm(_add_residual(block(x), x), [width], scale, shift, eps)
    return replace(source, dense=x) if isinstance(source, _Nested) else x
