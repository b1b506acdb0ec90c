"""An operator that is a C expression of one element. It fuses like any pointwise function."""

import functools
import hashlib
from typing import Any

import torch

from ingot.backends.c import syntax
from ingot.custom_ops import eager
from ingot.custom_ops.definitions import OperatorSpec
from ingot.custom_ops.functions import check_operand
from ingot.custom_ops.kernels import GpuKernel, one_thread_each, parameter_type
from ingot.custom_ops.signature import AcceptedDtypes, CSignature, Slot
from ingot.errors import IngotError
from ingot.ir.custom import Export
from ingot.ir.dtypes import FLOATS, DType
from ingot.ir.functions import Function
from ingot.ir.graph import Value
from ingot.ir.primitives import Pointwise
from ingot.lower.devices import gpu_among
from ingot.lower.lowering import Context, RefusedError
from ingot.lower.ops.common import operand
from ingot.lower.ops.terms import compute_dtype
from ingot.lower.tensors import dtype_of, torch_dtype

_COST = 16
"""The true cost is unknown. This is that of `exp`, so that fusion does not recompute it often."""
_REAL = ("Float", "Number")
_FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Expression:
    """An expression operator. Its tensors broadcast and promote to the result's shape and dtype."""

    def __init__(self, name: str, signature: CSignature, spec: OperatorSpec) -> None:
        accepted = AcceptedDtypes(spec.dtypes, signature, _FLOAT_DTYPES)
        text, site = spec.expression, spec.site
        slots = signature.arguments
        kinds = ("Tensor", "Int", "SymInt", "Bool", *_REAL)
        plain = all(x.kind in kinds and not (x.is_list or x.is_optional) for x in slots)
        is_pointwise = [x.kind for x in signature.results] == ["Tensor"] and not signature.mutates
        if not (plain and is_pointwise and any(x.kind == "Tensor" for x in slots)):
            raise IngotError(
                "an expression takes tensors and numbers, and gives one tensor; else use `c`"
            )
        if not isinstance(text, str) or not text.strip():
            raise IngotError(f"expression is {text!r}; give C such as 'x > 0 ? x : slope * x'")
        self._name, self._signature, self._accepted = name, signature, accepted
        self._text, self._site = text, site
        digest = hashlib.sha256(ascii((name, slots, text)).encode()).hexdigest()
        self._symbol = f"ig_{syntax.identifier(name)}_{digest[:8]}"
        self._native = functools.cache(self._compile)
        self._function = functools.cache(self._ir_function)
        self._kernel = functools.cache(self._for_gpu)

    def _definition(self, dtype: DType) -> str:
        slots, kind = self._signature.arguments, syntax.value_type(dtype)
        types = (kind if _is_element(x, dtype) else syntax.value_type(x.dtype) for x in slots)
        parameters = ", ".join(f"{t} {x.name}" for t, x in zip(types, slots, strict=True))
        unused = ", ".join(f"(void){slot.name}" for slot in slots)
        head = f"static inline {kind} {self._symbol}_{dtype}({parameters})"
        return f"{self._site.directive}{head} {{ return {unused}, ({self._text}\n); }}\n"

    def fake(self, *values: Any) -> list[torch.Tensor]:
        tensors = []
        for slot, tensor in self._signature.tensors(values):
            self._accepted.check(self._name, slot, tensor.dtype)
            tensors.append(tensor)
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
        shape = torch.broadcast_shapes(*(x.shape for x in tensors))  # type: ignore[no-untyped-call]
        return [tensors[0].new_empty(shape, dtype=dtype, device=gpu_among(tensors))]

    def run(self, *values: Any) -> list[torch.Tensor]:
        (result,) = self.fake(*values)
        wide = compute_dtype(dtype_of(result.dtype))
        output = result.to(torch_dtype(wide))
        operands = [
            x.to(result.dtype).to(output.dtype).expand(result.shape) if torch.is_tensor(x) else x
            for x in values
        ]
        if device := gpu_among([result]):
            operands = [x.to(device) if torch.is_tensor(x) else x for x in operands]
            self._kernel(wide).launch([*operands, output], *one_thread_each(output))
        else:
            self._native(wide)([*operands, output])
        return [output.to(result.dtype)]

    def _compile(self, dtype: DType) -> eager.NativeFunction:
        slots, kind = self._signature.arguments, syntax.memory_type(dtype)

        def element(at: int) -> str:
            return f"(({kind} *)((ingot_tensor *)arguments[{at}].items)->data)[i]"

        operands = (
            element(at) if slot.kind == "Tensor" else next(slot.c_parameters(f"arguments[{at}]"))[1]
            for at, slot in enumerate(slots)
        )
        loop = [
            "(void)error;",
            f"const int64_t count = ingot_count(arguments[{len(slots)}].items);",
            "for (int64_t i = 0; i < count; i++)",
            f"  {element(len(slots))} = {self._symbol}_{dtype}({', '.join(operands)});",
            "return 0;",
        ]
        head = "int IG_LINK_NAME(elements)(const ig_argument *arguments, ingot_error *error)"
        includes = '#include <math.h>\n#include "custom.h"\n#include "ingot.h"\n'
        text = includes + self._definition(dtype) + syntax.function(head, loop)
        export = Export(self._name, "elements", "expression.c", text)
        return eager.NativeFunction(export, slots + self._signature.results)

    def _for_gpu(self, dtype: DType) -> GpuKernel:
        slots = self._signature.arguments + self._signature.results
        kind = syntax.memory_type(dtype)
        parameters = ", ".join(f"{parameter_type(x)} a{at}" for at, x in enumerate(slots))
        *operands, result = (
            f"(({kind} *)a{at}.data)[i]" if slot.kind == "Tensor" else f"a{at}"
            for at, slot in enumerate(slots)
        )
        lines = [
            "const int64_t i = ingot_thread();",
            f"if (i < ingot_count(&a{len(operands)}))",
            f"  {result} = {self._symbol}_{dtype}({', '.join(operands)});",
        ]
        kernel = syntax.function(f"__global__ void elements({parameters})", lines)
        text = self._definition(dtype) + kernel
        return GpuKernel(self._name, "elements", self._signature, text, self._site)

    def lower(self, context: Context, *args: Any, **kwargs: Any) -> Value:
        values, builder, result = [*args, *kwargs.values()], context.builder, context.result
        wide, operands, templates = compute_dtype(result.dtype), list[Value](), list[str]()
        for slot, value in zip(self._signature.arguments, values, strict=True):
            if slot.kind == "Tensor":
                check_operand(self._name, self._accepted, slot, value)
            if _is_element(slot, wide):
                templates.append(f"{{{len(operands)}}}")
                term = operand(context, value, None if slot.kind == "Tensor" else wide)
                operands.append(builder.broadcast(term.value, result.shape))
            elif isinstance(value, int | float):
                templates.append(syntax.literal(value, slot.dtype))
            else:
                raise RefusedError(f"'{slot.name}' varies from call to call; declare it a float")
        function = self._function(wide, len(operands), ", ".join(templates))
        return builder.cast(builder.apply(Pointwise(function), *operands), result.dtype)

    def functions(self) -> list[Function]:
        """Lists the IR functions that calls can use, or none if they would embed an integer."""
        slots = self._signature.arguments
        accepted = (x for slot in slots if slot.kind == "Tensor" for x in self._accepted.of(slot))
        templates = ", ".join(f"{{{at}}}" for at in range(len(slots)))
        return [
            self._function(dtype, len(slots), templates)
            for dtype in set(map(compute_dtype, accepted))
            if all(_is_element(slot, dtype) for slot in slots)
        ]

    def _ir_function(self, dtype: DType, arity: int, operands: str) -> Function:
        call = f"{self._symbol}_{dtype}({operands})"
        scalar, definition = {frozenset({dtype}): call}, self._definition(dtype)
        return Function(call, arity, scalar, {}, None, _COST, definition=definition)


def _is_element(slot: Slot, dtype: DType) -> bool:
    """Whether an argument has the elements' dtype. A float does, to avoid computing in double."""
    return slot.kind == "Tensor" or (slot.kind in _REAL and dtype in FLOATS)
