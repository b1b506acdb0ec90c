"""Registers a schema as a PyTorch operator, with its eager kernel, fake kernel and gradient."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.custom_ops.signature import written_arguments
from ingot.errors import IngotError, InputError
from ingot.lower.arguments import leaves
from ingot.lower.devices import gpu_among
from ingot.lower.lowering import OpOverload

Kernel: TypeAlias = Callable[..., Sequence[Any]]
"""Takes every argument by position, and gives a list of the results."""


def bound(schema: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns all the arguments of a call in the schema's order, with defaults filled in."""
    rest = schema.arguments[len(args) :]
    unknown = kwargs.keys() - {argument.name for argument in rest}
    missing = [x.name for x in rest if x.name not in kwargs and not x.has_default_value()]
    if unknown or missing or len(args) > len(schema.arguments):
        raise TypeError(f"the arguments do not fit {schema}")
    return [*args, *(kwargs.get(x.name, x.default_value) for x in rest)]


def by_device(name: str, on_cpu: Kernel | None, on_gpu: Kernel | None) -> Kernel:
    def run(*values: Any) -> Sequence[Any]:
        is_on_gpu = gpu_among(leaves(values)) is not None
        if kernel := on_gpu if is_on_gpu else on_cpu:
            return kernel(*values)
        device, keyword = ("a GPU", "cuda") if is_on_gpu else ("the CPU", "c")
        raise InputError(
            f"{name} has no implementation for {device}; move its tensors, or give it `{keyword}`"
        )

    return run


def register(
    name: str, text: str, run: Kernel, fake: Kernel, backward: Callable[..., Any] | None
) -> OpOverload:
    """Defines the operator `name`. `text` is its schema from the opening parenthesis on."""
    schema = torch_compat.parse_schema(name + text)

    def adapted(kernel: Kernel) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            results = tuple(kernel(*bound(schema, args, kwargs)))
            return results[0] if len(results) == 1 else results or None

        return call

    written = written_arguments(schema)
    operator = torch.library.custom_op(name, adapted(run), mutates_args=written, schema=text)
    operator.register_fake(adapted(fake))
    if backward:
        formula = _autograd_formula(name, backward)
        operator.register_autograd(formula, setup_context=_context_setup(schema))
    return torch_compat.overload_of(operator)


def _context_setup(schema: Any) -> Callable[..., None]:
    def save(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        values = bound(schema, inputs, keyword_only_inputs or {})
        ctx.save_for_backward(*(x for x in leaves(values) if isinstance(x, Tensor)))
        ctx.values = _with_tensors(values, lambda: Tensor)
        ctx.is_tensor = ["Tensor" in torch_compat.type_name(x.real_type) for x in schema.arguments]
        ctx.positional = len(inputs)

    return save


def _with_tensors(value: Any, tensor: Callable[[], Any]) -> Any:
    """Replaces each tensor, or the class `Tensor` as its placeholder, by a result of `tensor`."""
    if isinstance(value, list | tuple):
        return [_with_tensors(item, tensor) for item in value]
    return tensor() if isinstance(value, Tensor) or value is Tensor else value


def _autograd_formula(name: str, backward: Callable[..., Any]) -> Callable[..., Any]:
    def gradients(ctx: Any, *result_gradients: Any) -> tuple[Any, ...]:
        values = _with_tensors(ctx.values, iter(ctx.saved_tensors).__next__)
        found, count = backward(*result_gradients, *values), sum(ctx.is_tensor)
        # A lone list is the gradient of a list of tensors.
        is_several = isinstance(found, tuple) or (isinstance(found, list) and count > 1)
        listed = list(found) if is_several else [found]
        if len(listed) != count:
            raise IngotError(
                f"the backward of {name} gave {len(listed)} gradients; "
                f"give one for each of its {count} tensor arguments, or None in its place"
            )
        given = iter(listed)
        pairs = zip(ctx.is_tensor, values[: ctx.positional], strict=False)
        return tuple(next(given) if is_tensor else _no_gradient(x) for is_tensor, x in pairs)

    return gradients


def _no_gradient(value: Any) -> Any:
    return [] if isinstance(value, list) and not value else None


class Decomposed:
    """The eager kernel, fake kernel and gradient of an operator that has a decomposition."""

    def __init__(self, schema: Any, function: Callable[..., Any]) -> None:
        self._schema, self._function = schema, function
        try:
            self._call([None] * len(schema.arguments), inspect.signature(function).bind)
        except ValueError:  # A built-in function may have no signature.
            pass
        except TypeError as error:
            raise IngotError(f"its decomposition must take every argument: {error}") from None

    def _call(self, values: Sequence[Any], function: Callable[..., Any] | None = None) -> Any:
        pairs = list(zip(self._schema.arguments, values, strict=True))
        keywords = {argument.name: x for argument, x in pairs if argument.kwarg_only}
        positional = (x for argument, x in pairs if not argument.kwarg_only)
        return (function or self._function)(*positional, **keywords)

    def run(self, *values: Any) -> list[Any]:
        """Runs the decomposition, and copies its results: they must be dense, and alias nothing."""

        def copied(result: Any) -> Any:
            if isinstance(result, list | tuple):
                return list(map(copied, result))
            dense = torch.contiguous_format
            return result.clone(memory_format=dense) if isinstance(result, Tensor) else result

        results = copied(self._call(values))
        return results if len(self._schema.returns) > 1 else [results]

    fake = run

    def backward(self, *given: Any) -> tuple[Any, ...]:
        count = len(self._schema.returns)
        vectors, values = leaves(given[:count]), given[count:]
        tensors = [x for x in leaves(values) if isinstance(x, Tensor)]

        def real_results(*real: Tensor) -> list[Tensor]:
            remaining = iter(real)
            mixed = (next(remaining) if x.is_floating_point() else x for x in tensors)
            results = leaves(self._call(_with_tensors(values, mixed.__next__)))
            return [x for x in results if x.is_floating_point()]

        product = torch.func.vjp(real_results, *(x for x in tensors if x.is_floating_point()))[1]
        found = iter(product([x for x in vectors if x is not None and x.is_floating_point()]))
        each = (next(found) if x.is_floating_point() else None for x in tensors)
        pairs = zip(self._schema.arguments, _with_tensors(values, each.__next__), strict=True)
        return tuple(x for a, x in pairs if "Tensor" in torch_compat.type_name(a.real_type))
