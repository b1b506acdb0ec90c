"""Losses and their gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ingot import torch_compat
from ingot.lower.lowering import DeclinedError
from ingot.lower.ops.rule_helpers import assert_all, aten, in_float32
from ingot.lower.policy.registry import Category

RULES = Category(
    "loss",
    curated="""
        binary_cross_entropy_with_logits huber_loss mse_loss nll_loss2d_forward nll_loss_forward
        smooth_l1_loss soft_margin_loss
    """,
)

NONE, MEAN, SUM = range(3)
"""The values of a `reduction` argument."""

_MIN_LOG = -100


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NONE:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


@RULES.rule(aten.binary_cross_entropy.default)
@in_float32
def binary_cross_entropy(
    source: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    valid = (source >= 0) & (source <= 1) & (target >= 0) & (target <= 1)
    assert_all(valid, "binary_cross_entropy takes inputs and targets between 0 and 1")
    log_p, log_q = source.log().clamp(min=_MIN_LOG), (-source).log1p().clamp(min=_MIN_LOG)
    losses = (target - 1) * log_q - target * log_p
    return _reduced(losses if weight is None else losses * weight, reduction)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(1, -1)


def _class_margins(
    source: Tensor, target: Tensor, margin: float, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each class's margin violation, each row's weight, and the mask of the targets."""
    scores, wanted = _rows(source), target.reshape(-1, 1)
    is_target = torch.arange(scores.shape[1]) == wanted
    excess = margin - scores.gather(1, wanted) + scores
    weights = scores.new_ones(()) if weight is None else weight.reshape(-1)[wanted]
    return torch.where((excess > 0) & ~is_target, excess, 0), weights, is_target


@RULES.rule(aten.multi_margin_loss.default)
@in_float32
def multi_margin_loss(
    source: Tensor, target: Tensor, p: float, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    if reduction == NONE and not target.ndim:
        raise DeclinedError("PyTorch traces this with a wrong shape; add a batch axis")
    excess, weights, _ = _class_margins(source, target, margin, weight)
    return _reduced((excess**p * weights).mean(1), reduction)


def _label_margins(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the margin violations, the labels, and the mask of the classes that are labels.

    The violations are [rows, labels, classes]. A row's labels end at the first negative one.
    """
    scores, listed = _rows(source), _rows(target)
    assert_all((listed >= -1) & (listed < scores.shape[1]), "a label is out of range")
    counts = (listed < 0).cumsum(1) == 0
    labels = torch.where(counts, listed, 0)
    is_target = torch.zeros_like(labels).scatter_add(1, labels, counts.long()) > 0
    excess = 1 - scores.gather(1, labels)[..., None] + scores[:, None]
    violates = (excess > 0) & counts[..., None] & ~is_target[:, None]
    return torch.where(violates, excess, 0), labels, is_target


@RULES.rule(aten.multilabel_margin_loss_forward.default)
@in_float32
def multilabel_margin_forward(
    source: Tensor, target: Tensor, reduction: int
) -> tuple[Tensor, Tensor]:
    excess, _, is_target = _label_margins(source, target)
    losses = excess.sum(1).mean(1).reshape(source.shape[:-1])
    return _reduced(losses, reduction), is_target.to(source.dtype).reshape(target.shape)


@RULES.rule(aten.multilabel_margin_loss.default)
def multilabel_margin_loss(source: Tensor, target: Tensor, reduction: int) -> Tensor:
    """Bypasses PyTorch's composite, whose inner rule counts the labels after a negative one."""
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
    *options: object,
) -> tuple[Tensor, ...]:
    """Computes the loss without chunks, and the gradients that eager computes along with it."""
    scores = functional.linear(source, matrix, bias)
    loss = functional.cross_entropy(
        scores, target, weight, None, ignored, None, reduction, smoothing
    )
    if not any(wanted := options[-3:]):
        return loss, loss.new_empty(0, 0), loss.new_empty(0, 0), loss.new_empty(0)
    is_counted = target != ignored
    classes = target.where(is_counted, 0)
    shares = (is_counted if weight is None else weight[classes].where(is_counted, 0)).to(loss.dtype)
    shares = shares / shares.sum() if reduction == "mean" else shares
    is_target = classes[:, None] == torch.arange(matrix.shape[0])
    slopes = (scores.softmax(-1) - is_target.to(loss.dtype)) * shares[:, None]
    pairs = zip((slopes @ matrix, slopes.T @ source, slopes.sum(0)), wanted, strict=True)
    return loss, *(x if is_wanted else x.new_empty([0] * x.ndim) for x, is_wanted in pairs)


def _linear_cross_entropies(*arguments: Any) -> Tensor:
    source, matrix, target, bias, weight, ignored, *_ = arguments
    return _linear_cross_entropy(source, matrix, target, bias, weight, "none", ignored)[0]


if _CHUNKED := torch_compat.chunked_cross_entropies():
    RULES.rule(_CHUNKED[0])(_linear_cross_entropy)
    RULES.rule(_CHUNKED[1])(_linear_cross_entropies)


GRADIENTS = Category(
    "backward",
    curated="""
        binary_cross_entropy_backward huber_loss_backward mse_loss_backward nll_loss2d_backward
        nll_loss_backward smooth_l1_loss_backward soft_margin_loss_backward
    """,
)


def _per_row(gradient: Tensor, scores: Tensor, reduction: int) -> Tensor:
    """Spreads a loss's gradient over its terms, for a loss that averages each row of `scores`."""
    return gradient.reshape(-1, 1) / (scores.numel() if reduction == MEAN else scores.shape[1])


@GRADIENTS.rule(aten.multi_margin_loss_backward.default)
@in_float32
def multi_margin_loss_backward(
    gradient: Tensor,
    source: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None,
    reduction: int,
) -> Tensor:
    excess, weights, is_target = _class_margins(source, target, margin, weight)
    slopes = (excess.sign() if p == 1 else 2 * excess) * weights
    slopes = torch.where(is_target, -slopes.sum(1, keepdim=True), slopes)
    return (slopes * _per_row(gradient, slopes, reduction)).reshape(source.shape)


@GRADIENTS.rule(aten.multilabel_margin_loss_backward.default)
@in_float32
def multilabel_margin_loss_backward(
    gradient: Tensor, source: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    excess, labels, _ = _label_margins(source, target)
    slopes = excess.sign().sum(1).scatter_add(1, labels, -excess.sign().sum(2))
    return (slopes * _per_row(gradient, slopes, reduction)).reshape(source.shape)
