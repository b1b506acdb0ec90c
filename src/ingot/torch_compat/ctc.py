"""Lets a trace differentiate `ctc_loss`.

In all versions, PyTorch saves a table for the gradient whose size depends on the target lengths.
These two operators save only their inputs. Left to PyTorch, they run its kernels.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake

from ingot.torch_compat.operators import COMPOSITE, aten
from ingot.torch_compat.patches import Patches

CTC = (aten.ctc_loss.Tensor, aten.ctc_loss.IntList)
_MEAN, _SUM = 1, 2


@torch.library.custom_op("ingot_ctc::loss", mutates_args=())
def _loss(
    scores: Tensor,
    targets: Tensor,
    lengths: Tensor,
    counts: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """Each sample's loss. `zero_infinity` only affects the gradient."""
    losses: Tensor = aten._ctc_loss.Tensor(scores, targets, lengths, counts, blank)[0]
    return losses


@torch.library.custom_op("ingot_ctc::loss_backward", mutates_args=())
def _loss_backward(
    gradient: Tensor, scores: Tensor, targets: Tensor, lengths: Tensor, counts: Tensor, blank: int
) -> Tensor:
    given = scores, targets, lengths, counts
    saved = aten._ctc_loss.Tensor(*given, blank)
    result: Tensor = aten._ctc_loss_backward.Tensor(gradient, *given, *saved, blank)
    return result.contiguous()


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    *tensors, ctx.blank, ctx.zero_infinity = inputs
    ctx.save_for_backward(output, *tensors)


def _backward(ctx: Any, gradient: Tensor) -> Any:
    losses, *tensors = ctx.saved_tensors
    result = _loss_backward(gradient, *tensors, ctx.blank)
    if ctx.zero_infinity:
        result = result.masked_fill(losses[:, None] == torch.inf, 0)
    return result, *[None] * 5


_loss.register_fake(lambda scores, *_: scores.new_empty(scores.shape[1]))
_loss_backward.register_fake(lambda _, scores, *__: scores.new_empty(scores.shape))
_loss.register_autograd(_backward, setup_context=_save)


def differentiable_ctc() -> Patches:
    patch = Patches()
    for operator in CTC:
        original = operator.py_kernels.get(COMPOSITE)
        patch.kernel(operator, COMPOSITE, functools.partial(_choose, operator, original))
    return patch


def _choose(operator: OpOverload, original: Any, scores: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and scores.requires_grad and scores.is_cpu and is_fake(scores):
        return _ctc_loss(scores, *args, **kwargs)
    run = original or functools.partial(operator._op_dk, COMPOSITE)
    return run(scores, *args, **kwargs)


def _ctc_loss(
    scores: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    lengths, counts = (
        (x if isinstance(x, Tensor) else torch.tensor(x, device="cpu")).reshape(-1)
        for x in (input_lengths, target_lengths)
    )
    is_batched = scores.ndim == 3
    batch = scores if is_batched else scores.unsqueeze(1)
    losses: Tensor = _loss(batch, targets, lengths, counts, blank, zero_infinity)
    if zero_infinity:
        losses = losses.masked_fill(losses == torch.inf, 0)
    if reduction == _MEAN:
        return (losses / counts.clamp(min=1).to(losses.dtype)).mean()
    if reduction == _SUM:
        return losses.sum()
    return losses if is_batched else losses.squeeze(0)
