"""Traces the product of a constant sparse matrix and a dense one as a gather and a scatter.

In all versions, fake tensors can multiply few sparse tensors. This way the trace holds only dense
constants, so that control flow and gradients need to know nothing of sparse ones.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ingot.torch_compat.refusals import refusal
from ingot.torch_compat.tensors import is_fake, unwrapped
from ingot.torch_compat.tracers import without_tracers

_MATRIX_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
SPARSE_LAYOUTS = (*_MATRIX_LAYOUTS, torch.sparse_bsr, torch.sparse_bsc)
SPARSE_REMEDY = (
    "only a constant COO, CSR or CSC matrix times a dense tensor can be compiled from Python, "
    "so use to_dense() outside the model"
)

_check: Callable[..., None] = torch._check
_NEW_STORAGE: Any = torch.UntypedStorage

_COMPRESSING = tuple(
    getattr(torch, f"sparse_{layout}_tensor") for layout in ("csr", "csc", "bsr", "bsc")
)
_TRANSPOSES = frozenset({"t", "T", "mT", "transpose", "swapaxes", "swapdims", "permute"})
_CONVERSIONS = frozenset(
    {"to", "float", "double", "type_as", "coalesce", "to_sparse_coo", "to_sparse_csr"}
)
_QUERIES = frozenset(
    """
    shape size dim ndim ndimension numel __len__ dtype device layout requires_grad is_cpu is_cuda
    is_meta is_nested is_sparse is_sparse_csr is_floating_point is_complex __hash__ grad_fn is_leaf
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True, eq=False)
class _Matrix:
    """The entries of a sparse matrix, in any order. Those at one place add up."""

    real: Tensor
    rows: Tensor
    columns: Tensor
    values: Tensor
    """The matrix's own memory, so that capture sees if the model writes to it."""

    @staticmethod
    def of(real: Tensor) -> "_Matrix":
        if real.layout is torch.sparse_coo:
            rows, columns = real._indices()
            return _Matrix(real, *map(_alias, (rows, columns, real._values())))
        is_by_row = real.layout is torch.sparse_csr
        starts = real.crow_indices() if is_by_row else real.ccol_indices()
        outer = torch.repeat_interleave(starts.diff())
        inner = real.col_indices() if is_by_row else real.row_indices()
        rows, columns = (outer, inner) if is_by_row else (inner, outer)
        return _Matrix(real, *map(_alias, (rows, columns, real.values())))

    def times(self, dense: Tensor, axis: int, is_transposed: bool) -> Tensor:
        """Contracts the columns, or else the rows, with an axis of `dense`."""
        order = -1 if is_transposed else 1
        (targets, sources), shape = (self.rows, self.columns)[::order], self.real.shape[::order]
        _check(dense.shape[axis] == shape[1], lambda: "the matrices' sizes do not match")
        _check(dense.dtype == self.real.dtype, lambda: "the matrices' dtypes differ")
        is_half = dense.dtype in (torch.float16, torch.bfloat16)
        wide = dense.movedim(axis, 0).to(torch.float32 if is_half else dense.dtype)
        factors = self.values.to(dense.dtype).to(wide.dtype).reshape(-1, *[1] * (dense.ndim - 1))
        terms = wide.index_select(0, sources) * factors
        total = wide.new_zeros(shape[0], *wide.shape[1:]).index_add(0, targets, terms)
        return total.to(dense.dtype).movedim(0, axis).contiguous()


