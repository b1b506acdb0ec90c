"""Tries a call of a trace at plain sizes, on meta tensors, to learn for which ones it fails."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any, TypeAlias

import sympy  # type: ignore[import-untyped]
import torch
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from ingot.torch_compat.tracers import Symbolic, expression

_Point: TypeAlias = Mapping[Any, Any]
"""A value for each symbol."""

_USUAL_SIZES = (60, 12, 7, 4, 3, 2)
_MOST_POINTS = 2000
_MOST_TRIALS = 6
_LARGEST_THRESHOLD = 1024


@dataclass(frozen=True)
class PendingCall:
    """A call on fake tensors that has not returned yet."""

    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    frame: FrameType

    @property
    def is_operator(self) -> bool:
        return isinstance(self.function, OpOverload)

    @cached_property
    def sizes(self) -> list[Any]:
        """The sympy expressions of the operands' symbolic sizes."""
        shapes = (x.shape for x in self._leaves if torch.is_tensor(x) and not x.is_nested)
        return [expression(x) for shape in shapes for x in shape if isinstance(x, Symbolic)]

    @cached_property
    def size_symbols(self) -> set[Any]:
        return {symbol for size in self.sizes for symbol in size.free_symbols}

    @cached_property
    def symbols(self) -> set[Any]:
        """Those of the sizes, and of the integers among the arguments."""
        numbers = (expression(x) for x in self._leaves if isinstance(x, torch.SymInt))
        return self.size_symbols.union(*(x.free_symbols for x in numbers))

    @cached_property
    def _leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))

    def least_for_larger_sizes(self, env: ShapeEnv, symbols: set[Any]) -> int | None:
        """The least value of `symbols` at which the sizes that are made of them exceed 1."""
        sizes = [x for x in self.sizes if not x.free_symbols.isdisjoint(symbols)]
        usual = {x: _usual_value(env, x) for x in self.symbols}
        for least in range(2, _LARGEST_THRESHOLD):
            point = usual | dict.fromkeys(symbols, sympy.Integer(least))
            if all((_value(size, point) or 0) > 1 for size in sizes):
                return least
        return None

    def only_working_answer(self, env: ShapeEnv, question: Any) -> bool | None:
        """The answer for which the call can work, if it fails at each size tried for the other."""
        points: dict[bool, list[_Point]] = {False: [], True: []}
        for point in self._points(env, question):
            if (answer := _value(question, point)) in (sympy.true, sympy.false):
                points[bool(answer)].append(point)
        # A size of 1 would broadcast, which no trace can do for a size from data.
        for answer, found in points.items():
            larger = [x for x in found if all(_value(size, x) > 1 for size in self.sizes)]
            points[answer] = (larger or found)[:_MOST_TRIALS]
        # Another thread has none of the trace's modes and dispatch keys.
        with ThreadPoolExecutor(1) as thread:
            working = [x for x, found in points.items() if any(thread.map(self._works, found))]
        return working[0] if len(working) == 1 else None

    def _points(self, env: ShapeEnv, question: Any) -> Iterator[_Point]:
        """Values of the symbols, with some on both sides of each number in the question."""
        usual = {x: _usual_value(env, x) for x in self.symbols}
        # The question's symbols come last, and so vary fastest.
        unbacked = sorted(filter(env.is_unbacked_symint, usual), key=str)
        varied = sorted(unbacked, key=question.free_symbols.__contains__)
        named = {*question.atoms(sympy.Integer), *(usual[x] for x in usual if x not in varied)}
        near = sorted({abs(int(x)) + step for x in named for step in (-1, 0, 1)}, reverse=True)
        values = dict.fromkeys((*_USUAL_SIZES, *near, 1, 0, -1, -2))
        choices = [[sympy.Integer(x) for x in values if x in env.var_to_range[at]] for at in varied]
        for chosen in itertools.islice(itertools.product(*choices), _MOST_POINTS):
            point = usual | dict(zip(varied, chosen, strict=True))
            if all((x := _value(size, point)) is not None and x >= 0 for size in self.sizes):
                yield point

    def _works(self, point: _Point) -> bool:
        def plain(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return torch.empty(list(map(plain, leaf.shape)), dtype=leaf.dtype, device="meta")
            if isinstance(leaf, Symbolic):
                return leaf.node.pytype(_value(expression(leaf), point))
            return torch.device("meta") if isinstance(leaf, torch.device) else leaf

        try:
            args, kwargs = pytree.tree_map(plain, (self.args, self.kwargs))
            self.function(*args, **kwargs)
        except Exception:  # PyTorch's checks raise many types.
            return False
        return True


def _usual_value(env: ShapeEnv, symbol: Any) -> Any:
    """A dynamic size's value in the example, or a guess for one from data."""
    is_open = env.is_unbacked_symint(symbol)
    return sympy.Integer(_USUAL_SIZES[0] if is_open else env.size_hint(symbol))


def _value(formula: Any, point: _Point) -> Any:
    try:
        return formula.xreplace(point)
    except (ArithmeticError, AssertionError):  # It divides by a size that is 0.
        return None
