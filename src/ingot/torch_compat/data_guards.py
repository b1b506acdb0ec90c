"""Answers the questions that PyTorch's own code asks about a size from data. All versions.

The tracer has no example of such a size, and gives up on `if numel == 0`. Two kinds of question
have a safe answer:

- An operator or its derivative asks whether a size is 0 or 1, to take a short cut. It gets the
  answer for larger sizes, as it does for a dynamic size. A lowering is right for all sizes, and
  makes its own checks.
- An operator or a function fails on one answer. It gets the other, which each run then checks.

A question of the model's own is never answered here.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.autograd import forward_ad
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.nn.utils.rnn import pad_packed_sequence
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from ingot.torch_compat.modules import RUNS_BACKWARD
from ingot.torch_compat.operators import aten
from ingot.torch_compat.size_trials import PendingCall

_LIBRARIES = ("torch", "ingot", "contextlib", "functools")
_APPLIERS = ("apply", "custom_function_call_grad")
_HANDLERS = ("__torch_dispatch__", "__torch_function__", "as_operator")
"""The functions that have a call in their arguments `func`, `args` and `kwargs`."""


@contextlib.contextmanager
def answering_about_data_sizes() -> Iterator[None]:
    evaluate: Callable[..., Any] = ShapeEnv.evaluate_sym_node
    expect: Callable[..., bool] = SymNode.expect_true
    assuming: list[FrameType] = []  # The last operator that was told that its sizes are larger.

    def answered(env: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(env, node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if node.pytype is not bool:
                raise
            calls = _calls()
            if (answer := _in_formula(env, node.expr, calls)) is not None:
                pass
            elif (answer := _for_larger_sizes(env, node.expr, calls)) is not None:
                assuming[:] = [x.frame for x in calls if x.is_operator][-1:]
            elif (answer := _checked_answer(env, node.expr, calls)) is None:
                raise
            return sympy.true if answer else sympy.false

    def expected(node: Any, *place: Any) -> bool:
        # Past its short cut for an empty operand, an operator may assert that there is none.
        denies_zero = isinstance(node.expr, sympy.Ne | sympy.Gt) and node.expr.rhs == 0
        calls = _calls() if assuming and denies_zero else []
        is_assumed = any(x.frame in assuming for x in calls)
        if is_assumed and _for_larger_sizes(node.shape_env, node.expr, calls):
            return True
        return expect(node, *place)

    with (
        mock.patch.object(ShapeEnv, "evaluate_sym_node", answered),
        mock.patch.object(SymNode, "expect_true", expected),
    ):
        yield


def as_operator(func: OpOverload, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a rule of PyTorch's, whose questions then count as those of its operator."""
    return rule(*args, **kwargs)


def _library_frames() -> Iterator[FrameType]:
    """The frames from here out to the model's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        yield frame
        frame = frame.f_back


def _calls() -> list[PendingCall]:
    """The calls of operators and of PyTorch's functions that are in progress, innermost first."""
    calls = []
    for frame in _library_frames():
        if (name := frame.f_code.co_name) not in (*_HANDLERS, "__call__"):
            continue
        names = frame.f_locals
        function = names.get("self" if name == "__call__" else "func")
        if isinstance(function, HigherOrderOperator):
            break  # Its bodies are the model's.
        if isinstance(function, OpOverload) or (function and name == "__torch_function__"):
            args, kwargs = names.get("args") or (), names.get("kwargs") or {}
            calls.append(PendingCall(function, args, kwargs, frame))
    return calls


def _for_larger_sizes(env: ShapeEnv, question: Any, calls: list[PendingCall]) -> bool | None:
    """An operator's answer wherever no size of an operand is 0 or 1, if it is always the same."""
    # No lowering would notice a wrong number among the results, or a list of the wrong length.
    results = (x.function._schema.returns[:1] for x in calls if x.is_operator)
    if {str(x.type) for first in results for x in first} != {"Tensor"} or not calls[0].is_operator:
        return None
    symbols = set(filter(env.is_unbacked_symint, question.free_symbols))
    call = next((x for x in calls if x.is_operator and symbols <= x.size_symbols), None)
    if not (call and symbols) or any(env.var_to_range[x].lower < 0 for x in symbols):
        return None
    if (least := call.least_for_larger_sizes(env, symbols)) is None:
        return None
    return _from_least(env, question, symbols, least)


def _in_formula(env: ShapeEnv, question: Any, calls: list[PendingCall]) -> bool | None:
    """The same for C++ that asks between the operators that it calls, in a trace below autograd."""
    symbols = set(filter(env.is_unbacked_symint, question.free_symbols))
    is_formula = calls and not calls[0].is_operator and _gives_tensors_from_cpp(calls[0].function)
    # Forward mode compares the layouts of a new result and its tangent, unless they are empty.
    if forward_ad._current_level >= 0 and (is_formula or _is_asked_by_indexing_or_apply(calls)):
        are_sizes = True
    elif is_formula:
        are_sizes = calls[0].function in RUNS_BACKWARD or symbols <= calls[0].size_symbols
    else:
        return None
    are_sizes &= all(env.var_to_range[x].lower >= 0 for x in symbols)
    return _from_least(env, question, symbols, 2) if are_sizes else None


def _is_asked_by_indexing_or_apply(calls: list[PendingCall]) -> bool:
    """Whether the C++ of `Tensor.__getitem__` or of an `autograd.Function` is asking."""
    pairs = itertools.pairwise(_library_frames())
    asker = next((outer for inner, outer in pairs if inner.f_code.co_name == "guard_bool"), None)
    is_indexing = (
        bool(calls) and calls[0].frame is asker and calls[0].function is Tensor.__getitem__
    )
    return is_indexing or (asker is not None and asker.f_code.co_name in _APPLIERS)


def _gives_tensors_from_cpp(function: Any) -> bool:
    """Whether a function is autograd's or a composite operator, and its C++ is asking."""
    if any(x.f_code.co_name == "__bool__" for x in _library_frames()):
        return False
    packet = getattr(aten, getattr(function, "__name__", "?"), None)
    schemas = [getattr(packet, x)._schema for x in packet.overloads()] if packet else []
    on_tensors = (x for x in schemas if any("Tensor" in str(y.type) for y in x.arguments))
    results = {str(x.type) for schema in list(on_tensors) or schemas for x in schema.returns[:1]}
    return function in RUNS_BACKWARD or results == {"Tensor"}


def _from_least(env: ShapeEnv, question: Any, symbols: set[Any], least: int) -> bool | None:
    ranges = {x: env.var_to_range[x] for x in question.free_symbols}
    ranges.update(dict.fromkeys(symbols, ValueRanges(least, int_oo)))
    answer = env._maybe_evaluate_static(question, var_to_range=tuple(ranges.items()))
    return None if answer is None else bool(answer)


def _checked_answer(env: ShapeEnv, question: Any, calls: list[PendingCall]) -> bool | None:
    """The only answer on which the asker does not fail, if there is one. It adds the check."""
    call = next((x for x in calls if question.free_symbols <= x.symbols), None)
    answer = call.only_working_answer(env, question) if call else None
    if not calls and any(x.f_code is pad_packed_sequence.__code__ for x in _library_frames()):
        answer = False  # It asks whether `total_length` is too short, and then raises.
    if answer is not None:
        env.guard_or_defer_runtime_assert(question if answer else sympy.Not(question), "")
    return answer
