"""The rules of PyTorch's own that Ingot uses by default."""

from collections.abc import Mapping

from ingot.frontend import torch_private
from ingot.frontend.lowering import OpOverload
from ingot.frontend.rule import Rule

# Left out are the rules that read strides or data, that unroll a loop, or that draw random numbers.
_CURATED = {
    "activation": """
        _log_softmax _prelu_kernel _safe_softmax _softmax celu elu gelu glu hardshrink hardsigmoid
        hardswish hardtanh leaky_relu log_sigmoid_forward logit mish relu silu softplus softshrink
        threshold
    """,
    "creation": """
        arange empty_like empty_strided eye fill full hann_window linspace logspace new_empty
        new_empty_strided new_full new_ones new_zeros ones ones_like tril_indices triu_indices zero
        zeros zeros_like
    """,
    "indexing": """
        _unsafe_index _unsafe_index_put _unsafe_masked_index _unsafe_masked_index_put_accumulate
        diagonal_scatter embedding index_add index_copy index_fill index_select isin
        masked_fill select_scatter slice_scatter take tril triu
    """,
    "linear_algebra": """
        _addmm_activation _euclidean_dist addmm addmv addr baddbmm dot linalg_cross mv trace vdot
    """,
    "loss": """
        binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss multi_margin_loss
        multilabel_margin_loss_forward nll_loss2d_forward nll_loss_forward smooth_l1_loss
        soft_margin_loss
    """,
    "normalization": """
        _batch_norm_no_update _batch_norm_with_update_functional _fused_rms_norm
        _native_batch_norm_legit _native_batch_norm_legit_functional
        _native_batch_norm_legit_no_training _weight_norm_interface native_group_norm
        native_layer_norm renorm
    """,
    "padding": """
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d
    """,
    "pointwise": """
        addcdiv addcmul clamp clamp_max clamp_min deg2rad fmax fmin frac heaviside isinf isnan
        isneginf isposinf lerp logaddexp logaddexp2 logical_and logical_not logical_or logical_xor
        nan_to_num rad2deg reciprocal rsub sgn sinc special_entr special_xlog1py xlogy
    """,
    "pooling": "_adaptive_avg_pool2d max_unpool2d max_unpool3d",
    "reduction": """
        all aminmax any count_nonzero dist linalg_vector_norm logsumexp nansum norm std std_mean
    """,
    "resampling": """
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
        affine_grid_generator grid_sampler_2d upsample_bicubic2d upsample_bilinear2d
        upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
        upsample_trilinear3d
    """,
    "shape": """
        _chunk_cat _unsafe_view alias_copy block_diag channel_shuffle col2im diag_embed
        diagonal_copy expand_copy im2col narrow_copy permute_copy pixel_shuffle pixel_unshuffle
        roll rot90 split split_with_sizes_copy squeeze_copy stack t t_copy transpose_copy unbind
        unbind_copy unfold_copy unsafe_split unsafe_split_with_sizes unsqueeze_copy view_copy
    """,
}

CATEGORIES: Mapping[str, str] = {
    f"aten.{name}": category for category, names in _CURATED.items() for name in names.split()
}
"""By the name of an operator without its overload."""


def curated_rule(operator: OpOverload) -> Rule | None:
    category = CATEGORIES.get(str(operator.overloadpacket))
    function = torch_private.registered_decomposition(operator) if category else None
    if category and function:
        return Rule(function, "pytorch", category)
    function = torch_private.composite_kernel(operator)
    return Rule(function, "pytorch", "composite") if function else None
