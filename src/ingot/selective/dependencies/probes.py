"""Finds what native code calls, by running it on invented samples without data.

A composite operator in C++ cannot be read, and neither can a formula of autograd. So one argument
of a valid call is changed at a time, and a change that reaches new operators is changed further.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ingot.decompose.forms import functional_forms
from ingot.decompose.samples import Operand, samples
from ingot.decompose.variations import seeds, variations
from ingot.frontend import torch_private
from ingot.frontend.arguments import Call, leaves
from ingot.frontend.lowering import OpOverload
from ingot.selective.dependencies.callees import Callees

_MOST_CALLS = 150


class Prober:
    def __init__(self) -> None:
        self._tracer = torch_private.Tracer()

    def rule(self, operator: OpOverload, function: Callable[..., Any]) -> Callees | None:
        """None if no valid call of it was found."""

        def run(call: Call) -> bool:
            return call.apply(function) is not NotImplemented

        return self._explore(operator, run)

    def gradient(self, operator: OpOverload) -> Callees | None:
        """What autograd calls for it, forward and backward."""
        return self._explore(operator, _differentiate)

    def _explore(self, operator: OpOverload, run: Callable[[Call], bool]) -> Callees | None:
        found, tried, pending = None, set[str](), list[Call]()

        def attempt(call: Call) -> bool:
            """Whether it is valid."""
            nonlocal found
            if repr(call) in tried:
                return False
            tried.add(repr(call))
            if (seen := self._record(call, run)) is None:
                return False
            if found is None or not seen.operators <= found.operators:
                pending.append(call)
            found = seen | (found or Callees())
            return True

        def search() -> None:
            for call in seeds(operator):
                attempt(call)
            if found is None:
                any(map(attempt, itertools.islice(samples(operator), 12)))
            for call in itertools.islice(_all_variations(pending), _MOST_CALLS):
                attempt(call)

        torch_private.with_python_warnings(search)
        return found

    def _record(self, sample: Call, run: Callable[[Call], bool]) -> Callees | None:
        operators, dtypes = set[OpOverload](), set[torch.dtype]()

        def handle(operator: Any, args: Any, kwargs: Any) -> Any:
            results = operator(*args, **kwargs)
            if isinstance(operator, OpOverload) and operator.namespace != "prim":
                operators.add(operator)
                dtypes.update(x.dtype for x in leaves(results) if isinstance(x, torch.Tensor))
            return results

        def recorded(call: Call) -> bool:
            with torch_private.intercepted(handle):
                return run(call)

        def tensor(leaf: object) -> object:
            return (
                self._tracer.tensor(leaf.shape, leaf.dtype) if isinstance(leaf, Operand) else leaf
            )

        try:
            if not self._tracer.call(recorded, [sample.map(tensor)]):
                return None
        except Exception:
            return None
        given = {getattr(x, "dtype", x) for x in leaves(sample.arguments)}
        forms = (form for x in operators for form in functional_forms(x))
        return Callees(frozenset(forms), frozenset(dtypes - given))


def _all_variations(pending: list[Call]) -> Iterator[Call]:
    while pending:
        yield from variations(pending.pop(0))


def _differentiate(call: Call) -> bool:
    tensors = [x for x in leaves(call.arguments) if isinstance(x, torch.Tensor)]
    inexact = [x for x in tensors if x.is_floating_point() or x.is_complex()]
    try:
        _backward(call, inexact)
    except Exception:
        # Some arguments have no gradient, and some operators have none at all.
        call.map(lambda x: x.detach() if isinstance(x, torch.Tensor) else x).apply(call.operator)
        for tensor in inexact:
            for other in inexact:
                other.requires_grad_(False)
            with contextlib.suppress(Exception):
                _backward(call, [tensor])
    return True


def _backward(call: Call, wanted: list[torch.Tensor]) -> None:
    for tensor in wanted:
        tensor.requires_grad_()
    with torch.enable_grad():
        results = leaves(call.apply(call.operator))
    if roots := [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]:
        torch.autograd.grad(roots, wanted, list(map(torch.empty_like, roots)), allow_unused=True)
