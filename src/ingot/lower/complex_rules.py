"""Rules that express operators on complex tensors with operators on their real parts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.lower.arguments import BoundCall
from ingot.lower.lowering import DeclinedError, Lowering, OpOverload
from ingot.lower.ops.common import by_full_name, full_name
from ingot.lower.ops.elementwise import complex_parts
from ingot.lower.ops.linalg import fourier
from ingot.lower.rule import Rule

_DATA_PARAMETERS = "self a b input tensors src source values value other weight fill_value s"
"""The names of the parameters that hold elements, not indices, masks or sizes."""

_PARTWISE = """
    view _unsafe_view reshape permute transpose.int t expand squeeze squeeze.dim squeeze.dims
    unsqueeze slice.Tensor select.int narrow flip roll repeat clone contiguous alias detach
    lift_fresh_copy resolve_conj resolve_neg diagonal unfold index.Tensor index_select gather
    embedding split.Tensor split_with_sizes unbind.int chunk flatten.using_ints unflatten.int tril
    triu neg sum sum.dim_IntList mean mean.dim cumsum cat stack where.self slice_scatter
    select_scatter diagonal_scatter index_put scatter.src scatter_add constant_pad_nd
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d masked_fill.Scalar
    masked_fill.Tensor fill.Scalar fill.Tensor full full_like new_full scalar_tensor zeros
    zeros_like new_zeros empty.memory_format empty_like empty_strided empty_permuted new_empty
    new_empty_strided rand rand_like prims::broadcast_in_dim prims::transpose prims::where
"""


def choices(
    operator: OpOverload, usual: Callable[[OpOverload], Sequence[Lowering | Rule]]
) -> Sequence[Lowering | Rule]:
    """Lists what to try for a call with a complex argument or result."""
    # Most lowerings handle only real tensors, so the others are left out.
    if str(operator) in _COMPLEX_LOWERINGS:
        return usual(operator)
    try:
        rules = [choice for choice in usual(operator) if isinstance(choice, Rule)]
    except DeclinedError:
        rules = []
    own = [rule] if (rule := _own_rule(operator)) else []
    return [*sorted(own + rules, key=lambda rule: rule.source != "user"), _decline]


@functools.cache
def _own_rule(operator: OpOverload) -> Rule | None:
    name = str(operator)
    function = _partwise(operator) if name in _PARTWISE_NAMES else _FUNCTIONS.get(name)
    return Rule(function, "ingot", "complex") if function else None


def _decline(*_: object, **__: object) -> None:
    raise DeclinedError("it does not take complex numbers; apply it to .real and .imag")


def _is_complex(x: Any) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def _part(x: Any, imaginary: bool) -> Any:
    if isinstance(x, list | tuple):
        return [_part(item, imaginary) for item in x]
    if _is_complex(x):
        return x.imag if imaginary else x.real
    if not imaginary:
        return x
    return torch.zeros_like(x) if isinstance(x, Tensor) else 0


def _parts(x: Any) -> tuple[Any, Any]:
    return _part(x, False), _part(x, True)


def _to_complex(real: Any, imag: Any) -> Any:
    if isinstance(real, list | tuple):
        return list(map(_to_complex, real, imag))
    if not real.is_floating_point() or not imag.is_floating_point():
        real, imag = real * 1.0, imag * 1.0
    dtype = torch.result_type(real, imag)
    return torch.complex(real.to(dtype), imag.to(dtype))


def _partwise(operator: OpOverload) -> Callable[..., Any]:
    """Makes a rule that applies an operator to each part. It must be linear, or only move data."""

    def rule(*args: Any, **kwargs: Any) -> Any:
        call, parameters = BoundCall.bind(operator, args, kwargs), torch_compat.parameters(operator)

        def on_part(imaginary: bool) -> Any:
            def real(parameter: torch_compat.SchemaParameter, argument: Any) -> Any:
                if isinstance(argument, torch.dtype):
                    return argument.to_real()
                is_data = parameter.name in _DATA_PARAMETERS.split()
                return _part(argument, imaginary) if is_data else argument

            return BoundCall(operator, tuple(map(real, parameters, call.arguments))).apply(operator)

        dtype = kwargs.get("dtype")
        if dtype is None or dtype.is_complex:
            return _to_complex(on_part(False), on_part(True))
        return on_part(False) | on_part(True) if dtype is torch.bool else on_part(False)

    return rule


def _cast(source: Tensor, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    dtype = dtype or source.dtype
    if dtype.is_complex:
        return torch.complex(*(part.to(dtype.to_real()) for part in _parts(source)))
    return source != 0 if dtype is torch.bool else source.real.to(dtype)


def _promoted(*operands: Any) -> list[Any]:
    """Casts to the result's precision, so that scaling a narrow operand cannot wrap or round."""
    typed: list[Any] = [x if isinstance(x, Tensor) else 1j for x in operands]
    dtype = torch.result_type(*typed)
    return [
        x.to(dtype if x.is_complex() else dtype.to_real()) if isinstance(x, Tensor) else x
        for x in operands
    ]


def _sum(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def rule(left: Any, right: Any, alpha: Any = 1) -> Any:
        left, right = _promoted(left, right)
        (a, b), (c, d) = _parts(left), _parts(right if alpha == 1 else right * alpha)
        return _to_complex(combine(a, c), combine(b, d))

    return rule


_add, _subtract = _sum(lambda x, y: x + y), _sum(lambda x, y: x - y)


def _product(multiply: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def rule(left: Any, right: Any) -> Any:
        (a, b), (c, d) = _parts(left), _parts(right)
        if not _is_complex(left):
            return _to_complex(multiply(a, c), multiply(a, d))
        if not _is_complex(right):
            return _to_complex(multiply(a, c), multiply(b, c))
        return _to_complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))

    return rule


