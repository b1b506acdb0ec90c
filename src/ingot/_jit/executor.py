"""The profiling executor: it finds the specialization that serves a call, or makes one."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ingot import torch_compat
from ingot._jit.graphs import GraphCompiler
from ingot._jit.inputs import Inputs
from ingot._jit.specialization import Specialization, specialize
from ingot._jit.tracing import JitCall, Survey
from ingot.capture.program import ONE_TRACE_AT_A_TIME
from ingot.capture.python.observer import OBSERVER
from ingot.errors import UnsupportedError, warn_user
from ingot.options import JitOptions

_MOST_REASONS = 32
_MOST_PASSING_FORMS = 64
_WARMING_UP = ContextVar("warming up", default=False)
"""Whether a jitted function is running eagerly before a trace, which will inline this one."""
_RECOMPUTED = (
    "it draws random numbers under a reentrant checkpoint, whose two runs would draw different "
    "ones; use use_reentrant=False"
)


class Executor:
    def __init__(
        self, source: Callable[..., Any], kinds: Sequence[str], options: JitOptions
    ) -> None:
        self.specializations: list[Specialization] = []
        self._source, self._kinds, self._options = source, kinds, options
        self._compiler = GraphCompiler(options, guards_arguments=True)
        self._names = _parameter_names(source)
        self._refusal: str | None = None
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        """A trace puts fake tensors where the function keeps its state."""
        self._traces_first = False
        self._passing_forms: list[object] = []
        self._is_in_reentrant_checkpoint = False

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or OBSERVER.get():
            return self._source(*args, **kwargs)
        given = None
        for specialization in self.specializations:
            guard = specialization._guard
            if guard.is_flat:
                if kwargs or len(args) != guard.arity:
                    continue
                arguments = args
            elif (given := given or Inputs.of(self._names, args, kwargs)).key == guard.key:
                arguments = tuple(given.tensors.values())
            else:
                continue
            if specialization._is_direct:
                if (inputs := guard.passes_quickly(arguments)) is not None:
                    specialization.hits += 1
                    return specialization._result(specialization._compiled.run(*inputs))
            elif not specialization._replay:
                if (inputs := guard.passes_quickly(arguments)) is not None:
                    return self._run(specialization, inputs, args, kwargs)
            else:
                with self._lock:
                    if (inputs := guard.passes_quickly(arguments)) is not None:
                        return self._run(specialization, inputs, args, kwargs)
        return self._search(given or Inputs.of(self._names, args, kwargs), args, kwargs)

    def _run(
        self,
        specialization: Specialization,
        inputs: Sequence[Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        reason = specialization._hazards and specialization._hazards.found_in(inputs)
        if reason or (specialization._is_random and self._is_recomputed_by_another_route()):
            _count(specialization, reason or _RECOMPUTED)
            return self._eagerly(reason or _RECOMPUTED, args, kwargs)
        specialization.hits += 1
        outputs = specialization._compiled.run(*inputs)
        if specialization._replay:
            (replay, sources), values = specialization._replay, (*inputs, *outputs)
            state = replay.carried.match()
            assert state is not None
            replay.run([values[at] for at in sources], state[1])
        return specialization._result(outputs)

    def _is_recomputed_by_another_route(self) -> bool:
        """A reentrant checkpoint runs a call without gradients, and again with them."""
        if torch_compat.is_in_custom_function():
            self._is_in_reentrant_checkpoint = True
            return True
        return self._is_in_reentrant_checkpoint and (
            torch_compat.is_in_backward() or torch_compat.has_saved_tensor_hooks()
        )

    def _search(self, given: Inputs, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._is_recomputed_by_another_route()
        # A checkpoint's two runs must save the same tensors, so neither may be a warm-up.
        is_saving = torch_compat.has_saved_tensor_hooks()
        is_inlined = _WARMING_UP.get() and not is_saving
        if is_inlined or torch_compat.is_transforming(given.tensors.values()):
            return self._source(*args, **kwargs)
        if any(torch_compat.GLOBAL_HOOKS):  # They would fire on a trace's own modules.
            return self._eagerly("a hook is registered for all modules", args, kwargs)
        with self._lock:
            found = self._serving(given)
            if isinstance(found, list):
                with ONE_TRACE_AT_A_TIME:  # Another thread's trace patches PyTorch's classes.
                    found = self._serving(given)
            if not isinstance(reasons := found, list):
                return self._run(*reasons, args, kwargs)
            for specialization, reason in zip(self.specializations, reasons, strict=True):
                _count(specialization, reason)
            if not self._refusal and len(reasons) < len(self._kinds):
                call = JitCall(self._source, args, kwargs, given)
                if is_saving or self._traces_first:
                    return self._trace_and_run(call, self._is_worthwhile if not is_saving else bool)
                return self._run_and_trace(call)
        if self._refusal:
            return self._eagerly(self._refusal, args, kwargs)
        last = f", and the last does not fit because {reasons[-1]}" if reasons else ""
        reason = f"it has used up its {len(self._kinds)} specializations"
        return self._eagerly(reason, args, kwargs, f"{last}; `strategy` allows more")

    def _serving(self, given: Inputs) -> tuple[Specialization, Sequence[Any]] | list[str]:
        """The first that passes its guard, with its inputs; or why each does not."""
        reasons = []
        for specialization in self.specializations:
            if not isinstance(outcome := specialization._guard.failure(given), str):
                return specialization, outcome
            reasons.append(outcome)
        return reasons

    def _run_and_trace(self, call: JitCall) -> Any:
        """The trace is of the next call, which finds caches filled and lazy layers made."""

        def is_wanted(found: Survey) -> bool:
            # If it has just kept an argument, the next call will find another tensor there.
            kept, _ = found.carried.match() or ((), ())
            self._traces_first |= any(x is y for x in kept for y in given.tensors.values())
            return not self._traces_first and self._is_worthwhile(found)

        given, token = call.given, _WARMING_UP.set(True)
        layouts = [(x.shape, x.stride()) for x in given.tensors.values()]
        try:
            result = self._source(*call.args, **call.kwargs)
        finally:
            _WARMING_UP.reset(token)
        if not isinstance(self._serving(given), list):
            self._traces_first = True  # Its state was not that of a later call.
            return result
        try:
            if Inputs.of(self._names, call.args, call.kwargs).key != given.key:
                raise UnsupportedError("it changes a container among its arguments")
            if layouts != [(x.shape, x.stride()) for x in given.tensors.values()]:
                raise UnsupportedError("it changes the shape of an argument in place")
            made = self._specialize(call, is_wanted)
        except UnsupportedError as error:
            self._refuse(error)
            return result
        if made and made[0]._hazards and (reason := made[0]._hazards.found_in(made[1])):
            self._report(reason)
        return result

    def _trace_and_run(self, call: JitCall, is_wanted: Callable[[Survey], bool]) -> Any:
        try:
            made = self._specialize(call, is_wanted)
        except UnsupportedError as error:
            refusal = error
        else:
            if made is None:
                return self._source(*call.args, **call.kwargs)
            return self._run(*made, call.args, call.kwargs)
        result = self._source(*call.args, **call.kwargs)  # It raises if the call is at fault.
        self._refuse(refusal)
        return result

    def _is_worthwhile(self, found: Survey) -> bool:
        """State that is still filling up gets no code until it has one form, or repeats one."""
        if found.is_steady or found.carried.before in self._passing_forms:
            return True
        self._passing_forms.append(found.carried.before)
        if len(self._passing_forms) > _MOST_PASSING_FORMS:
            paths = ", ".join(place.path for place in found.carried.read)
            raise UnsupportedError(f"its state in {paths} never settles; bound it with a deque")
        return False

    def _specialize(
        self, call: JitCall, is_wanted: Callable[[Survey], bool]
    ) -> tuple[Specialization, Sequence[Any]] | None:
        with ONE_TRACE_AT_A_TIME:
            kind = self._kinds[len(self.specializations)]
            if (made := specialize(kind, call, self._compiler, is_wanted)) is None:
                return None
            inputs = made._guard.failure(call.given)
        if isinstance(inputs, str):
            raise UnsupportedError(f"what it reads changed while it was traced: {inputs}")
        self.specializations.append(made)
        return made, inputs

    def _refuse(self, error: UnsupportedError) -> None:
        reason = str(error).replace("the model ", "it ", 1)
        self._refusal = reason if self._options.fallback else None
        self._report(reason)

    def _eagerly(
        self, reason: str, args: Sequence[Any], kwargs: Mapping[str, Any], detail: str = ""
    ) -> Any:
        self._report(reason, detail)
        return self._source(*args, **kwargs)

    def _report(self, reason: str, detail: str = "") -> None:
        name = getattr(self._source, "__qualname__", type(self._source).__name__)
        if not self._options.fallback:
            raise UnsupportedError(f"ingot.jit cannot compile {name}: {reason}{detail}")
        if reason not in self._warned:
            self._warned.add(reason)
            warn_user(f"ingot.jit runs {name} eagerly: {reason}{detail}")


def _count(specialization: Specialization, reason: str) -> None:
    failures = specialization.failures
    reason = reason if reason in failures or len(failures) < _MOST_REASONS else "other reasons"
    failures[reason] = failures.get(reason, 0) + 1


def _parameter_names(source: Callable[..., Any]) -> list[str]:
    try:
        function = source.forward if isinstance(source, torch.nn.Module) else source
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
