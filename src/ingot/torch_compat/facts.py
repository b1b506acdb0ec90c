"""Gives a scope to what the tracer knows about sizes. All versions need this.

PyTorch keeps one set of facts for a whole trace, and checks them all unconditionally. Inside an
arm of a branch more is known, and what an operator requires there must only be checked there.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._guards import detect_fake_mode
from torch.fx.experimental import _config as size_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy import functions

from ingot.torch_compat.tracers import Symbolic, expression, sym_max, sym_min

_Min: Any = functions.Min
_Max: Any = functions.Max
_MOST_TRIALS = 4096
_ATTRIBUTE = "ingot_facts"
_CACHED = [x for x in vars(ShapeEnv).values() if hasattr(x, "cache_clear")]
SYMPY_OPERATORS: Mapping[str, Any] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "And": operator.and_,
    "Or": operator.or_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "Not": torch.sym_not,
    "Abs": operator.abs,
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
}
"""The function for each kind of sympy expression."""


@dataclass
class FactScope:
    premises: list[Any]
    """The sympy conditions that hold throughout."""
    claims: list[Any] = field(default_factory=list)
    """What the trace went on to assume of symbols that are older than the scope."""
    learned: list[Any] = field(default_factory=list)
    """All that the trace went on to assume."""


@dataclass
class _Mark:
    """A copy of the facts from before a scope."""

    scope: FactScope
    ranges: dict[Any, Any]
    replacements: dict[Any, Any]
    axioms: dict[Any, Any]
    divisible: set[Any]
    guards: int
    asserts: dict[Any, int]
    examples: dict[Any, Any]


class Facts:
    """The scopes of one tracer. A second trace of the same graph enters the same scopes again."""

    def __init__(self, mode: Any) -> None:
        self.scopes: list[FactScope] = []
        self.implications: list[Any] = []
        """What the scopes assumed of the inputs' sizes, as conditions that any call can check."""
        self._mode, self._env = mode, mode.shape_env
        self._marks: list[_Mark] = []
        self._examples = self._env.backed_var_to_val

    @staticmethod
    def of(fake: torch.Tensor) -> "Facts":
        mode: Any = detect_fake_mode([fake])
        if not hasattr(mode.shape_env, _ATTRIBUTE):
            setattr(mode.shape_env, _ATTRIBUTE, Facts(mode))
        facts: Facts = getattr(mode.shape_env, _ATTRIBUTE)
        return facts

    @property
    def symbols(self) -> frozenset[Any]:
        """All that exist so far."""
        return frozenset(self._env.var_to_range)

    def add_scope(self, premises: Sequence[Any]) -> int:
        self.scopes.append(FactScope(list(premises)))
        return len(self.scopes) - 1

    def enter(self, number: int) -> None:
        env, scope = self._env, self.scopes[number]
        asserts = {symbol: len(x) for symbol, x in env.deferred_runtime_asserts.items()}
        tables = dict(env.var_to_range), dict(env.replacements), dict(env.axioms)
        self._marks.append(
            _Mark(
                scope, *tables, set(env.divisible), len(env.guards), asserts, dict(self._examples)
            )
        )
        self._choose_examples()
        self._forget_cached()
        for fact in (*scope.premises, *scope.claims):
            self._assume(self.current(fact))
        self._forget_cached()

    def leave(self) -> None:
        env, mark = self._env, self._marks.pop()
        scope = mark.scope
        # What holds of the inputs' sizes alone stays a condition of the whole call, unless it may
        # follow from a premise.
        is_about_inputs = any(map(self._has_input_size, scope.premises))

        def is_local(fact: Any) -> bool:
            return is_about_inputs or not self._is_of_inputs(fact)

        def is_older(symbol: Any) -> bool:
            return symbol is None or symbol in mark.ranges

        claims = [x.expr for x in env.guards[mark.guards :] if is_local(x.expr)]
        env.guards[mark.guards :] = [x for x in env.guards[mark.guards :] if not is_local(x.expr)]
        learned = claims[:]
        for newest, asserts in env.deferred_runtime_asserts.items():
            start = mark.asserts.get(newest, 0)
            learned += (x.expr for x in asserts[start:])
            if is_older(newest):
                claims += (x.expr for x in asserts[start:] if is_local(x.expr))
                asserts[start:] = [x for x in asserts[start:] if not is_local(x.expr)]
        if not scope.learned:  # Otherwise this is a second trace, which shows nothing new.
            scope.claims, scope.learned = claims, learned
            given = self._premise_on_inputs([*self._marks, mark])
            self.implications += (~given | x for x in claims if self._is_of_inputs(x))
        self._examples.update(mark.examples)
        if not self._marks:
            vars(env).pop("evaluate_expr", None)
        env.var_to_range.update({x: old for x, old in mark.ranges.items() if is_local(x)})
        for symbol in [x for x in env.replacements if is_older(x) and is_local(x)]:
            if symbol in mark.replacements:
                env.replacements[symbol] = mark.replacements[symbol]
            elif symbol in env.unbacked_renamings:
                env.replacements[symbol] = env.unbacked_renamings[symbol]
            else:
                del env.replacements[symbol]
        env.axioms = {k: x for k, x in env.axioms.items() if k in mark.axioms or not is_local(k)}
        env.divisible = {x for x in env.divisible if x in mark.divisible or not is_local(x)}
        self._mode.epoch += 1  # Or `item` and `nonzero` would recall the symbols of this scope.
        self._forget_cached()

    def current(self, fact: Any) -> Any:
        """A sympy expression in today's symbols. A second trace renames those from data."""
        return self._env.replace(fact)

    def _premise_on_inputs(self, marks: Sequence[_Mark]) -> Any:
        parts = (x for mark in marks for each in mark.scope.premises for x in _conjuncts(each))
        return sympy.And(*filter(self._is_of_inputs, parts))

    def _choose_examples(self) -> None:
        """The tracer guards on what holds for the example, so that must be one that comes here."""
        env, premise = self._env, self._premise_on_inputs(self._marks)
        if self._holds(premise):
            return
        symbols = sorted(premise.free_symbols, key=str)
        numbers = {abs(int(x)) for x in premise.atoms(sympy.Integer)}
        numbers.update(int(self._examples[x]) for x in symbols)
        near = {x * y + step for x in numbers for y in (1, 2) for step in (-2, -1, 0, 1, 2, 3)}
        # The largest come first, since operators have special cases for the smallest.
        options = ([x for x in sorted(near)[::-1] if x in env.var_to_range[y]] for y in symbols)
        for values in itertools.islice(itertools.product(*options), _MOST_TRIALS):
            trial = dict(zip(symbols, map(sympy.Integer, values), strict=True))
            if premise.xreplace(trial) is sympy.true:
                self._examples.update(trial)
                # Each number has kept its value for the first example, which must now be ignored.
                env.evaluate_expr = lambda question, _hint=None, *args, **kwargs: (
                    ShapeEnv.evaluate_expr(env, question, None, *args, **kwargs)
                )
                return

    def _holds(self, fact: Any) -> bool:
        return fact.xreplace(self._examples) is not sympy.false

    def _assume(self, fact: Any) -> None:
        """A part that contradicts the others is left out. No call comes there, so less will do."""
        env = self._env
        for part in _conjuncts(fact):
            part = env.simplify(part)
            if part.free_symbols and self._holds(part) and self._is_possible(part):
                env._maybe_guard_rel(part)
                env.axioms.update(dict(env.get_implications(env.simplify(part))))
                self._exclude_end(part)

    def _is_possible(self, fact: Any) -> bool:
        return self._env._maybe_evaluate_static(fact) is not sympy.false

    def _exclude_end(self, fact: Any) -> None:
        """PyTorch does not conclude from `size != 0` that the size is positive."""
        if isinstance(fact, sympy.Ne) and len(fact.free_symbols) == 1:
            (symbol,) = fact.free_symbols
            lowest = self._env.var_to_range[symbol].lower
            if lowest.is_Integer and fact.xreplace({symbol: lowest}) is sympy.false:
                self._env._maybe_guard_rel(sympy.Ge(symbol, lowest + 1))

    def _is_input_size(self, symbol: Any) -> bool:
        return not self._env.is_unbacked_symint(symbol) and bool(symbol.is_integer)

    def _is_of_inputs(self, fact: Any) -> bool:
        return all(map(self._is_input_size, fact.free_symbols))

    def _has_input_size(self, fact: Any) -> bool:
        return any(map(self._is_input_size, fact.free_symbols))

    def _forget_cached(self) -> None:
        env = self._env
        env._version_counter += 1
        env._replacements_version_counter = getattr(env, "_replacements_version_counter", 0) + 1
        env.fake_tensor_cache.clear()
        for method in _CACHED:
            method.cache_clear()


