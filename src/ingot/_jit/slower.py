"""The CPU operators that are known to lose to PyTorch's kernels, from `benchmarks.operators`."""

import math
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from ingot import torch_compat
from ingot._jit.partition import tensors_of
from ingot.lower.policy.policy import Policy

SLOWER = "PyTorch's kernel for it is faster"

_LARGE, _LARGE_MATRIX = 1 << 16, 1 << 12
"""With fewer elements, the cost of cutting a segment in two would outweigh the gain."""
_FEWEST_ELEMENTS = {
    "linalg_ldl_solve": _LARGE_MATRIX,
    **dict.fromkeys(("frexp", "grid_sampler_3d", "hash_tensor"), _LARGE),
    **{f"special_bessel_{kind}{order}": _LARGE for kind in "jy" for order in (0, 1)},
}
_SPECTRAL = (
    "_linalg_eigh",
    "_linalg_svd",
    "linalg_eigh",
    "linalg_lstsq",
    "linalg_pinv",
    "linalg_svd",
)
"""Their vectors lose on matrices of more rows and columns than this, but not on many small ones."""
_MAX_SPECTRAL = 128
_PRODUCTS = ("addmm", "baddbmm", "bmm", "linear", "matmul", "mm")
_MANY_ROWS = 32
"""With fewer rows, a product waits for memory, whatever its instructions."""


def slower_nodes(module: GraphModule, policy: Policy) -> Iterator[Node]:
    """An operator that the user has a rule for is meant to be compiled."""
    for node in module.graph.nodes:
        operator = node.target
        is_aten = isinstance(operator, torch_compat.OpOverload) and operator.namespace == "aten"
        if is_aten and not policy.user_rule(operator) and _is_slower(node):
            yield node


def _is_slower(node: Node) -> bool:
    assert isinstance(node.target, torch_compat.OpOverload)
    name, tensors = node.target.overloadpacket.__name__, tensors_of([node, *node.all_input_nodes])
    if name not in (*_FEWEST_ELEMENTS, *_SPECTRAL, *_PRODUCTS) or not all(
        x.is_cpu for x in tensors
    ):
        return False
    if name in _SPECTRAL:
        (matrix,) = tensors_of(node.all_input_nodes[:1])
        has_vectors = name == "linalg_pinv" or any(
            x.ndim == matrix.ndim for x in tensors_of(node.users)
        )
        return has_vectors and min(_example_shape(matrix)[-2:]) > _MAX_SPECTRAL
    largest = max(math.prod(_example_shape(x)) for x in tensors)
    if name in _FEWEST_ELEMENTS:
        return largest >= _FEWEST_ELEMENTS[name]
    result = tensors[0]
    has_dot_products = result.dtype is torch.bfloat16 and torch_compat.multiplies_bfloat16()
    is_large = largest >= _LARGE and math.prod(_example_shape(result)[:-1]) >= _MANY_ROWS
    return is_large and (has_dot_products or result.dtype is torch.int64)


def _example_shape(tensor: torch.Tensor) -> list[int]:
    """A size that depends on data counts as 1."""
    return [x if isinstance(x, int) else torch_compat.example_size(x) or 1 for x in tensor.shape]
