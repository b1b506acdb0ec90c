"""Decides which functions to rewrite, by learning from the traces that fail.

A model is first traced as it is. Only a function in which Python needs a traced value is rewritten,
so all other code runs untouched. While a trace runs, each such function has its `__code__`
replaced, which reaches it however it is called.
"""

import contextlib
import gc
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from traceback import FrameSummary
from types import CodeType, FrameType
from typing import Any, NoReturn

from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow import arithmetic, emitting, rewriting, syntax_trees
from ingot.capture.flow.choice import LONG_IF_DYNAMIC, LONG_LOOP, OptionalStaging
from ingot.capture.flow.expressions import RewriteRequest
from ingot.capture.flow.lists import GrowingList
from ingot.capture.flow.merging import SharedListStop
from ingot.capture.flow.runtime import FlowRuntime
from ingot.capture.flow.signals import (
    FailedPath,
    RetraceStop,
    SharedWriteStop,
    Site,
    StagingStop,
    UnmergedStop,
    refuse,
)
from ingot.capture.flow.staging import Stager
from ingot.capture.flow.syntax_trees import Definition
from ingot.capture.flow.writes import UncertainWrites
from ingot.capture.python.heap import Heap
from ingot.capture.python.places import is_a
from ingot.errors import UnsupportedError
from ingot.lower import origins
from ingot.lower.diagnostics import format_frame, needs_values, place_of
from ingot.torch_compat import facts

_MOST_SPLITS = 6
"""Each doubles the code after it, so one function may have only so many."""


