"""Rules for losses."""

import contextlib
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ingot.lower.lowering import DeclinedError
from ingot.lower.ops.rule_helpers import check, in_float32
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category(
    "loss",
    curated="""
        binary_cross_entropy_with_logits huber_loss mse_loss nll_loss2d_forward nll_loss_forward
        smooth_l1_loss soft_margin_loss
    """,
)

NONE, MEAN, SUM = range(3)
"""The values of a `reduction` argument."""

_LOWEST_LOG = -100


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NONE:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


@RULES.rule(aten.binary_cross_entropy.default)
@in_float32
def binary_cross_entropy(
    source: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    valid = (source >= 0) & (source <= 1) & (target >= 0) & (target <= 1)
    check(valid, "binary_cross_entropy takes inputs and targets between 0 and 1")
    yes, no = source.log().clamp(min=_LOWEST_LOG), (-source).log1p().clamp(min=_LOWEST_LOG)
    losses = (target - 1) * no - target * yes
    return _reduced(losses if weight is None else losses * weight, reduction)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(1, -1)


def class_margins(
    source: Tensor, target: Tensor, margin: float, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """How far each other class intrudes on the target's margin, the rows' weights, the targets."""
    scores, wanted = _rows(source), target.reshape(-1, 1)
    is_target = torch.arange(scores.shape[1]) == wanted
    excess = margin - scores.gather(1, wanted) + scores
    weights = scores.new_ones(()) if weight is None else weight.reshape(-1)[wanted]
    return torch.where((excess > 0) & ~is_target, excess, 0), weights, is_target


@RULES.rule(aten.multi_margin_loss.default)
@in_float32
def multi_margin_loss(
    source: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    if reduction == NONE and not target.ndim:
        raise DeclinedError("PyTorch traces this with a wrong shape; add a batch axis")
    excess, weights, _ = class_margins(source, target, margin, weight)
    return _reduced((excess**p * weights).mean(1), reduction)


def label_margins(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """How far each class intrudes on each label's margin, the labels, and the classes among them.

    The first is [rows, labels, classes]. A row's labels end at the first that is negative.
    """
    scores, listed = _rows(source), _rows(target)
    check((listed >= -1) & (listed < scores.shape[1]), "a label is out of range")
    counts = (listed < 0).cumsum(1) == 0
    labels = torch.where(counts, listed, 0)
    is_target = torch.zeros_like(labels).scatter_add(1, labels, counts.long()) > 0
    excess = 1 - scores.gather(1, labels)[..., None] + scores[:, None]
    intrudes = (excess > 0) & counts[..., None] & ~is_target[:, None]
    return torch.where(intrudes, excess, 0), labels, is_target


@RULES.rule(aten.multilabel_margin_loss_forward.default)
@in_float32
def multilabel_margin_forward(
    source: Tensor, target: Tensor, reduction: int
) -> tuple[Tensor, Tensor]:
    excess, _, is_target = label_margins(source, target)
    losses = excess.sum(1).mean(1).reshape(source.shape[:-1])
    return _reduced(losses, reduction), is_target.to(source.dtype).reshape(target.shape)


@RULES.rule(aten.multilabel_margin_loss.default)
def multilabel_margin_loss(source: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    """A trace of PyTorch's composite would meet its rule, which counts the labels past the end."""
    return multilabel_margin_forward(source, target, reduction)[0]


@in_float32
def _linear_cross_entropy(
    source: Tensor,
    matrix: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignored: int,
    smoothing: float = 0,
    *_: object,
) -> tuple[Tensor, None, None, None]:
    """In one piece, and without the gradients that eager works out ahead of time."""
    scores = functional.linear(source, matrix, bias)
    loss = functional.cross_entropy(
        scores, target, weight, None, ignored, None, reduction, smoothing
    )
    return loss, None, None, None


def _linear_cross_entropies(*arguments: Any) -> Tensor:
    source, matrix, target, bias, weight, ignored, *_ = arguments
    return _linear_cross_entropy(source, matrix, target, bias, weight, "none", ignored)[0]


# Newer versions of PyTorch define these operators, when their module is first imported.
with contextlib.suppress(ModuleNotFoundError, AttributeError):
    importlib.import_module("torch.nn.modules.linear_cross_entropy")
    _CHUNKED = torch.ops.torch_nn._linear_cross_entropy_batch_chunked.default
    RULES.rule(_CHUNKED)(_linear_cross_entropy)
    _UNREDUCED = torch.ops.torch_nn._linear_cross_entropy_batch_chunked_no_reduction.default
    RULES.rule(_UNREDUCED)(_linear_cross_entropies)
