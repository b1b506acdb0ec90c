"""A policy's rules as a table for PyTorch's tracers, which are stricter than Ingot's importer.

In those tracers a rule runs after functionalization, so it may not mutate. It may not emit `prims`.
And no lowering ends a chain of rules, so a rule that reaches its own operator must stop by itself.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from ingot import torch_compat
from ingot.errors import IngotError
from ingot.lower.arguments import BoundCall, leaves, map_leaves
from ingot.lower.lowering import DeclinedError, OpOverload
from ingot.lower.policy.policy import Policy
from ingot.lower.policy.pytorch import curated_rule, experimental_rule
from ingot.lower.rule import FaultyRuleError, Rule, cycle_start

aten, prims = torch.ops.aten, torch.ops.prims

_STACK: ContextVar[tuple[tuple[BoundCall, Rule], ...]] = ContextVar("stack", default=())
"""The calls whose rules are running, with shapes for tensors. Tracers offer no way to pass this."""
_IN_PRIM = ContextVar("in_prim", default=False)

_AS_ATEN: dict[OpOverload, Callable[..., Any]] = {
    prims.convert_element_type.default: lambda x, dtype: aten._to_copy.default(x, dtype=dtype),
    prims.view_of.default: aten.alias.default,
}
"""Direct ATen equivalents of prims that PyTorch converts in a roundabout way."""


class _MutationError(DeclinedError):
    """The rule mutated a tensor, so it must run again under functionalization."""


def table_of(
    policy: Policy, only: Sequence[OpOverload] = ()
) -> dict[OpOverload, Callable[..., Any]]:
    named = [x for x in policy.enabled if not isinstance(x, str)]
    table = {}
    for operator in only or (*torch_compat.aten_operators(), *named, *policy.user_rules):
        if not policy.is_disabled(operator) and (rules := _rules(policy, operator)):
            table[operator] = _entry(operator, rules)
    return table


def _rules(policy: Policy, operator: OpOverload) -> list[Rule]:
    own, rules = policy.user_rule(operator), policy.rules(operator)
    if torch_compat.mutates(operator) and not policy.experimental:
        return []
    if policy.lowering(operator) and not policy.is_enabled(operator):
        # Ingot's rule for a lowered operator only covers rare calls, unless it replaces PyTorch's.
        rules = rules if curated_rule(operator) or experimental_rule(operator) else []
    return [own, *rules] if own else rules


def _entry(operator: OpOverload, rules: Sequence[Rule]) -> Callable[..., Any]:
    is_composite = torch_compat.composite_kernel(operator) is not None

    def decompose(*args: Any, **kwargs: Any) -> Any:
        signature = BoundCall.bind(operator, args, kwargs).map(_describe)
        if _is_cycle(signature):
            return NotImplemented
        for rule in rules:
            # Keep a prim's ATen form, since these rules would only lead back to the prim.
            if _IN_PRIM.get() and rule.source != "user" and not is_composite:
                continue
            with _setting(_STACK, (*_STACK.get(), (signature, rule))):
                result = _attempt(rule, operator, args, kwargs)
            if result is not NotImplemented:
                return result
        return NotImplemented

    decompose.__name__ = decompose.__qualname__ = f"decompose_{operator.__name__}"
    return decompose


def _describe(leaf: object) -> str:
    return f"{leaf.dtype}{leaf.shape}" if isinstance(leaf, torch.Tensor) else repr(leaf)


def _is_cycle(signature: BoundCall) -> bool:
    """Whether a call is already being decomposed. A cycle of user rules alone is an error."""
    path = _STACK.get()
    calls = [call for call, _ in path]
    if (start := cycle_start(calls, signature)) is None:
        return False
    cycle = path[start:]
    if all(rule.source == "user" for _, rule in cycle):
        steps = " -> ".join(str(call.operator) for call in (*calls[start:], signature))
        raise FaultyRuleError(f"the decompositions form a cycle: {steps}; change one of them")
    return True


def _attempt(rule: Rule, operator: OpOverload, args: Any, kwargs: Any) -> Any:
    """Runs a rule. If it declines, the nodes that it traced are dead, and PyTorch drops them."""
    run = functools.partial(_run, rule, operator)
    try:
        try:
            return run(*args, **kwargs)
        except _MutationError:
            return torch_compat.functionalized(run)(*args, **kwargs)
    except FaultyRuleError as error:
        if len(_STACK.get()) == 1:
            raise IngotError(str(error)) from error
        raise
    except Exception:  # A tracer may raise anything. As in the importer, that means declining.
        return NotImplemented


def _run(rule: Rule, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    may_mutate = torch_compat.is_functionalizing() or torch_compat.mutates(operator)

    def intercept(inner: Any, args: Any, kwargs: Any) -> Any:
        if inner.namespace == "prims":
            with _setting(_IN_PRIM, True), torch_compat.intercepted(intercept):
                return (_AS_ATEN.get(inner) or torch_compat.as_aten(inner))(*args, **kwargs)
        if inner.namespace not in ("aten", "prim") and rule.source != "user":
            raise DeclinedError(f"{inner} is not of ATen")
        if torch_compat.mutates(inner) and not may_mutate:
            raise _MutationError
        return inner(*args, **kwargs)

    with torch_compat.intercepted(intercept):
        if rule.source == "pytorch":
            return rule.function(*args, **kwargs)
        return _run_own(rule, BoundCall.bind(operator, args, kwargs))


def _run_own(rule: Rule, call: BoundCall) -> Any:
    """Runs a rule of Ingot's or the user's, which need not handle devices, strides or defaults."""
    tensors = [x for x in leaves(call.arguments) if isinstance(x, torch.Tensor)]
    gpus = [x.device for x in tensors if x.device.type != "cpu"]
    with gpus[0] if gpus else contextlib.nullcontext():
        result = call.with_lists().apply(rule.function)
    if torch_compat.returns_view(call.operator) or not all(x.is_contiguous() for x in tensors):
        return result
    # The graph may go on to take a view that only a contiguous result allows.
    dense = map_leaves(lambda x: x.contiguous() if isinstance(x, torch.Tensor) else x, result)
    return list(dense) if isinstance(result, list) else dense


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