class Conversion:
    """The rewriting that one source has turned out to need."""

    def __init__(self, optional: OptionalStaging) -> None:
        self._optional, self._must_stage_sizes = optional, False
        self._guarding: list[FrameSummary] = []
        """The lines at which the last trace restricted a dynamic size."""
        self._reached: dict[int, types.FunctionType] = {}
        self._symbols_before: dict[Site, int] = {}
        self._stager: Stager | None = None
        self._heap: Heap | None = None
        self._unreadable: set[Site | None] = set()
        self._forks: dict[Site, set[Site]] = {}
        self.runtime = FlowRuntime(optional, self._forks, self._learn_rewriting)
        self._functions: set[Site] = set()
        """The first line of each outermost function to rewrite."""
        self._splits: set[Site] = set()
        self._deciding: set[Site] = set()
        self._rewritten: dict[CodeType, CodeType | None] = {}
        self._own: dict[int, CodeType] = {}

    @property
    def is_needed(self) -> bool:
        return bool(self._functions)

    def learn(self, failure: BaseException) -> bool:
        """Returns whether a trace that has failed in this way is worth another try."""
        if self._learn_rewriting(failure):
            return True
        error = failure.error if isinstance(failure, FailedPath) else failure
        frames = origins.user_frames(traceback.extract_tb(error.__traceback__))
        return needs_values(error) and any(map(self._decide_at, frames[-1:]))

    def _learn_rewriting(self, failure: BaseException) -> bool:
        """All that a loop learns: if it needs its counter in Python, it had better be unrolled."""
        error = failure.error if isinstance(failure, FailedPath) else failure
        self._note_functions(error)
        if torch_compat.violates_dynamic_shapes(error):
            is_new, self._must_stage_sizes = not self._must_stage_sizes, True
            return any([*map(self.add, self._guarding), is_new and self.is_needed])
        if isinstance(error, UnmergedStop):
            return self._split(error.site) or self._fork(error)
        if isinstance(error, SharedWriteStop):
            return error.site is not None and self._split(error.site)
        if isinstance(error, SharedListStop):
            return any(list(map(self.add, origins.user_frames(error.stack))))
        if (asking := asking_frame(traceback.extract_tb(error.__traceback__))) is None:
            return False
        if isinstance(error, TypeError) and "SymBool" in str(error):
            return self._decide_at(asking)
        return needs_values(error) and self.add(asking)

    def _decide_at(self, frame: FrameSummary) -> bool:
        site = Site(frame.filename, frame.lineno or 0)
        if site in self._deciding:
            return False
        self._deciding.add(site)
        self._rewritten.clear()
        self.add(frame)
        return True

    def note_guard(self, frame: FrameType) -> None:
        """Takes a frame that restricts a dynamic size. An assertion does so rightly."""
        site = Site(frame.f_code.co_filename, frame.f_lineno)
        if not (origins.is_framework_file(site.file) or syntax_trees.only_raises(*site)):
            self._guarding.append(FrameSummary(*site, "", lookup_line=False))
            if self._optional.is_allowed and self.add(self._guarding[-1]):
                self._optional.use()
                raise RetraceStop

    def note_round(self, frame: FrameType, rounds: int) -> None:
        site = Site(frame.f_code.co_filename, frame.f_lineno)
        if rounds == 1:
            self._symbols_before[site] = facts.data_symbol_count()
        is_long = rounds == LONG_LOOP or (
            rounds == LONG_IF_DYNAMIC and facts.data_symbol_count() > self._symbols_before[site]
        )
        if (
            is_long
            and not origins.is_framework_file(site.file)
            and self._optional.is_allowed
            and self.add(FrameSummary(*site, ""))
        ):
            self._optional.use()
            raise RetraceStop

    def note_question(self, frame: FrameType, is_about_truth: bool = False) -> None:
        """Only rewritten code gives the right type and identity for a merged or symbolic value."""
        file, stager = frame.f_code.co_filename, self._stager
        if not stager or origins.is_framework_file(file):
            return
        values, is_own = list(frame.f_locals.values()), not origins.installed_package(file)
        if not stager.is_staging:
            is_concerned = is_about_truth and is_own and facts.has_numbers_from_data()
        else:
            # The comparison with eager checks the example's path alone.
            is_concerned = is_own and (stager.regions.depth > 0 or is_about_truth)
            is_concerned |= any(stager.log.is_merged(x) or type(x) is GrowingList for x in values)
        if is_concerned and self.add(FrameSummary(file, frame.f_lineno, "")):
            raise RetraceStop

    def note_store(self, frame: FrameType, owner: Any) -> None:
        is_in_region = self._stager and self._stager.is_staging and self._stager.regions.depth
        if (
            is_in_region
            and is_a(owner, Tensor)
            and not origins.is_framework_file(frame.f_code.co_filename)
        ):
            refuse("sets an attribute of a tensor on some paths only", "keep that in a variable")

    def _follow_writes(self) -> NoReturn:
        frames = origins.user_frames(traceback.extract_stack())
        raise RetraceStop if any(map(self.add, reversed(frames))) else SharedWriteStop(None)

    def _note_functions(self, error: BaseException | None) -> None:
        """A code object does not know its functions, so all that a trace has reached are kept."""
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__)) if error else ()
        running = (x for frame in frames for x in gc.get_referents(frame))
        for value in (*running, *(self._heap.functions() if self._heap else ())):
            if type(value) is types.FunctionType:
                self._reached[id(value)] = value

    def add(self, frame: FrameSummary) -> bool:
        """Has the function at a line rewritten. Returns False if it is already, or cannot be."""
        site = Site(frame.filename, frame.lineno or 0)
        function = _outermost_function(site)
        is_new = function is not None and function not in self._functions
        self._functions.update(filter(None, [function]))
        return is_new

    def _split(self, site: Site) -> bool:
        function = _outermost_function(site)
        others = [x for x in self._splits if _outermost_function(x) == function]
        if site in others or len(others) >= _MOST_SPLITS or function is None:
            return False
        self._splits.add(site)
        self._rewritten.clear()
        return True

    def _fork(self, stop: UnmergedStop) -> bool:
        """Keeps a branch's paths apart to the end of the next function outward."""
        frames = origins.user_frames(stop.stack)[::-1]
        functions = {syntax_trees.function_at(x.filename, x.lineno or 0): x for x in frames}
        callers = [x for x in functions if x][stop.is_result and len(functions) > 1 :]
        tried = [at for at, x in enumerate(callers) if stop.site in self._forks.get(x, ())]
        for function in callers[max(tried, default=-1) + 1 :][:1]:
            self._forks.setdefault(function, set()).add(stop.site)
            self.add(functions[function])
            return True
        return False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._guarding.clear()
        files = {x.file for x in self._functions}
        if files:
            self._note_functions(None)
        functions = [x for x in self._reached.values() if x.__code__.co_filename in files]
        with contextlib.ExitStack() as undo:
            for function in functions:
                if id(function.__code__) not in self._own and (
                    code := self._code_for(function.__code__)
                ):
                    undo.callback(setattr, function, "__code__", function.__code__)
                    function.__code__ = code
            yield

    @contextlib.contextmanager
    def staging(
        self, heap: Heap, as_operand: Callable[[Any], Any], differentiates: bool
    ) -> Iterator[Stager]:
        """The context of one call of the model in a trace. For `as_operand`, see `TensorLog`."""
        stager = Stager(lambda: self._must_stage_sizes or self._optional.use())
        stager.log.as_operand = as_operand
        self._heap, self._stager = heap, stager
        if not self.is_needed:
            with (
                torch_compat.overriding_numbers(arithmetic.CORRECTIONS),
                UncertainWrites(self._follow_writes),
            ):
                yield stager
            return
        with stager.running(heap, differentiates), self.runtime.staging_with(stager):
            yield stager

    def explained(self, error: BaseException) -> BaseException:
        """The error to show for a failure that there is nothing to learn from."""
        if isinstance(error, StagingStop):
            return error.refusal
        if isinstance(error, RecursionError) and self.is_needed:
            place = place_of(traceback.extract_tb(error.__traceback__))
            return UnsupportedError(
                f"the model calls itself to a depth that depends on data{place}; use a while loop"
            )
        if needs_values(error) and (
            asking := asking_frame(traceback.extract_tb(error.__traceback__))
        ):
            function = _outermost_function(Site(asking.filename, asking.lineno or 0))
            if function is None or function in self._unreadable:
                return UnsupportedError(
                    f"the model needs the value of a tensor{format_frame(asking)}, in a function "
                    "whose source is missing or has been edited; import it from a file"
                )
        return error

    def _code_for(self, code: CodeType) -> CodeType | None:
        site = Site(code.co_filename, code.co_firstlineno)
        if _outermost_function(site) not in self._functions:
            return None
        if code not in self._rewritten:
            self._rewritten[code] = self._rewrite(code, site)
        return self._rewritten[code]

    def _rewrite(self, code: CodeType, site: Site) -> CodeType | None:
        if (found := syntax_trees.locate(code)) is None:
            if not code.co_name.endswith(("comp>", "<genexpr>")):  # Their function has them.
                self._unreadable.add(_outermost_function(site))
            return None
        lines = ({x.line for x in y if x.file == site.file} for y in (self._splits, self._deciding))
        definition = rewriting.rewritten(found.definition, RewriteRequest(site.file, *lines))
        return self._linked(syntax_trees.compiled(found, definition, code), code)

    def _linked(self, code: CodeType, named: CodeType) -> CodeType:
        """Puts the runtime into the code, and gives each block the name of its function."""

        def linked(constant: Any) -> Any:
            if isinstance(constant, CodeType):
                is_block = constant.co_name.startswith("_ingot")
                return self._linked(constant, named if is_block else constant)
            return (
                self.runtime if type(constant) is str and constant == emitting.RUNTIME else constant
            )

        constants = tuple(map(linked, code.co_consts))
        made = code.replace(
            co_consts=constants, co_name=named.co_name, co_qualname=named.co_qualname
        )
        self._own[id(made)] = made
        return made


def asking_frame(stack: Sequence[FrameSummary]) -> FrameSummary | None:
    """The innermost frame of the model or of PyTorch's layers, as against those of the tracer."""
    frames = (
        x
        for x in reversed(stack)
        if not origins.is_framework_file(x.filename) or torch_compat.is_layer_file(x.filename)
    )
    return next(frames, None)


def _outermost_function(site: Site) -> Site | None:
    nodes = syntax_trees.nodes_around(syntax_trees.tree_of(site.file), site.line)
    first = next((node for node, _ in nodes if isinstance(node, Definition)), None)
    return Site(site.file, syntax_trees.first_line(first)) if first else None
