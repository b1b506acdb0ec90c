"""What every runtime holds. The table leaves out all other edges to it, which nearly all have."""

_PRIMITIVES = """
    abs add and cast ceil check copy div eq floor floor_divide gather le lt max min mul ne neg not
    or pow reduce remainder round scatter shift_left shift_right sqrt sub trunc where xor
"""
"""What the passes, control flow, views and arithmetic on run-time numbers can emit.

The passes also make hot kernels, but only from those that an operator has brought.
"""

_OPERATORS = """
    __and__ __or__ _conj _conj_physical _to_copy _unsafe_index _unsafe_view abs add alias amax amin
    any arange as_strided as_strided_scatter bitwise_and bitwise_not bitwise_or cat clamp clamp_min
    clone complex contiguous copy detach diagonal diagonal_scatter div empty empty_like eq expand
    fill flatten floor_divide full full_like ge gt imag index isinf isnan le lift_fresh
    lift_fresh_copy logical_and logical_not logical_or lt masked_fill maximum mean minimum mul ne
    neg new_empty new_full new_ones new_zeros ones ones_like permute real reciprocal remainder
    reshape rsub scalar_tensor select select_scatter slice slice_scatter sqrt squeeze stack sub sum
    t to transpose unbind unflatten unsqueeze view view_as_complex view_as_real where zeros
    zeros_like
"""
"""What tracers add to any rule, and common operators that need little but those primitives."""

_PRIMS = """
    abs add amax amin as_strided bitwise_and bitwise_not bitwise_or broadcast_in_dim cat clone
    collapse collapse_view convert_element_type copy_strided div empty_permuted empty_strided eq
    fill ge gt iota le lt maximum minimum mul ne neg reciprocal reshape split_dim sqrt squeeze sub
    sum transpose view_of where
"""

BASE_OPERATORS = frozenset(
    [*(f"aten::{x}" for x in _OPERATORS.split()), *(f"prims::{x}" for x in _PRIMS.split())]
)
BASE_NODES = BASE_OPERATORS | {f"ingot::{x}" for x in _PRIMITIVES.split()}
WITH_DATA_SIZES = frozenset({"aten::index", "aten::where"})
"""One form of each gives a size from data. Only a runtime that lists them holds that form."""
