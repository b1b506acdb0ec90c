"""Rules for the gradients of activations, norms and losses."""

import torch
from torch import Tensor

from ingot.lower.ops.layers.loss_rules import MEAN, class_margins, label_margins
from ingot.lower.ops.rule_helpers import in_float32
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category(
    "backward",
    curated="""
        _fused_rms_norm_backward _log_softmax_backward_data _prelu_kernel_backward
        _softmax_backward_data batch_norm_backward binary_cross_entropy_backward diagonal_backward
        elu_backward gelu_backward glu_backward hardsigmoid_backward hardswish_backward
        huber_loss_backward leaky_relu_backward log_sigmoid_backward
        logit_backward mish_backward mse_loss_backward native_batch_norm_backward
        native_group_norm_backward native_layer_norm_backward nll_loss2d_backward nll_loss_backward
        rrelu_with_noise_backward select_backward sigmoid_backward silu_backward slice_backward
        smooth_l1_loss_backward soft_margin_loss_backward softplus_backward tanh_backward
        threshold_backward unfold_backward
    """,
)


@RULES.rule(aten.hardtanh_backward.default)
@in_float32
def hardtanh_backward(gradient: Tensor, source: Tensor, low: float, high: float) -> Tensor:
    """The rule of PyTorch 2.11 would round the bounds to a narrow dtype, which eager does not."""
    return torch.where((source <= low) | (source >= high), 0, gradient)


@RULES.rule(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(gradient: Tensor, source: Tensor, limit: float) -> Tensor:
    return torch.where(source.abs() <= limit, 0, gradient)


@RULES.rule(aten.native_dropout_backward.default)
def dropout_backward(gradient: Tensor, mask: Tensor, scale: float) -> Tensor:
    return gradient * mask * scale


@RULES.rule(aten._weight_norm_interface_backward.default)
@in_float32
def weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    along = gradient * direction
    along = (along.sum(others, keepdim=True) if others else along) / norms
    return length / norms * (gradient - direction * along / norms), along


def _per_row(gradient: Tensor, scores: Tensor, reduction: int) -> Tensor:
    """The gradient of each term of a loss that first takes the mean of each row of `scores`."""
    return gradient.reshape(-1, 1) / (scores.numel() if reduction == MEAN else scores.shape[1])


@RULES.rule(aten.multi_margin_loss_backward.default)
@in_float32
def multi_margin_loss_backward(
    gradient: Tensor,
    source: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    excess, weights, is_target = class_margins(source, target, margin, weight)
    slopes = (excess.sign() if p == 1 else 2 * excess) * weights
    slopes = torch.where(is_target, -slopes.sum(1, keepdim=True), slopes)
    return (slopes * _per_row(gradient, slopes, reduction)).reshape(source.shape)


@RULES.rule(aten.multilabel_margin_loss_backward.default)
@in_float32
def multilabel_margin_loss_backward(
    gradient: Tensor, source: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    excess, labels, _ = label_margins(source, target)
    slopes = excess.sign().sum(1).scatter_add(1, labels, -excess.sign().sum(2))
    return (slopes * _per_row(gradient, slopes, reduction)).reshape(source.shape)