def premise_on_inputs(number: Any) -> Any:
    """What the open scopes of a number's trace take for granted of the inputs' sizes."""
    facts: Facts | None = getattr(number.node.shape_env, _ATTRIBUTE, None)
    return facts._premise_on_inputs(facts._marks) if facts else sympy.true


def data_symbol_count() -> int:
    """How many sizes and integers from data the current trace has made."""
    mode: Any = detect_fake_mode()
    return int(mode.shape_env.unbacked_symint_counter)


def has_numbers_from_data() -> bool:
    mode: Any = detect_fake_mode()
    return bool(mode and (mode.shape_env.unbacked_symfloat_counter or data_symbol_count()))


def is_from_data(number: Any) -> bool:
    return isinstance(number, Symbolic) and number.node.hint is None


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor's strides are surely row-major. This adds no guard."""
    with torch._C.DisableTorchFunction():
        shape, strides, expected = tensor.shape, tensor.stride(), 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if expression(size) != 1 and _if_not_empty(stride) != _if_not_empty(expected):
            return False
        expected *= size
    return True


def _if_not_empty(size: Any) -> Any:
    """A stride has `Max(1, n)` for a size `n` that may be 0."""
    formula = expression(size)
    floors = {x: x.args[1] for x in formula.atoms(_Max) if len(x.args) == 2 and x.args[0] == 1}
    return sympy.expand(formula.xreplace(floors))


