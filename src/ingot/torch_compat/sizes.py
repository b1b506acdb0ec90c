"""Hears what a model asks of its symbolic sizes."""

import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ingot.torch_compat.tracers import Symbolic, expression

_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_PASSES_ON = ("torch", "torch._export.non_strict_utils")
"""These modules only ask on behalf of their callers, as in `max` and `bool`."""
_TRACERS = re.compile(
    r"logging$|sympy|(ingot|torch)\.(?!nn\.|functional|_tensor$|distributions|ao\.)"
)


def _asker() -> str:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in _PASSES_ON or "torch_function" in frame.f_code.co_name:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _is_of_sizes(*numbers: Any) -> bool:
    nodes = (getattr(x, "node", None) for x in numbers)
    return all(node is None or node.hint is not None for node in nodes)


@contextlib.contextmanager
def answers_about_sizes() -> Iterator[list[Callable[[], Any]]]:
    """Collects the claims that a model was told are true. Call each once the trace has ended.

    PyTorch takes all sizes to be 2 or more, and guards nothing that follows from that.
    """
    answers: list[Callable[[], Any]] = []

    def claim(left: Any, relation: str, right: Any) -> None:
        answers.append(
            lambda: sympy.Rel(expression(left), expression(right), relation, evaluate=False)
        )

    def truth(original: Callable[..., Any], question: Any) -> Any:
        answer = original(question)
        if _is_of_sizes(question) and not _TRACERS.match(_asker()):
            answers.append(lambda: expression(question) if answer else ~expression(question))
        return answer

    def comparison(original: Callable[..., Any], relation: str, left: Any, right: Any) -> Any:
        result = original(left, right)
        # SymPy itself decides what holds for all positive numbers.
        is_decided = result is not NotImplemented and not expression(result).free_symbols
        if is_decided and _is_of_sizes(left, right) and not _TRACERS.match(_asker()):
            opposite = sympy.Rel(0, 0, relation, evaluate=False).negated.rel_op
            claim(left, relation if expression(result) else opposite, right)
        return result

    def extreme(original: Callable[..., Any], relation: str, left: Any, right: Any) -> Any:
        result = original(left, right)
        if (
            result is not NotImplemented
            and _is_of_sizes(left, right)
            and not _TRACERS.match(_asker())
        ):
            for chosen, other in ((left, right), (right, left)):
                if expression(result) == expression(chosen):
                    claim(chosen, relation, other)
        return result

    def wrap(kind: type, name: str, wrapper: Callable[..., Any], *settings: str) -> Any:
        bound = functools.partial(wrapper, getattr(kind, name), *settings)
        return mock.patch.object(kind, name, _Method(bound))

    with contextlib.ExitStack() as undo:
        undo.enter_context(wrap(torch.SymBool, "__bool__", truth))
        for kind in (torch.SymInt, torch.SymFloat):
            for name, relation in _RELATIONS.items():
                undo.enter_context(wrap(kind, f"__{name}__", comparison, relation))
            undo.enter_context(wrap(kind, "__sym_max__", extreme, ">="))
            undo.enter_context(wrap(kind, "__sym_min__", extreme, "<="))
        yield answers


class Narrowing(NamedTuple):
    size: str
    """As export's errors name it."""
    stack: Sequence[traceback.FrameSummary]


@contextlib.contextmanager
def narrowings() -> Iterator[list[Narrowing]]:
    """Collects where a trace restricts the values of an input's size."""
    found: list[Narrowing] = []

    def narrow(original: Callable[..., None], env: Any, symbol: Any, *args: Any, **kw: Any) -> None:
        before = env.var_to_range.get(symbol), env.replacements.get(symbol)
        original(env, symbol, *args, **kw)
        if before != (env.var_to_range.get(symbol), env.replacements.get(symbol)):
            sources = env.var_to_sources.get(symbol, ())
            found.extend(Narrowing(x.name, traceback.extract_stack()) for x in sources)

    with contextlib.ExitStack() as undo:
        for name in ("_set_replacement", "_update_var_to_range"):
            bound = functools.partial(narrow, getattr(ShapeEnv, name))
            undo.enter_context(mock.patch.object(ShapeEnv, name, _Method(bound)))
        yield found


