"""Guards a result that feeds others. A call is one node, so autograd does not see those edges."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from ingot import torch_compat
from ingot._jit.backward import add_hook
from ingot.errors import UnsupportedError

_UNSEEN = (
    "a result of a jitted function {}, but the gradient of another passes it unseen; "
    "jit the parts before and after it separately"
)


def guarding_inner_results(
    run: Callable[..., Sequence[Any]],
    feeding: Mapping[int, Set[int]],
    interface: torch_compat.TracedInterface,
) -> Callable[..., Sequence[Any]]:
    """`feeding` has the results that each of them feeds."""
    # The cotangent of a view goes to its base, which comes after the results.
    bases = [at for at in interface.roots if at >= interface.count]
    fed = [
        [
            len(interface.mutated) + at
            for at in (*others, *(bases if others - {*interface.roots} else ()))
        ]
        for others in feeding.values()
    ]

    def check(watched: Sequence[tuple[Any, Any]], _: object, cotangents: Sequence[Any]) -> None:
        for (hooks, result), others in zip(watched, fed, strict=True):
            is_watched = len(hooks) > 1 or getattr(result(), "retains_grad", False)
            if is_watched and any(cotangents[at] is not None for at in others):
                raise UnsupportedError(_UNSEEN.format("has a hook or retain_grad"))

    def call(*inputs: Any) -> Sequence[Any]:
        results, watched = run(*inputs), []
        for at, others in zip(feeding, fed, strict=True):
            result = weakref.ref(inner := results[at])
            first = functools.partial(_require_no_gradient_by, result, others)
            watched.append((torch_compat.future_hooks(inner, first), result))
        add_hook(torch_compat.compiled_node(inner), functools.partial(check, watched))
        return results

    return call


def _require_no_gradient_by(result: Callable[[], Any], fed: Sequence[int], _: object) -> None:
    for roots, wanted in torch_compat.backward_passes():
        if any(x is result() for x in wanted):
            node = torch_compat.compiled_node(result())
            if any(x is node and at in fed for x, at in torch_compat.edges_behind(roots)):
                raise UnsupportedError(_UNSEEN.format("is differentiated by"))