def has_input_sizes(number: Any) -> bool:
    env = number.node.shape_env
    return any(x.is_integer and not env.is_unbacked_symint(x) for x in _symbols(number))


def common_integer(choice: torch.SymBool, first: Any, second: Any) -> Any:
    """One of two integers, if it equals the other wherever that is chosen; or else None."""
    pair = expression(first), expression(second)
    equalities = {sympy.Eq(*x, evaluate=False) for x in (pair, pair[::-1])}
    for holds, other in (expression(choice), second), (~expression(choice), first):
        if equalities & set(_conjuncts(sympy.to_nnf(holds))):
            return other
    return None


def chosen_size(choice: torch.SymBool, then: Any, otherwise: Any) -> Any:
    """`then if choice else otherwise` as arithmetic; None unless only the inputs' sizes occur."""
    if any(map(is_from_data, (choice, then, otherwise))):
        return None
    if (margin := _margin(sympy.to_nnf(expression(choice)))) is None:
        return None
    env = choice.node.shape_env

    def traced(formula: Any) -> Any:
        if formula.is_Symbol:
            return env.create_symintnode(formula, hint=int(env.size_hint(formula)))
        if formula.is_Integer:
            return int(formula)
        return functools.reduce(SYMPY_OPERATORS[type(formula).__name__], map(traced, formula.args))

    is_binary = (
        x.is_Symbol or x.is_Integer or (x.args[1:] and type(x).__name__ in SYMPY_OPERATORS)
        for x in sympy.preorder_traversal(margin)
    )
    if not all(is_binary):
        return None
    return otherwise + (then - otherwise) * sym_min(sym_max(traced(margin) + 1, 0), 1)


def _margin(truth: Any) -> Any:
    """An integer that is negative just where a condition is false."""
    if isinstance(truth, sympy.And | sympy.Or):
        parts = list(map(_margin, truth.args))
        return None if None in parts else (_Min if isinstance(truth, sympy.And) else _Max)(*parts)
    if not truth.is_Relational or not (excess := truth.lhs - truth.rhs).is_integer:
        return None
    return {
        "==": _Min(excess, -excess),
        "!=": _Max(excess, -excess) - 1,
        ">=": excess,
        ">": excess - 1,
        "<=": -excess,
        "<": -excess - 1,
    }[truth.rel_op]


def is_total(truth: Any, symbols: Set[Any]) -> bool:
    """Whether a truth is a formula of these symbols that can be computed for all their values."""
    parts = sympy.preorder_traversal(formula := expression(truth))
    divides = any(
        "Div" in type(x).__name__ or "Mod" in type(x).__name__
        for x in parts
        if x.args[1:] and x.args[1].free_symbols
    )
    return formula.free_symbols <= symbols and not divides


def conjuncts_within(truth: Any, symbols: Set[Any]) -> list[Any]:
    """The sympy conditions that follow from a truth, and use only these symbols."""
    return [
        x for x in _conjuncts(expression(truth)) if x.free_symbols and x.free_symbols <= symbols
    ]


def _conjuncts(fact: Any) -> Any:
    return sympy.And.make_args(sympy.to_nnf(fact, simplify=False))


def _symbols(number: Any) -> Any:
    return expression(number).free_symbols


def without_guards_on_one() -> contextlib.AbstractContextManager[Any]:
    """Stops operators from guarding on whether a size such as `n // 4` is 1.

    Only a few small sizes can get a specialization, and in an arm of a branch any size may be 1.
    """
    config: Any = size_config
    patch: contextlib.AbstractContextManager[Any] = config.patch(backed_size_oblivious=True)
    return patch


@contextlib.contextmanager
def unbound_offsets() -> Iterator[None]:
    """Lets a view be replayed whose offset depends on data, which makes a symbol that none uses."""
    config: Any = size_config
    with config.patch(soft_pending_unbacked_not_found_error=True):
        yield
