"""Hooks and queries for symbolic sizes. All versions need the hooks, as PyTorch offers none."""

import contextlib
import functools
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ingot.torch_compat.facts import premise_on_inputs
from ingot.torch_compat.tracers import Symbolic, expression, sym_not

_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FORWARDERS = ("torch", "torch._export.non_strict_utils")
"""Modules that only ask on behalf of their callers, as in `max` and `bool`."""
_TRACERS = re.compile(
    r"logging$|sympy|ingot\.(?!tasks\.|capture\.(flow\.(scalars|runtime)|torchscript))"
    r"|torch\.(?!nn\.|functional|_tensor$|distributions|ao\.|optim\.)"
)


def _caller() -> str:
    """The name of the module whose code used the symbolic number that a hook was called for."""
    return str(_calling_frame(3).f_globals.get("__name__"))


def _calling_frame(depth: int) -> FrameType:
    frame: Any = sys._getframe(depth)
    while (
        frame.f_globals.get("__name__") in _FORWARDERS
        or "torch_function" in frame.f_code.co_name
        or frame.f_globals is globals()
    ):
        frame = frame.f_back
    return cast(FrameType, frame)


def _are_backed(*numbers: Any) -> bool:
    """Whether each number is plain or derives from input sizes, and not from tensor data."""
    nodes = (getattr(x, "node", None) for x in numbers)
    return all(node is None or node.hint is not None for node in nodes)


@contextlib.contextmanager
def answers_about_sizes(
    on_guard: Callable[[FrameType], None],
) -> Iterator[list[Callable[[], Any]]]:
    """Records the outcome of each of a model's size tests, as a thunk to call after the trace.

    PyTorch assumes that all sizes are 2 or more, and adds no guard for what follows from that.
    `on_guard` gets each frame of the model that is about to restrict a size, by a test or a
    conversion to a plain number.
    """
    answers: list[Callable[[], Any]] = []

    def record(answer: Callable[[], Any], *numbers: Any) -> None:
        """An answer in an arm of a staged branch only has to hold for the sizes that come there."""
        premise = premise_on_inputs(next(x for x in numbers if isinstance(x, Symbolic)))
        answers.append(
            answer
            if premise is sympy.true
            else lambda: sympy.Or(~premise, answer(), evaluate=False)
        )

    def claim(left: Any, relation: str, right: Any) -> None:
        def answer() -> Any:
            return sympy.Rel(expression(left), expression(right), relation, evaluate=False)

        record(answer, left, right)

    def truth(original: Callable[..., Any], question: Any) -> Any:
        if not _are_backed(question) or _TRACERS.match(_caller()):
            return original(question)
        if not any(map(symbolic_shapes.statically_known_true, (question, sym_not(question)))):
            on_guard(_calling_frame(2))
        answer = original(question)
        record(lambda: expression(question) if answer else ~expression(question), question)
        return answer

    def conversion(original: Callable[..., Any], number: Any) -> Any:
        if (
            _are_backed(number)
            and expression(number).free_symbols
            and not _TRACERS.match(_caller())
        ):
            on_guard(_calling_frame(2))
        return original(number)

    def comparison(original: Callable[..., Any], relation: str, left: Any, right: Any) -> Any:
        result = original(left, right)
        # SymPy folds a comparison that holds for all positive numbers, so `__bool__` never sees it.
        is_decided = result is not NotImplemented and not expression(result).free_symbols
        if is_decided and _are_backed(left, right) and not _TRACERS.match(_caller()):
            opposite = sympy.Rel(0, 0, relation, evaluate=False).negated.rel_op
            claim(left, relation if expression(result) else opposite, right)
        return result

    def extreme(original: Callable[..., Any], relation: str, left: Any, right: Any) -> Any:
        result = original(left, right)
        is_defined = result is not NotImplemented
        if is_defined and _are_backed(left, right) and not _TRACERS.match(_caller()):
            for chosen, other in ((left, right), (right, left)):
                if expression(result) == expression(chosen):
                    claim(chosen, relation, other)
        return result

    with contextlib.ExitStack() as undo:
        undo.enter_context(_hook(torch.SymBool, "__bool__", truth))
        for kind in (torch.SymInt, torch.SymFloat):
            for name, relation in _RELATIONS.items():
                undo.enter_context(_hook(kind, f"__{name}__", comparison, relation))
            for name in vars(kind).keys() & {"__int__", "__index__", "__float__"}:
                undo.enter_context(_hook(kind, name, conversion))
            undo.enter_context(_hook(kind, "__sym_max__", extreme, ">="))
            undo.enter_context(_hook(kind, "__sym_min__", extreme, "<="))
        yield answers


class Narrowing(NamedTuple):
    size: str
    """The size's name in export's errors."""
    stack: Sequence[traceback.FrameSummary]


@contextlib.contextmanager
def narrowings() -> Iterator[list[Narrowing]]:
    """Records each place where a trace narrows the range of an input's size."""
    found: list[Narrowing] = []

    def narrow(original: Callable[..., None], env: Any, symbol: Any, *args: Any, **kw: Any) -> None:
        before = env.var_to_range.get(symbol), env.replacements.get(symbol)
        original(env, symbol, *args, **kw)
        if before != (env.var_to_range.get(symbol), env.replacements.get(symbol)):
            sources = env.var_to_sources.get(symbol, ())
            found.extend(Narrowing(x.name, traceback.extract_stack()) for x in sources)

    with (
        _hook(ShapeEnv, "_set_replacement", narrow),
        _hook(ShapeEnv, "_update_var_to_range", narrow),
    ):
        yield found


