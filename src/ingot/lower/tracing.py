"""Traces a decomposition rule into an FX graph, once for each signature that it is called with."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from ingot import torch_compat
from ingot.ir import sizes
from ingot.ir.graph import Value
from ingot.ir.program import Condition
from ingot.ir.sizes import Atom, Expr, Size, Symbol
from ingot.lower.arguments import BoundCall, leaves
from ingot.lower.complex_values import Complex
from ingot.lower.diagnostics import first_line
from ingot.lower.lowering import DeclinedError, RefusedError, RuntimeNumber
from ingot.lower.rule import Rule
from ingot.lower.symbolic import SizeTable
from ingot.lower.tensors import torch_dtype


@dataclass(frozen=True)
class Trace:
    """A graph that takes the `operands` of a call. It is valid where its conditions hold."""

    module: GraphModule
    sizes: SizeTable
    conditions: tuple[Condition, ...]
    claims_on_data: tuple[Any, ...]
    """What it assumed of unbacked symbols, in sympy. Some get their sizes only in an import."""


def operands(call: BoundCall) -> list[Any]:
    return [leaf for leaf in leaves(call.arguments) if is_operand(leaf)]


def signature(call: BoundCall) -> BoundCall:
    """Replaces a call's operands by their types, to make a key for its trace."""
    return call.map(_signature)


class RuleTracer:
    def __init__(self, examples: Mapping[Symbol, int]) -> None:
        """Where a rule branches on a size, it takes the branch of the sizes in `examples`."""
        self._examples = examples
        self._traces: dict[Hashable, Trace | DeclinedError] = {}

    def trace(self, rule: Rule, call: BoundCall) -> Trace:
        key = rule, signature(call)
        if key not in self._traces:
            try:
                self._traces[key] = _trace(rule, call, self._examples)
            except DeclinedError as declined:
                self._traces[key] = declined
        found = self._traces[key]
        if isinstance(found, DeclinedError):
            raise found
        return found

    def trace_function(self, function: Callable[..., Any], given: Sequence[Any]) -> Trace:
        return trace_function(function, given, self._examples, whole=False)


def is_operand(leaf: object) -> bool:
    return isinstance(leaf, Value | Complex | Expr | RuntimeNumber)


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, RuntimeNumber):
        return leaf.value.dtype
    if isinstance(leaf, Value | Complex):
        return leaf.type
    return leaf if isinstance(leaf, Expr) else repr(leaf)  # As text, 1, 1.0 and True all differ.


def _on_cpu(leaf: Any) -> Any:
    """Replaces a device by the CPU, where the fake tensors are, since Values have no device."""
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf


def _trace(rule: Rule, call: BoundCall, examples: Mapping[Symbol, int]) -> Trace:
    function = rule.function
    if rule.source == "pytorch":
        function = functools.partial(torch_compat.as_operator, call.operator, function)

    def run(*inputs: Any) -> Any:
        remaining = iter(inputs)
        filled = call.map(lambda x: next(remaining) if is_operand(x) else _on_cpu(x))
        result = filled.with_lists().apply(function)
        if result is NotImplemented:
            raise DeclinedError("")
        return leaves(result)

    # PyTorch's rules are written for a tracer that decomposes composite operators.
    return trace_function(run, operands(call), examples, whole=rule.source != "pytorch")


def trace_function(
    function: Callable[..., Any], given: Sequence[Any], examples: Mapping[Symbol, int], whole: bool
) -> Trace:
    """Traces a function on fake operands. With `whole`, composite operators are not decomposed."""
    tracer, table = torch_compat.Tracer(), SizeTable()
    symbols: dict[Atom, torch.SymInt] = {}

    def symbol(atom: Atom) -> torch.SymInt:
        if atom not in symbols:
            if sizes.from_data(atom):
                symbols[atom] = tracer.unknown_size(is_signed=atom.bounds[0] < 0)
            else:
                example = sizes.evaluate(atom, examples.__getitem__)
                symbols[atom] = tracer.size(f"size{len(symbols)}", example)
            table.define(torch_compat.expression(symbols[atom]), atom)
        return symbols[atom]

    def symbolic(size: Size) -> Any:
        total: Any = 0
        for monomial, coefficient in sizes.terms(size).items():
            term: Any = coefficient
            for atom in monomial:
                term = term * symbol(atom)
            total = total + term
        return total

    def fake(operand: Value | Complex | Expr | RuntimeNumber) -> Any:
        if isinstance(operand, RuntimeNumber):
            return tracer.unknown(torch_dtype(operand.value.dtype))
        if isinstance(operand, Expr):
            return symbolic(operand)
        shape, dtype = list(map(symbolic, operand.type.shape)), torch_dtype(operand.type.dtype)
        return tracer.tensor(shape, dtype.to_complex() if isinstance(operand, Complex) else dtype)

    try:
        with torch_compat.answering_about_data_sizes():
            module = tracer.trace(function, list(map(fake, given)), whole)
    except (DeclinedError, RefusedError):
        raise
    except Exception as error:  # PyTorch's tracer and its rules may raise anything.
        raise DeclinedError(f"its decomposition cannot be traced: {first_line(error)}") from error
    for atom, size in symbols.items():
        if torch_compat.expression(size).is_number and not sizes.from_data(atom):
            raise DeclinedError(f"it needs a static size in place of {atom}; make that axis static")
    conditions = tuple(map(table.condition, tracer.assumptions()))
    return Trace(module, table, conditions, tuple(tracer.claims_on_data()))
