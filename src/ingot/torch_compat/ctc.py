"""Lets a trace differentiate `ctc_loss`.

In all versions, PyTorch saves a table for the gradient whose size depends on the target lengths.
These two operators save only their inputs. Left to PyTorch, they run its kernels.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from ingot.torch_compat.operators import COMPOSITE, aten
from ingot.torch_compat.patches import Patches

CTC = (aten.ctc_loss.Tensor, aten.ctc_loss.IntList)
_MEAN, _SUM = 1, 2


_ARGUMENTS = "Tensor scores, Tensor targets, Tensor lengths, Tensor counts, int blank, bool zeroes"


@torch.library.custom_op("ingot_ctc::loss", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor")
def _loss(*arguments: Any) -> Any:
    """Each sample's loss. `zeroes`, which is `zero_infinity`, affects only the gradient."""
    return aten._ctc_loss.Tensor(*arguments)[0]


@torch.library.custom_op(
    "ingot_ctc::loss_backward", mutates_args=(), schema=f"(Tensor gradient, {_ARGUMENTS}) -> Tensor"
)
def _loss_backward(gradient: Tensor, *arguments: Any) -> Any:
    tensors, options = arguments[:4], arguments[4:]
    saved = aten._ctc_loss.Tensor(*arguments)
    return aten._ctc_loss_backward.Tensor(gradient, *tensors, *saved, *options).contiguous()


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, gradient: Tensor) -> Any:
    return _loss_backward(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 5


_loss.register_fake(lambda scores, *_: scores.new_empty(scores.shape[1]))
_loss_backward.register_fake(lambda _, scores, *__: scores.new_empty(scores.shape))
_loss.register_autograd(_backward, setup_context=_save)


def traceable_ctc(always: bool = False) -> Patches:
    """Replaces the calls on fake tensors that need a gradient on the CPU, or all of them."""

    def kernel(original: Any, scores: Tensor, *args: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled() and scores.requires_grad and scores.is_cpu
        run = _ctc_loss if is_fake(scores) and (always or trains) else original
        return run(scores, *args, **kwargs)

    patch = Patches()
    for operator in CTC:
        original = operator.py_kernels.get(COMPOSITE, functools.partial(operator._op_dk, COMPOSITE))
        patch.kernel(operator, COMPOSITE, functools.partial(kernel, original))
    return patch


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
        return (losses / counts.clamp(min=1).to(losses)).mean()
    if reduction == _SUM:
        return losses.sum()
    return losses if is_batched else losses.squeeze(0)
