"""`ingot.jit` and `ingot.synchronize`. They import PyTorch only when they are used."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ingot.errors import IngotError
from ingot.options import JitOptions

_DEFAULT_STRATEGY = (("static", 2), ("dynamic", 10))
_MAX_SPECIALIZATIONS = 10_000


def jit(
    function_or_module: Callable[..., Any] | None = None,
    *,
    strategy: Iterable[tuple[str, int]] | Mapping[str, int] | None = None,
    **options: Any,
) -> Any:
    """Returns a callable that compiles itself for the calls that it sees. It is also a decorator.

    Weights stay live and get their gradients. `strategy` lists how many specializations of each
    kind to make, in order; the default is `[("static", 2), ("dynamic", 10)]`.
    """
    kinds = _kinds(_DEFAULT_STRATEGY if strategy is None else strategy)
    parsed = JitOptions.for_live_weights(options)
    if function_or_module is None:
        return functools.partial(jit, strategy=[(kind, 1) for kind in kinds], **options)
    if not callable(function_or_module) or isinstance(function_or_module, type):
        raise IngotError(f"jit takes a function or a module, not {function_or_module!r}")
    from ingot._jit.wrappers import wrap

    return wrap(function_or_module, kinds, parsed)


def synchronize() -> None:
    """Waits for the GPUs that Ingot has used, and raises the `InputError` of any fault on one.

    A compiled call never waits, so a bad index is otherwise reported by some later call.
    """
    if devices := sys.modules.get("ingot.lower.devices"):
        devices.synchronize()


def _kinds(strategy: Any) -> tuple[str, ...]:
    """Lists the kind of each specialization. TorchScript's upper-case names are accepted."""
    kinds: list[str] = []
    try:
        for name, count in strategy.items() if isinstance(strategy, Mapping) else strategy:
            is_count = type(count) is int and 0 <= count <= _MAX_SPECIALIZATIONS
            if name.lower() not in ("static", "dynamic") or not is_count:
                raise ValueError
            kinds += [name.lower()] * count
    except (AttributeError, TypeError, ValueError):
        raise IngotError(
            f"strategy is {strategy!r}; give pairs of a kind and a count, "
            f"as in {list(_DEFAULT_STRATEGY)}"
        ) from None
    return tuple(kinds)
