"""Finds what native code calls, by running it on invented samples without data.

A composite operator in C++ cannot be read, and neither can a formula of autograd. So one argument
of a valid call is changed at a time, and a change that reaches new operators is changed further.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

from ingot import torch_compat
from ingot.artifacts.operators.dependencies.callees import Callees
from ingot.artifacts.operators.dependencies.variations import variations
from ingot.lower.arguments import BoundCall, leaves
from ingot.lower.lowering import OpOverload
from ingot.lower.policy.forms import functional_forms
from ingot.tools.coverage.samples import candidates, likeliest, with_tensors

Run: TypeAlias = Callable[[BoundCall], object]
"""Gives `NotImplemented`, or raises, if the call is not valid."""

_MOST_VARIATIONS = 150


def explore(operator: OpOverload, run: Run, may_try: Callable[[str], bool]) -> Callees | None:
    """None if no valid call was found. `may_try` is asked before each, with its text."""
    found: Callees | None = None
    tracer, tried, promising = torch_compat.Tracer(), set[str](), list[BoundCall]()

    def attempt(call: BoundCall) -> bool:
        nonlocal found
        if (text := repr(call)) in tried or not may_try(text):
            return False
        tried.add(text)
        if (seen := _record(tracer, call, run)) is None:
            return False
        if found is None or not seen.operators <= found.operators:
            promising.append(call)
        found = seen | (found or Callees())
        return True

    def varied() -> Iterator[BoundCall]:
        while promising:
            yield from variations(promising.pop(0))

    for call in likeliest(operator):
        attempt(call)
    if found is None:
        any(map(attempt, candidates(operator)))
    for call in itertools.islice(varied(), _MOST_VARIATIONS):
        attempt(call)
    return found


def _record(tracer: torch_compat.Tracer, sample: BoundCall, run: Run) -> Callees | None:
    operators, dtypes = set[OpOverload](), set[torch.dtype]()

    def handle(operator: Any, args: Any, kwargs: Any) -> Any:
        results = operator(*args, **kwargs)
        if isinstance(operator, OpOverload) and operator.namespace != "prim":
            operators.add(operator)
            dtypes.update(x.dtype for x in leaves(results) if isinstance(x, torch.Tensor))
        return results

    def recorded(call: BoundCall) -> object:
        with torch_compat.intercepted(handle):
            return run(call)

    call = with_tensors(sample, tracer)
    try:
        if tracer.call(recorded, [call]) is NotImplemented:
            return None
    except Exception as error:
        # A call that needs data, or a kernel that needs data, gets no further in the importer.
        read_data = any(torch.Tag.data_dependent_output in x.tags for x in operators)
        if not read_data and not torch_compat.needed_data(error):
            return None
    given = {getattr(x, "dtype", x) for x in leaves(sample.arguments)}
    forms = (form for x in operators for form in functional_forms(x))
    return Callees(frozenset(forms), frozenset(dtypes - given))


def differentiate(call: BoundCall) -> bool:
    """Runs the operator as autograd opens it, and then each of the formulas that it recorded."""
    tensors = (x for x in leaves(call.arguments) if isinstance(x, torch.Tensor))
    inexact = [x for x in tensors if x.is_floating_point() or x.is_complex()]
    try:
        _backward(call, inexact)
    except Exception:
        # Some arguments must not ask for a gradient.
        call.apply(call.operator)
        for tensor in inexact:
            for other in inexact:
                other.requires_grad_(False)
            with contextlib.suppress(Exception):
                _backward(call, [tensor])
    return True


def _backward(call: BoundCall, wanted: list[torch.Tensor]) -> None:
    for tensor in wanted:
        tensor.requires_grad_()
    with torch.enable_grad():
        results = leaves(call.apply(call.operator))
    pending = [x.grad_fn for x in results if isinstance(x, torch.Tensor) and x.grad_fn]
    seen = set(pending)
    # Autograd's engine refuses to run after a fork on a machine with a GPU, so this walks itself.
    while pending:
        node = pending.pop()
        if node.next_functions:
            torch_compat.run_formula(node)
        earlier = {x for x, _ in node.next_functions if x} - seen
        seen |= earlier
        pending += earlier
