"""Assigns each operator a category, and lists the layers that have two names in ATen."""

import re
from collections.abc import Mapping

import torch

from ingot import torch_compat
from ingot.lower.lowering import OpOverload
from ingot.lower.ops import CURATED, RULES

_BY_NAME = {
    "backward": r"_backward",
    "loss": r"loss|cross_entropy|^kl_div$",
    "pooling": r"pool",
    "normalization": r"(batch|group|instance|layer|rms|weight)_norm",
    "padding": r"(^|_)pad(\dd|_|$)",
    "resampling": r"upsample|grid_sampler",
    "activation": r"softmax|sigmoid$|elu6?$|elu_with|^tanh$",
    "linear_algebra": r"linalg_|^(linear|matmul|b?mm|einsum|tensordot|inner|outer|kron)$",
    "attention": r"attention",
    "convolution": r"conv(\dd|_t|olution)",
    "sorting": r"sort|topk",
    "special": r"^special_",
    "fourier": r"fft",
    "random": r"^rand|dropout",
    "indexing": r"index|scatter|gather|embedding",
    "creation": r"^(new_)?(empty|full|ones|zeros)|^scalar_tensor$",
    "reduction": r"^(log)?cum",
    "shape": r"^(con)?cat|stack$|^flip|^(repeat|tile)$",
}
"""Patterns for the operators that no `Category` lists. The first match wins."""

_BY_TAG = {"pointwise": torch.Tag.pointwise, "reduction": torch.Tag.reduction}
_BY_PACKET = {str(x.overloadpacket): rule.category for x, rule in RULES.items()} | dict(CURATED)
_OTHER = "other"

CATEGORIES = frozenset({*_BY_PACKET.values(), *_BY_NAME, *_BY_TAG, _OTHER})

WRAPPED: Mapping[str, tuple[str, ...]] = {
    f"aten.{outer}": tuple(f"aten.{name}" for name in inner.split())
    for outer, inner in {
        "softmax": "_softmax",
        "log_softmax": "_log_softmax",
        "log_sigmoid": "log_sigmoid_forward",
        "prelu": "_prelu_kernel",
        "layer_norm": "native_layer_norm",
        "group_norm": "native_group_norm",
        "rms_norm": "_fused_rms_norm",
        "batch_norm": "native_batch_norm _native_batch_norm_legit "
        "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training",
        "scaled_dot_product_attention": "_scaled_dot_product_flash_attention_for_cpu",
        **{f"conv{kind}{n}d": "convolution" for kind in ("", "_transpose") for n in (1, 2, 3)},
        **{f"max_pool{n}d": f"max_pool{n}d_with_indices" for n in (2, 3)},
        **{f"adaptive_avg_pool{n}d": f"_adaptive_avg_pool{n}d" for n in (2, 3)},
    }.items()
}
"""Composite packets that only call another. To decompose one, both lowerings must be skipped."""


def category_of(operator: OpOverload) -> str:
    if operator in RULES:
        return RULES[operator].category
    if named := CURATED.get(str(operator)) or _BY_PACKET.get(str(operator.overloadpacket)):
        return named
    name = operator.overloadpacket.__name__
    found = [category for category, pattern in _BY_NAME.items() if re.search(pattern, name)]
    found += [category for category, tag in _BY_TAG.items() if tag in operator.tags]
    return next(iter(found), "shape" if torch_compat.returns_view(operator) else _OTHER)
