"""What `ingot.jit` returns: an executor, wrapped to look like the function or module it runs."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence, Sized
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import nn

from ingot import torch_compat
from ingot._jit.executor import Executor
from ingot._jit.specialization import Specialization
from ingot.capture.python.observer import OBSERVER
from ingot.errors import IngotError
from ingot.options import JitOptions

_METHODS = {
    name: method
    for name, method in vars(nn.Module).items()
    if inspect.isfunction(method) and not name.startswith("__") and name != "forward"
}


def wrap(source: Callable[..., Any], kinds: Sequence[str], options: JitOptions) -> Any:
    if isinstance(source, nn.Module):
        return (_JitContainer if isinstance(source, Sized) else JitModule)(source, kinds, options)
    return JitFunction(source, kinds, options)


class _Jitted:
    def __init__(self, source: Any, kinds: Sequence[str], options: JitOptions) -> None:
        executor = Executor(source, kinds, options)
        # This bypasses JitModule.__setattr__, which forwards to the source.
        vars(self).update(_recipe=(source, kinds, options), _executor=executor, _call=executor.call)
        vars(self).update(__wrapped__=source)

    if TYPE_CHECKING:
        __wrapped__: Any
        _recipe: tuple[Any, Sequence[str], JitOptions]
        _executor: Executor

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    else:
        # A method would add a Python frame to every call.
        __call__ = property(attrgetter("_call"))

    @property
    def specializations(self) -> tuple[Specialization, ...]:
        return tuple(self._executor.specializations)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return wrap, self._recipe


class JitFunction(_Jitted):
    def __init__(self, source: Any, kinds: Sequence[str], options: JitOptions) -> None:
        functools.update_wrapper(self, source, updated=())
        super().__init__(source, kinds, options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Binds a method. Each instance has its own specializations, kept in its `__dict__`."""
        source, kinds, options = self._recipe
        if instance is None or not hasattr(source, "__get__"):
            return self
        if OBSERVER.get():
            return source.__get__(instance)
        if not hasattr(instance, "__dict__"):
            raise IngotError(
                f"the jitted method {source.__qualname__} has nowhere to keep its code; "
                'add "__dict__" to the __slots__ of its class'
            )
        key = f"_jitted_{source.__qualname__}"
        bound: _JitMethod | None = vars(instance).get(key)
        if bound is None or bound.__wrapped__.__self__ is not instance:
            bound = vars(instance)[key] = _JitMethod(source.__get__(instance), kinds, options)
        return bound

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles a decorated function by name, since its source cannot be found by that name."""
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else super().__reduce__()


class _JitMethod(JitFunction):
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, so that a copy of the instance binds its own method."""
        return type(None), ()


class JitModule(_Jitted, nn.Module):
    """Shares the source's dicts, so both have the same parameters and `state_dict`."""

    def __init__(self, source: nn.Module, kinds: Sequence[str], options: JitOptions) -> None:
        tables = {name: vars(source)[name] for name in vars(nn.Module()) if name != "training"}
        vars(self).update(tables)
        overridden = (k for k, x in _METHODS.items() if getattr(type(source), k) is not x)
        for name in {*torch_compat.STATE_METHODS, "apply", "train", *overridden}:
            vars(self)[name] = functools.partial(_on_source, weakref.ref(self), source, name)
        super().__init__(source, kinds, options)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"ingot.jit({self.__wrapped__!r})"


def _on_source(
    wrapper: Callable[[], Any], source: Any, method: str, /, *args: Any, **kwargs: Any
) -> Any:
    """`wrapper` is a weak reference, since a cycle would keep the weights alive."""
    result = getattr(source, method)(*args, **kwargs)
    return wrapper() if result is source else result


class _JitContainer(JitModule):
    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        yield from self.__wrapped__

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__wrapped__[key] = value