class _Method:
    """Binds a callable without a frame of Python between it and its caller."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._function if instance is None else functools.partial(self._function, instance)


@contextlib.contextmanager
def concrete_keys(sizes_too: bool) -> Iterator[None]:
    """A model that makes text or a key of a symbolic number gets its value, or fails without it.

    That fixes a size, so without `sizes_too` a size is left as it is.
    """

    def concrete(original: Callable[..., Any], name: str, number: Any, *layout: str) -> Any:
        if _wants_symbols(_asker()) or (_is_of_sizes(number) and not sizes_too):
            return original(number, *layout)
        return getattr(number.node.pytype(number), name)(*layout)

    with contextlib.ExitStack() as undo:
        for kind in (torch.SymInt, torch.SymFloat, torch.SymBool):
            for name in ("__repr__", "__format__", "__hash__"):
                bound = functools.partial(concrete, getattr(kind, name), name)
                undo.enter_context(mock.patch.object(kind, name, _Method(bound)))
        yield


def _wants_symbols(module: str) -> bool:
    """einops goes around its caches when a size cannot be hashed."""
    return bool(_TRACERS.match(module)) or module.startswith("einops")


class Hashing(NamedTuple):
    code: CodeType
    stack: Sequence[traceback.FrameSummary]


@contextlib.contextmanager
def hashable_sizes() -> Iterator[list[Hashing]]:
    """Lets a model use symbolic sizes as keys, which equal no number. Collects where it does."""
    found: list[Hashing] = []

    def hash_of(original: Callable[..., int], size: torch.SymInt) -> int:
        asker = _asker()
        if not _is_of_sizes(size):
            return original(size) if _wants_symbols(asker) else hash(int(size))
        if _wants_symbols(asker) and not asker.startswith("ingot."):
            raise TypeError("unhashable type: non-nested SymInt")
        if not _wants_symbols(asker):
            found.append(Hashing(sys._getframe(1).f_code, traceback.extract_stack()))
        return hash(expression(size))

    bound = functools.partial(hash_of, torch.SymInt.__hash__)
    with mock.patch.object(torch.SymInt, "__hash__", _Method(bound)):
        yield found


def differs(symbol: Any, value: int) -> Any:
    return sympy.Ne(symbol, value, evaluate=False)


def excludes(claim: Any, symbol: Any, value: int) -> bool:
    """Whether a claim about sizes is false at that value, whatever the other sizes are."""
    try:
        return claim.xreplace({symbol: sympy.Integer(value)}) is sympy.false
    except (ArithmeticError, AssertionError):  # It divides by that size.
        return False


def depend_on_sizes_alone(values: Sequence[Any]) -> bool:
    """Whether some of these numbers and shapes are symbolic, and none depends on data."""
    sizes = (x for value in values for x in (value.shape if torch.is_tensor(value) else [value]))
    symbolic = [x for x in sizes if isinstance(x, Symbolic)]
    return bool(symbolic) and _is_of_sizes(*symbolic)


def is_extreme(value: Any) -> bool:
    """Whether it is a symbolic number that involves a minimum or a maximum."""
    parts = sympy.preorder_traversal(expression(value)) if isinstance(value, Symbolic) else ()
    return any(type(part).__name__ in ("Max", "Min") for part in parts)


def hashed_a_size(error: BaseException) -> bool:
    return isinstance(error, TypeError) and "non-nested SymInt" in str(error)


def needed_symbols(error: BaseException | None) -> set[Any]:
    """The symbols without a value, for want of which a trace failed."""
    return set(getattr(getattr(error, "cond", None), "free_symbols", ()))


def example_value(sizes: Sequence[Any], symbol: Any) -> int:
    """What a symbol in some of these sizes was in the example."""
    node = next(x.node for x in sizes if isinstance(x, torch.SymInt))
    return int(node.shape_env.size_hint(symbol))


def may_overflow(number: torch.SymInt, largest_factor: int) -> bool:
    """Whether it is computed by way of a product that grows faster than any counter."""
    parts = list(sympy.preorder_traversal(expression(number)))
    products = [part for part in parts if part.is_Mul]
    return (
        any("Pow" in type(part).__name__ for part in parts)
        or any(sum(bool(x.free_symbols) for x in part.args) > 1 for part in products)
        or any(abs(part.as_coeff_Mul()[0]) >= largest_factor for part in products)
    )