class SparseProducts(TorchFunctionMode):
    """Rewrites the products of sparse matrices in a trace, and refuses their other uses."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, _Matrix] = {}
        # If a model writes to any tensor, AOTAutograd asks each weight for its storage.
        self._storages = defaultdict[int, object](lambda: _NEW_STORAGE(0, device="meta"))
        product, added = self._product, self._added
        self._products: dict[str, Callable[..., Tensor]] = {
            **dict.fromkeys(("mm", "spmm", "dsmm", "mv", "matmul", "__matmul__"), product),
            **dict.fromkeys(("addmm", "_sparse_addmm", "addmv"), added),
            "__rmatmul__": lambda right, left: product(left, right),
            "_sparse_mm": self._reduced,
            "linear": self._linear,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # Dynamo traces the bodies of `torch.cond`.
            return func(*args, **kwargs)
        given = (*args, *kwargs.values())
        if func in _COMPRESSING and any(map(is_fake, given)) and _is_called_by_traced_model(func):
            raise refusal("makes a sparse tensor", SPARSE_REMEDY)  # PyTorch would blame devices.
        if not any(map(_is_sparse, tree_leaves(given))):
            return func(*args, **kwargs)
        name = _name_of(func)
        if name == "untyped_storage" and is_fake(args[0]):
            return self._storages[id(args[0])]
        if name in _QUERIES or not _is_called_by_traced_model(func):
            return func(*args, **kwargs)
        if name in self._products and "out" not in kwargs:
            return self._products[name](*args, **kwargs)
        if name in _TRANSPOSES | _CONVERSIONS and args and _is_sparse(args[0]):
            return self._converted(name, func, args, kwargs)
        raise refusal(f"calls {name} on a sparse tensor", SPARSE_REMEDY)

    def _matrix(self, tensor: Tensor) -> _Matrix:
        real = _real_of(tensor)
        if real is None or real.layout not in _MATRIX_LAYOUTS:
            raise refusal("uses a sparse tensor that it computes, or one of blocks", SPARSE_REMEDY)
        with without_tracers():
            is_plain = real.ndim == 2 and not real.dense_dim()
        if not is_plain:
            raise refusal("uses a sparse tensor that is no plain matrix", SPARSE_REMEDY)
        if torch.is_autocast_enabled(real.device.type):
            raise refusal("uses a sparse matrix under autocast", "turn that off around it")
        if real.requires_grad and torch.is_grad_enabled():
            raise refusal("needs the gradient of a sparse matrix", "call requires_grad_(False)")
        if id(real) not in self._known:
            with without_tracers():
                self._known[id(real)] = _Matrix.of(real)
        return self._known[id(real)]

    def _converted(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        """Transposes or converts the real matrix. The result keeps the entries of the original."""
        matrix = self._matrix(args[0])
        with without_tracers():
            others = [_placeholder(x) for x in args[1:]]
            real: Tensor = func(matrix.real, *others, **kwargs)
        if real is matrix.real:
            return real
        if real.dtype != matrix.real.dtype:
            if not (real.is_floating_point() or real.is_complex()):
                raise refusal("rounds a sparse tensor", SPARSE_REMEDY)
            matrix = replace(matrix, values=matrix.values.to(real.dtype))
        if name in _TRANSPOSES and _swaps_axes(func, args[1:], kwargs):
            matrix = replace(matrix, rows=matrix.columns, columns=matrix.rows)
        self._known[id(real)] = replace(matrix, real=real)
        return real

    def _product(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        first = [kwargs.pop(name) for name in ("input", "sparse") if name in kwargs]
        left, right = *first, *args, *kwargs.values()
        if _is_sparse(left) == _is_sparse(right):
            raise refusal("multiplies two sparse matrices, or adds to one", SPARSE_REMEDY)
        if _is_sparse(left):
            return self._matrix(left).times(right, max(right.ndim - 2, 0), is_transposed=False)
        return self._matrix(right).times(left, left.ndim - 1, is_transposed=True)

    def _reduced(self, sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Tensor:
        if reduce != "sum":
            raise refusal(f"multiplies a sparse matrix with reduce={reduce!r}", "use 'sum'")
        return self._product(sparse, dense)

    def _added(self, *args: Tensor, beta: Any = 1, alpha: Any = 1, **kwargs: Tensor) -> Tensor:
        names = ("input", "mat", "mat1", "mat2", "vec")
        base, left, right = *args, *(kwargs[name] for name in names if name in kwargs)
        if _is_sparse(base):
            raise refusal("adds a product to a sparse matrix", SPARSE_REMEDY)
        product: Tensor = self._product(left, right) * alpha
        return product if beta == 0 else product.add(base.expand_as(product), alpha=beta)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if _is_sparse(input) or _is_sparse(bias):
            product = self._product(input, weight if _is_sparse(weight) else weight.t())
        else:
            product = self._matrix(weight).times(input, input.ndim - 1, is_transposed=False)
        return product if bias is None else product + bias


def _alias(part: Tensor) -> Tensor:
    """The same memory, but no view: a tracer would follow a view to its sparse base."""
    return part.new_empty(0).set_(
        part.untyped_storage(), part.storage_offset(), part.shape, part.stride()
    )


def _is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout in SPARSE_LAYOUTS


def _name_of(func: Any) -> str:
    """The name of a function, a property or an operator, without its overload."""
    named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
    return str(getattr(named, "__name__", named)).partition(".")[0]


def _is_called_by_traced_model(func: Any) -> bool:
    """Tells the model's calls from eager runs, and from those by which tracers handle weights."""
    frame: Any = sys._getframe()
    # Other modes only pass the call on.
    while frame.f_locals.get("func") is func or frame.f_code.co_name == "handle_torch_function":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    is_tracer = module.startswith(("ingot.", "torch._", "torch.export", "torch.fx", "torch.utils"))
    return active_fake_mode() is not None and (module == "torch._tensor" or not is_tracer)


def _real_of(tensor: Tensor) -> Tensor | None:
    """The tensor that a fake one was made from, if any."""
    fake = unwrapped(tensor)
    if not isinstance(fake, FakeTensor):
        return fake
    converter: Any = fake.fake_mode.fake_tensor_converter.meta_converter
    pairs = list(converter.describer.lookup_tensor.items())
    sources = (x for x, number in pairs if converter.tensor_memo.get(number) is fake)
    return next((_real_of(x) for x in sources if x is not fake), None)


def _placeholder(value: object) -> object:
    """A real tensor in place of one that only gives its dtype and device."""
    if not isinstance(value, Tensor):
        return value
    return torch.empty(0, dtype=value.dtype, device=value.device)


def _swaps_axes(func: Any, args: Any, kwargs: Any) -> bool:
    with without_tracers():
        return bool(func(torch.empty(1, 2), *args, **kwargs).shape == (2, 1))