def _hook(kind: type, name: str, wrapper: Callable[..., Any], *settings: str) -> Any:
    """A context in which a method calls `wrapper(original, *settings, self, ...)` instead."""
    bound = functools.partial(wrapper, getattr(kind, name), *settings)
    return mock.patch.object(kind, name, _Method(bound))


class _Method:
    """Binds a callable as a method without adding a Python frame, which would mislead `_caller`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._function if instance is None else functools.partial(self._function, instance)


@contextlib.contextmanager
def concrete_keys(sizes_too: bool) -> Iterator[None]:
    """Makes formatting or hashing a symbolic number use its value, or fail if it has none.

    That would make a dynamic size static, so it applies to sizes only with `sizes_too`.
    """

    def concrete(original: Callable[..., Any], name: str, number: Any, *layout: str) -> Any:
        if _wants_symbols(_caller()) or (_are_backed(number) and not sizes_too):
            return original(number, *layout)
        return getattr(number.node.pytype(number), name)(*layout)

    with contextlib.ExitStack() as undo:
        for kind in (torch.SymInt, torch.SymFloat, torch.SymBool):
            for name in ("__repr__", "__format__", "__hash__"):
                undo.enter_context(_hook(kind, name, concrete, name))
        yield


@contextlib.contextmanager
def printed_as(text: str) -> Iterator[None]:
    """Makes the model's own code format each fake tensor and symbolic number as `text`."""

    def printed(original: Callable[..., str], value: Any, *layout: str, **settings: Any) -> str:
        caller = _caller()
        is_tracer = _wants_symbols(caller) and not caller.endswith("flow.raising")
        return original(value, *layout, **settings) if is_tracer else text

    with contextlib.ExitStack() as undo:
        for kind in (torch.SymInt, torch.SymFloat, torch.SymBool, FakeTensor):
            for name in ("__repr__", "__format__"):
                undo.enter_context(_hook(kind, name, printed))
        yield


@contextlib.contextmanager
def overriding_numbers(methods: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Gives the model's arithmetic on symbolic numbers to `methods`, which may decline it."""

    def call(original: Any, method: Callable[..., Any], *operands: Any) -> Any:
        result = NotImplemented if _TRACERS.match(_caller()) else method(*operands)
        return original(*operands) if result is NotImplemented and original else result

    with contextlib.ExitStack() as undo:
        for kind, name in itertools.product((torch.SymInt, torch.SymFloat), methods):
            hooked = _Method(functools.partial(call, getattr(kind, name, None), methods[name]))
            undo.enter_context(mock.patch.object(kind, name, hooked, create=True))
        yield


def _wants_symbols(module: str) -> bool:
    """Whether a module handles symbols itself. einops skips its caches if a hash fails."""
    return bool(_TRACERS.match(module)) or module.startswith("einops")


class Hashing(NamedTuple):
    code: CodeType
    stack: Sequence[traceback.FrameSummary]


@contextlib.contextmanager
def hashable_sizes() -> Iterator[list[Hashing]]:
    """Lets a model hash symbolic sizes, which then equal no number. Records where it does."""
    found: list[Hashing] = []

    def hash_of(original: Callable[..., int], size: torch.SymInt) -> int:
        caller = _caller()
        if not _are_backed(size):
            return original(size) if _wants_symbols(caller) else hash(int(size))
        if _wants_symbols(caller) and not caller.startswith("ingot."):
            raise TypeError("unhashable type: non-nested SymInt")
        if not _wants_symbols(caller):
            found.append(Hashing(sys._getframe(1).f_code, traceback.extract_stack()))
        return hash(expression(size))

    with _hook(torch.SymInt, "__hash__", hash_of):
        yield found


def differs(symbol: Any, value: int) -> Any:
    return sympy.Ne(symbol, value, evaluate=False)


def excludes(claim: Any, symbol: Any, value: int) -> bool:
    """Whether a condition on sizes is false at this value, whatever the other sizes are."""
    try:
        return claim.xreplace({symbol: sympy.Integer(value)}) is sympy.false
    except (ArithmeticError, AssertionError):  # It divides by that size.
        return False


def depend_on_sizes_alone(values: Sequence[Any]) -> bool:
    """Whether some of these numbers and shapes are symbolic, and none depends on data."""
    sizes = (x for value in values for x in (value.shape if torch.is_tensor(value) else [value]))
    symbolic = [x for x in sizes if isinstance(x, Symbolic)]
    return bool(symbolic) and _are_backed(*symbolic)


def violates_dynamic_shapes(error: BaseException) -> bool:
    """Whether export has failed since the model restricts a size that was to be dynamic."""
    return str(error).lstrip().startswith(("Constraints violated", "Found the following conflicts"))


def hashed_a_size(error: BaseException) -> bool:
    return isinstance(error, TypeError) and "non-nested SymInt" in str(error)


def needed_symbols(error: BaseException | None) -> set[Any]:
    """The unbacked symbols whose values a failed trace needed."""
    return set(getattr(getattr(error, "cond", None), "free_symbols", ()))


def example_value(sizes: Sequence[Any], symbol: Any) -> int:
    """The value that a symbol in `sizes` had in the example."""
    node = next(x.node for x in sizes if isinstance(x, torch.SymInt))
    return int(node.shape_env.size_hint(symbol))


def may_overflow(number: torch.SymInt, largest_factor: int) -> bool:
    """Whether a number's formula has a power, a product of symbols or a huge coefficient."""
    parts = list(sympy.preorder_traversal(expression(number)))
    products = [part for part in parts if part.is_Mul]
    return (
        any("Pow" in type(part).__name__ for part in parts)
        or any(sum(bool(x.free_symbols) for x in part.args) > 1 for part in products)
        or any(abs(part.as_coeff_Mul()[0]) >= largest_factor for part in products)
    )
