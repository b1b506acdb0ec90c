"""What rewritten code calls in place of Python's control flow."""

import builtins
import contextlib
import functools
import operator
import re
import threading
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ingot import torch_compat
from ingot.capture.flow import calls, lookups, scalars
from ingot.capture.flow.choice import OptionalStaging
from ingot.capture.flow.exits import Ending, Exit
from ingot.capture.flow.forks import forked
from ingot.capture.flow.lists import GrowingList
from ingot.capture.flow.loops import Rounds, StagedLoop
from ingot.capture.flow.signals import Site, refuse
from ingot.capture.flow.staging import Body, Stager
from ingot.capture.python.places import cell_place
from ingot.torch_compat import facts

_Thunk = Callable[[], Any]
_Line = tuple[str, int]
_NUMBERS = re.compile(r"\b(int|float|Number|Integral|Real)\b")


def _nothing() -> None:
    pass


class FlowRuntime:
    """A trace gives its thread a `Stager`. In any other thread, rewritten code runs as written."""

    def __init__(
        self,
        optional: OptionalStaging,
        forks: Mapping[Site, Collection[Site]],
        learn: Callable[[BaseException], bool],
    ) -> None:
        """`forks` has the branches that each function keeps apart to its end; see `forked`."""
        self._optional, self._forks, self._learn = optional, forks, learn
        self._threads = threading.local()

    @contextlib.contextmanager
    def staging_with(self, stager: Stager) -> Iterator[None]:
        previous, self._threads.stager = self._stager, stager
        try:
            yield
        finally:
            self._threads.stager = previous

    @property
    def _stager(self) -> Stager:
        if not hasattr(self._threads, "stager"):
            self._threads.stager = Stager()
        stager: Stager = self._threads.stager
        return stager

    def function(self, body: Any, private: Collection[str]) -> Any:
        variables = map(cell_place, body.__closure__ or (), body.__code__.co_freevars)
        stager, code = self._stager, body.__code__
        sites = self._forks.get(Site(code.co_filename, code.co_firstlineno))

        def whole() -> Any:
            return body() or stager.returns(None)

        run = (
            functools.partial(forked, stager, whole, sites)
            if sites and stager.is_staging
            else whole
        )
        return stager.function(run, list(variables), private)

    def returns(self, value: Any) -> Exit:
        return self._stager.returns(value)

    def jump(self, exit: int) -> Exit:
        return Exit(exit)

    def branch(self, line: _Line, test: Any, then: Body | None, otherwise: Body | None) -> Any:
        return self._stager.branch(Site(*line), test, then or _nothing, otherwise or _nothing)

    def block(self, body: Body) -> Ending:
        return self._stager.joined(body)

    def after(self, line: _Line, ending: Ending, body: Body) -> Ending:
        return self.block(lambda: self.resume(line, ending) or body())

    def resume(self, line: _Line, ending: Ending | None) -> Exit | None:
        """`ending` is None after a context manager has suppressed an exception."""
        return self._stager.dispatch(ending, Site(*line)) if ending else None

    def while_loop(
        self, line: _Line, test: _Thunk, body: Body, otherwise: Body | None, rest: Body | None
    ) -> Exit | None:
        return self.loop(line, Rounds(lambda _: test(), lambda _: body()), otherwise, rest)

    def for_loop(
        self,
        line: _Line,
        items: Any,
        body: Callable[[Any], Exit | None],
        otherwise: Body | None = None,
        rest: Body | None = None,
    ) -> Exit | None:
        if self._stager.is_staging and (known := calls.indexable(items)):
            test = functools.partial(scalars.is_above, known.count)
            return self.loop(
                line, Rounds(test, lambda at: body(known.item(at)), known.count), otherwise, rest
            )
        iterator, taken = iter(items), list[Any]()

        def has_next(_: int) -> bool:
            for item in iterator:
                taken.append(item)
                return True
            return False

        rounds = Rounds(has_next, lambda _: body(taken.pop()), can_roll=False)
        with self._stager.looping_over(iterator):
            return self.loop(line, rounds, otherwise, rest)

    def loop(
        self, line: _Line, rounds: Rounds, otherwise: Body | None = None, rest: Body | None = None
    ) -> Exit | None:
        loop = StagedLoop(self._stager, Site(*line), rounds, self._optional, self._learn)
        return loop.run(otherwise, rest)

    def comprehension(self, line: _Line, items: Any, each: Callable[[Any], Any]) -> Any:
        """`each` gives a list of one pair for an item: its test, and a maker of what it adds."""

        def extended(made: Any, item: Any) -> Any:
            ((is_kept, make),) = each(item)
            return self.choose(line, is_kept, lambda: made + make(), lambda: made)

        return self._folded(line, items, [], extended)

    def _folded(self, line: _Line, items: Any, first: Any, step: Callable[[Any, Any], Any]) -> Any:
        """`functools.reduce`, as a loop that can be staged."""
        stager, so_far = self._stager, cell_place(types.CellType(first), "what it has so far")

        def body() -> Exit:
            self.for_loop(line, items, lambda item: so_far.set(step(stager.read(so_far), item)))
            return self.returns(stager.read(so_far))

        return stager.function(body, [so_far], ())

    def at_index(self, line: _Line, items: Any, index: Any, use: Callable[..., Any]) -> Exit | None:
        """Runs statements that subscript `items`. `use` takes those and a plain index."""
        return lookups.for_each_position(self._stager, Site(*line), items, index, use)

    def through_index(self, line: _Line, items: Any, index: Any, use: Callable[..., Any]) -> Any:
        """Like `at_index`, for an expression."""
        if self._stager.is_staging and (number := lookups.number_at(items, index)) is not None:
            return use([number], 0)
        run = functools.partial(self.at_index, line, items, index)
        return self._stager.function(lambda: run(lambda *x: self.returns(use(*x))), [], ())

    def choose(self, line: _Line, test: Any, then: _Thunk, otherwise: _Thunk) -> Any:
        stager = self._stager
        if type(truth := stager.truth(test)) is bool:
            return then() if truth else otherwise()
        arms = (lambda: stager.returns(then()), lambda: stager.returns(otherwise()))
        return stager.function(lambda: self.branch(line, truth, *arms), [], ())

    def short_circuit(self, line: _Line, is_all: bool, value: Any, *others: _Thunk) -> Any:
        """The value of `and`, or without `is_all`, of `or`."""
        if not others:
            return value
        settled = (not is_all) if isinstance(value, torch.SymBool) else value
        arms = lambda: self.short_circuit(line, is_all, others[0](), *others[1:]), lambda: settled
        return self.choose(line, value, *(arms if is_all else arms[::-1]))

    def connective(self, line: _Line, is_all: bool, value: Any, *others: _Thunk) -> Any:
        """The truth of `and` or `or`, as a formula from which an arm can learn of its operands."""
        remaining = iter(others)
        return self._connect(line, is_all, value, lambda: next(remaining, _exhausted)())

    def _connect(self, line: _Line, is_all: bool, value: Any, following: _Thunk) -> Any:
        stager = self._stager
        while value is not _EXHAUSTED and type(truth := stager.truth(value)) is bool:
            if truth is not is_all:
                return truth
            value = following()
        if value is _EXHAUSTED:
            return is_all
        found: list[Any] = []

        def rest() -> Any:
            found.append(self._connect(line, is_all, following(), following))
            return found[-1]

        older = stager.regions.facts.symbols
        arms = (rest, lambda: not is_all)
        merged = self.choose(line, truth, *(arms if is_all else arms[::-1]))
        # The operand's own formula says more than the merged one, but may only be computed if the
        # first lets it.
        if len(found) == 1 and facts.is_total(found[0], older):
            merged = found[0]
        if type(merged) is bool:
            return truth if merged is is_all else merged
        return truth & merged if is_all else truth | merged

    def negation(self, value: Any) -> Any:
        return torch_compat.sym_not(self._stager.truth(value))

    def is_constant(self, value: Any, constant: bool) -> Any:
        if not isinstance(value, torch.SymBool):
            if isinstance(value, torch.Tensor) and value.dtype is torch.bool:
                self._stager.log.ambiguities.require_known_type(value)
            return value is constant
        return value if constant else torch_compat.sym_not(value)

    def before_identity_test(self, left: Any, right: Any) -> None:
        if (
            left is not right
            and all(map(scalars.dtype_of, (left, right)))
            and any(map(facts.is_from_data, (left, right)))
        ):
            refuse("compares numbers from data with is", "use ==")
        if self._stager.is_staging:
            self._stager.log.require_known_identity(left, right)

    def subject(self, value: Any, classes: str) -> Any:
        """`match` compares with `True` by identity, and asks in C for the `classes` it names."""
        if type(value) in (tuple, list):
            items = [self.subject(x, classes) for x in value]
            return value if all(map(operator.is_, items, value)) else type(value)(items)
        is_traced = isinstance(value, torch.SymInt | torch.SymFloat) and _NUMBERS.search(classes)
        if is_traced or type(value) is GrowingList:
            refuse(
                "matches a pattern against a value that varies between calls",
                "use if and isinstance",
            )
        if classes:
            self._stager.log.ambiguities.require_known_type(value)
        return bool(value) if isinstance(value, torch.SymBool) else value

    def class_of(self, line: _Line, value: Any) -> Any:
        is_special = calls.is_traced(value) or type(value) is GrowingList
        return self.callee(line, type)(value) if is_special else value.__class__

    def starred_zip(self, function: Any, rows: Any) -> Any:
        return calls.starred_zip(function, rows)

    def equals(self, left: Any, right: Any) -> Any:
        """`==`, which Python would decide at once for each pair of sizes in two shapes."""
        kinds = next(
            (x for x in (list, tuple) if isinstance(left, x) and isinstance(right, x)), None
        )
        if (
            not kinds
            or len(left) != len(right)
            or not any(map(facts.is_from_data, (*left, *right)))
        ):
            return left == right
        return self._quantified(True, map(operator.eq, left, right))

    def differs(self, left: Any, right: Any) -> Any:
        are_sequences = isinstance(left, list | tuple) and isinstance(right, list | tuple)
        return self.negation(self.equals(left, right)) if are_sequences else left != right

    def contains(self, item: Any, container: Any) -> Any:
        if not self._stager.is_staging:
            return item in container
        if isinstance(container, torch.Tensor):
            return self._stager.truth((container == item).any())
        if type(container) is GrowingList:
            return self._stager.truth(container.matches(item).any())
        is_number = isinstance(item, torch_compat.Symbolic)
        kinds = (list, tuple, set, frozenset, range, dict) if is_number else (list, tuple)
        if type(container) in kinds and (
            calls.is_traced(item) or any(map(calls.is_traced, container))
        ):
            return self._quantified(False, (x is item or x == item for x in container))
        return item in container

    def exception(self, make: _Thunk) -> Any:
        """Makes an exception, whose message may show values that the trace does not know."""
        with torch_compat.printed_as("?") if self._stager.is_staging else contextlib.nullcontext():
            return make()

    def callee(self, line: _Line, function: Any) -> Any:
        return (
            functools.partial(self._call, line, function) if self._stager.is_staging else function
        )

    def deciding(self, line: _Line, function: Any) -> Any:
        """Wraps a function, so that it gets a `bool` on each path in place of a `SymBool`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            truth = next((x for x in (*args, *kwargs.values()) if type(x) is torch.SymBool), None)
            if truth is None:
                return function(*args, **kwargs)

            def given(answer: bool) -> Any:
                keywords = {k: answer if x is truth else x for k, x in kwargs.items()}
                return call(*(answer if x is truth else x for x in args), **keywords)

            return self.choose(line, truth, lambda: given(True), lambda: given(False))

        return call

    def sequence(self, function: Any) -> Any:
        if not self._stager.is_staging:
            return function
        return lambda *args, **kwargs: calls.sequence_call(function, args, kwargs)

    def _call(self, line: _Line, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is bool and len(args) == 1:
            return self._stager.truth(args[0])
        if (function is any or function is all) and len(args) == 1:
            if not isinstance(args[0], Iterator):
                return self._quantified(function is all, iter(args[0]))
            following = functools.partial(next, args[0], _EXHAUSTED)
            return self._connect(line, function is all, following(), following)
        if args and any(function is x for x in (isinstance, type, torch.is_tensor)):
            self._stager.log.ambiguities.require_known_type(args[0])
        if function is id and args:
            self._stager.log.require_own_identity(args[0])
        if (vector := calls.listed_vector(function)) is not None:
            return GrowingList.of_numbers(self._stager.log, vector)
        if function is builtins.min or function is builtins.max:
            return self._extreme(line, function, args, kwargs)
        result = calls.symbolic_call(function, args, kwargs)
        is_sum = function is sum and type(args[0]) is GrowingList and torch.is_tensor(result)
        if is_sum and not (result.ndim or statically_known_true(args[0].length > 0)):
            self._stager.log.ambiguities.add(result, Site(*line), False)  # It may be Python's 0.
        return result

    def _quantified(self, is_all: bool, items: Iterator[Any]) -> Any:
        """`any` or `all`, of items that can be evaluated whatever those before them are."""
        combined: Any = is_all
        for item in items:
            if (truth := self._stager.truth(item)) is (not is_all):
                return truth
            if truth is not is_all:
                combined = (
                    truth
                    if combined is is_all
                    else (operator.and_ if is_all else operator.or_)(combined, truth)
                )
        return combined

    def _extreme(self, line: _Line, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        beats = operator.gt if function is builtins.max else operator.lt

        def better(best: Any, other: Any, key: Callable[[Any], Any] = lambda x: x) -> Any:
            return self.choose(line, beats(key(other), key(best)), lambda: other, lambda: best)

        if len(args) == 1 and not kwargs and type(found := args[0]) is GrowingList:
            scalars.require(found.length > 0, "ValueError: min() or max() of an empty list")
            return self._folded(line, found, found[0], better)
        items = list(args[0]) if len(args) == 1 else args
        if items and [*kwargs] == ["key"] and kwargs["key"]:
            pairs = ((kwargs["key"](x), x) for x in items)
            return functools.reduce(functools.partial(better, key=operator.itemgetter(0)), pairs)[1]
        # The tracer's own `min` and `max` make a float of an `int` that is compared with one.
        is_mixed = {float, torch.SymInt} <= set(map(type, items))
        if kwargs or not (is_mixed or any(map(scalars.is_inexact_or_tensor, items))):
            return function(items, **kwargs) if len(args) == 1 else function(*args, **kwargs)
        return functools.reduce(better, items)


_EXHAUSTED = object()


def _exhausted() -> object:
    return _EXHAUSTED
