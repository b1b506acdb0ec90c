"""An operator that is a C function: how eager calls it, and how it is lowered."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from ingot.custom_ops import eager
from ingot.custom_ops.results import ResultAllocator
from ingot.custom_ops.signature import AcceptedDtypes, CSignature, Slot
from ingot.errors import InputError
from ingot.ir.custom import Argument, Custom, Element, Export, Numbers, Parameter, Tensors
from ingot.ir.dtypes import MAX_RANK, DType
from ingot.ir.graph import TensorType, Value
from ingot.lower.lowering import Context, Lowered, RefusedError, RuntimeNumber
from ingot.lower.tensors import torch_dtype

_NUMBER = TensorType(DType.int64, ())


class CFunction:
    def __init__(
        self,
        name: str,
        signature: CSignature,
        export: Callable[[], Export],
        results: ResultAllocator,
    ) -> None:
        """`export` is called lazily, so that all of a library's definitions share one unit."""
        self._name, self._signature, self._accepted = name, signature, results.accepted
        self._export, self._results, self.fake = export, results, results.fake
        self.is_ordered = signature.is_ordered

    @cached_property
    def _native(self) -> eager.NativeFunction:
        signature = self._signature
        return eager.NativeFunction(self._export(), signature.arguments + signature.results)

    def export(self) -> Export:
        signature = self._signature
        slots = [(x, False) for x in signature.arguments] + [(x, True) for x in signature.results]
        return replace(self._export(), parameters=tuple(self._parameter(*each) for each in slots))

    def _parameter(self, slot: Slot, is_result: bool) -> Parameter:
        flags = slot.is_list, slot.is_optional, slot.is_written
        if slot.kind == "Tensor":
            dtypes = frozenset(DType) if is_result else self._accepted.of(slot)
            return Parameter("tensor", dtypes, *flags, is_result and not self._results.shape)
        if slot.kind == "Object":
            owner = slot.python_class._kind.export()
            return Parameter("instance", is_optional=slot.is_optional, owner=owner)
        if slot.kind == "String":
            return Parameter("string", is_optional=slot.is_optional)
        return Parameter("number", frozenset({slot.dtype}), *flags)

    def run(self, *values: Any) -> list[Any]:
        slots, tensors = self._signature.results, iter(self._results.empty(values))
        number = partial(torch.zeros, (), dtype=torch.int64, device="cpu")
        results = [next(tensors) if slot.kind == "Tensor" else number() for slot in slots]
        self._native([*values, *results])
        pairs = zip(slots, results, strict=True)
        return [result if slot.kind == "Tensor" else result.item() for slot, result in pairs]

    def lower(self, context: Context, *args: Any, **kwargs: Any) -> Lowered:
        """Returns the results, or None if there are none, and then the mutated tensors."""
        signature, values = self._signature, [*args, *kwargs.values()]
        for slot, tensor in signature.tensors(values):
            check_operand(self._name, self._accepted, slot, tensor)
        types = [kind or _NUMBER for kind in context.results[: len(signature.results)]]
        call = _Call(context, types, _operand_count(signature, values))
        arguments = list(map(call.argument, signature.arguments, values))
        for at, slot in enumerate(signature.results, len(call.inputs)):
            arguments.append(Tensors((at,)) if slot.kind == "Tensor" else Element(at))
        if any(len(x.shape) > MAX_RANK or type(x) is not TensorType for x in types):
            raise RefusedError(f"C gives only real tensors of up to {MAX_RANK} axes")
        op = Custom(
            self.export(), tuple(arguments), tuple(types), tuple(call.copies), self.is_ordered
        )
        outputs = iter(context.builder.emit(op, *call.inputs))
        results: list[Lowered] = [
            next(outputs) if slot.kind == "Tensor" else RuntimeNumber(next(outputs))
            for slot in signature.results
        ]
        written = (
            x for slot, x in zip(signature.arguments, values, strict=True) if slot.is_written
        )
        return [*(results or [None]), *(_new_values(each, outputs) for each in written)]


def check_operand(name: str, accepted: AcceptedDtypes, slot: Slot, tensor: object) -> None:
    if not isinstance(tensor, Value) or tensor.rank > MAX_RANK:
        raise RefusedError(f"C takes '{slot.name}' only as a real tensor of up to {MAX_RANK} axes")
    try:
        accepted.check(name, slot, torch_dtype(tensor.dtype))
    except InputError as error:
        raise RefusedError(str(error)) from None


def _new_values(old: Any, outputs: Any) -> Any:
    if isinstance(old, tuple):
        return [next(outputs) for _ in old]
    return None if old is None else next(outputs)


def _operand_count(signature: CSignature, values: Sequence[Any]) -> int:
    single = sum(isinstance(x, Value | RuntimeNumber) for x in values)
    listed = (x for slot, x in signature.tensors(values) if slot.is_list)
    return single + len(list(listed))


class _Call:
    """Collects the inputs of a `Custom` node, and adds an output for each mutated input."""

    def __init__(self, context: Context, types: list[TensorType], input_count: int) -> None:
        self.inputs: list[Value] = []
        self.copies: list[tuple[int, int]] = []
        self._context, self._types, self._input_count = context, types, input_count

    def argument(self, slot: Slot, value: Any) -> Argument:
        if value is None or slot.kind == "String":
            return value  # type: ignore[no-any-return]
        items = value if slot.is_list else (value,)
        if slot.kind == "Tensor":
            return Tensors(tuple(self._operand(x, slot.is_written) for x in items))
        if slot.kind == "Object":
            return Element(self._operand(value))
        if isinstance(value, RuntimeNumber):
            return Element(self._operand(self._context.tensor(value, slot.dtype)))
        if any(isinstance(x, RuntimeNumber) for x in items):
            raise RefusedError(f"'{slot.name}' holds numbers that depend on data; pass a tensor")
        return Numbers(slot.dtype, tuple(x.value if isinstance(x, DType) else x for x in items))

    def _operand(self, value: Value, is_written: bool = False) -> int:
        self.inputs.append(value)
        if not is_written:
            return len(self.inputs) - 1
        self.copies.append((len(self.inputs) - 1, len(self._types)))
        self._types.append(value.type)
        return self._input_count + len(self._types) - 1