def _divide(top: Any, bottom: Any) -> Any:
    (a, b), (c, d) = _parts(top), _parts(bottom)
    if not _is_complex(bottom):
        return _to_complex(a / c, b / c)
    # Scaling keeps the squares from overflowing.
    scale = torch.maximum(c.abs(), d.abs()) if isinstance(c, Tensor) else max(abs(c), abs(d))
    if isinstance(scale, Tensor):
        vanishes = scale == 0
        c, d = torch.where(vanishes, 1.0, c / scale), torch.where(vanishes, 0.0, d / scale)
    elif scale:
        c, d = c / scale, d / scale
    else:
        c = 1.0
    norm = c * c + d * d
    return _to_complex((a * c + b * d) / norm / scale, (b * c - a * d) / norm / scale)


def _conjugate(z: Tensor | complex) -> Tensor:
    """The gradient of a product conjugates the other factor, even if that is a number."""
    if isinstance(z, Tensor):
        return torch.complex(z.real, -z.imag)
    return torch.complex(*(torch.scalar_tensor(x, dtype=torch.float64) for x in (z.real, -z.imag)))


def _magnitude(z: Tensor) -> Tensor:
    """Computes the absolute value without `hypot`, which is not vectorized."""
    a, b = z.real.abs(), z.imag.abs()
    large, ratio = torch.maximum(a, b), torch.minimum(a, b) / torch.maximum(a, b)
    finite = torch.where(large == 0, large, large * (1 + ratio * ratio).sqrt())
    return torch.where(a.isinf() | b.isinf(), torch.inf, finite)


def _polar(magnitude: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(magnitude * angle.cos(), magnitude * angle.sin())


def _sqrt(z: Tensor) -> Tensor:
    large = (z.abs() / 2 + z.real.abs() / 2).sqrt()
    small = torch.where(large == 0, large, z.imag.abs() / (2 * large))
    right = z.real >= 0
    imag = torch.where(right, small, large).copysign(z.imag)
    return torch.complex(torch.where(right, large, small), imag)


def _power(base: Tensor, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent in (0, 1, 2, 3):
        return functools.reduce(torch.mul, [base] * int(exponent), torch.ones_like(base))
    logarithm = base.to(torch.result_type(base, exponent)).log()
    return torch.where(base == 0, (exponent == 0) * 1.0, (logarithm * exponent).exp())


def _equal(left: Any, right: Any) -> Any:
    (a, b), (c, d) = _parts(left), _parts(right)
    return (a == c) & (b == d)


def _norm(z: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    return torch.linalg.vector_norm(z.abs(), *args, dtype=dtype and dtype.to_real())


def _normal(shape: Sequence[int], dtype: torch.dtype, **_: object) -> Tensor:
    if not dtype.is_complex:
        return torch.randn(shape, dtype=dtype)
    real, imag = (torch.randn(shape, dtype=dtype.to_real()) * 0.5**0.5 for _ in range(2))
    return torch.complex(real, imag)


_FORMULAS: Mapping[str, Callable[..., Any]] = {
    "_to_copy prims::convert_element_type": _cast,
    "copy": lambda target, source, _: source.to(target.dtype).expand(target.shape),
    "add.Tensor add.Scalar prims::add": _add,
    "sub.Tensor sub.Scalar prims::sub": _subtract,
    "rsub.Tensor rsub.Scalar": lambda z, w, alpha=1: _subtract(w, z, alpha),
    "mul.Tensor mul.Scalar prims::mul": _product(lambda x, y: x * y),
    "matmul mm bmm mv dot": _product(torch.matmul),
    "addmm": lambda bias, z, w, beta, alpha: z @ w * alpha + (bias * beta if beta else 0),
    "div.Tensor div.Scalar prims::div": _divide,
    "reciprocal": lambda z: _divide(1.0, z),
    "_conj conj conj_physical _conj_physical": _conjugate,
    "_neg_view": torch.neg,
    "abs prims::abs": _magnitude,
    "angle": lambda z: torch.atan2(z.imag, z.real),
    "sgn": lambda z: torch.where(z == 0, z, z / z.abs()),
    "polar": _polar,
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "log": lambda z: torch.complex(z.abs().log(), z.angle()),
    "sin": lambda z: torch.complex(z.real.sin() * z.imag.cosh(), z.real.cos() * z.imag.sinh()),
    "cos": lambda z: torch.complex(z.real.cos() * z.imag.cosh(), -z.real.sin() * z.imag.sinh()),
    "sqrt": _sqrt,
    "pow.Tensor_Scalar pow.Tensor_Tensor": _power,
    "eq.Tensor eq.Scalar": _equal,
    "ne.Tensor ne.Scalar": lambda z, w: ~_equal(z, w),
    "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
    "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
    "linalg_vector_norm": _norm,
    "randn": _normal,
    "randn_like": lambda z, dtype, **_: _normal(z.shape, dtype or z.dtype),
}

_FUNCTIONS = by_full_name(_FORMULAS)
_COMPLEX_LOWERINGS = by_full_name({**complex_parts.TABLE, **fourier.TABLE})
_PARTWISE_NAMES = frozenset(map(full_name, _PARTWISE.split()))
