"""The profiling executor: it finds the specialization that serves a call, or makes one."""

import gc
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ingot import torch_compat
from ingot._jit.arguments import AutogradFlags
from ingot._jit.graphs import GraphCompiler
from ingot._jit.guards import layouts
from ingot._jit.hyperparameters import Hyperparameters
from ingot._jit.inputs import CallInputs
from ingot._jit.specialization import Specialization, specialize
from ingot._jit.tracing import JitCall, Survey
from ingot.capture.program import ONE_TRACE_AT_A_TIME
from ingot.capture.python.observer import OBSERVER
from ingot.errors import InputError, UnsupportedError, warn_user
from ingot.options import JitOptions

_MAX_FAILURE_REASONS = 32
_WORTH_COLLECTING = 1 << 25
_MAX_TRANSIENT_FORMS = 64
_WARMING_UP = ContextVar("warming up", default=False)
"""Whether a jitted function is in its eager warm-up. Its trace will inline jitted callees."""
_RECOMPUTED = (
    "it draws random numbers under a reentrant checkpoint, whose two runs would draw different "
    "ones; use use_reentrant=False"
)


class Executor:
    """Runs one jitted function. `kinds` has the kind of each specialization that it may make."""

    def __init__(
        self, source: Callable[..., Any], kinds: Sequence[str], options: JitOptions
    ) -> None:
        self.specializations: list[Specialization] = []
        self._source, self._kinds, self._options = source, kinds, options
        self._compiler = GraphCompiler(options, guards_arguments=True)
        self._names = _parameter_names(source)
        self._refusal: str | None = None
        """Why the function cannot be compiled, once that is known."""
        self._hyperparameters = Hyperparameters()
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        """Held while state is used, since a trace puts fake tensors in its place."""
        self._traces_before_running = False
        """Set once it is known that a warm-up leaves state that the next call would not match."""
        self._transient_forms: list[object] = []
        self._is_in_reentrant_checkpoint = False

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """The fast path. It is written out in full, since each Python call here costs time."""
        if is_dynamo_compiling() or OBSERVER.get():
            return self._source(*args, **kwargs)
        given = None
        for specialization in self.specializations:
            guard = specialization._guard
            if guard.is_flat:
                if kwargs or len(args) != guard.arity:
                    continue
                arguments = args
            elif (given := given or CallInputs.of(self._names, args, kwargs)).key == guard.key:
                arguments = tuple(given.tensors.values())
            else:
                continue
            if specialization._is_direct:
                if (inputs := guard.passes_quickly(arguments)) is not None:
                    specialization.hits += 1
                    return specialization._result(specialization._run(*inputs))
            elif not specialization._replay:
                if (inputs := guard.passes_quickly(arguments)) is not None:
                    return self._run(specialization, inputs, args, kwargs)
            else:
                with self._lock:
                    if (inputs := guard.passes_quickly(arguments)) is not None:
                        return self._run(specialization, inputs, args, kwargs)
        return self._slow_call(given or CallInputs.of(self._names, args, kwargs), args, kwargs)

    def _run(
        self,
        specialization: Specialization,
        inputs: Sequence[Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        hazards, defers = specialization._hazards, specialization._compiled.checks_overlap
        reason = hazards and hazards.found_in(inputs, overlap_too=not defers)
        if not reason and specialization._is_random and self._track_reentrant_checkpoint():
            reason = _RECOMPUTED
        if not reason:
            try:
                return specialization._call(inputs)
            except InputError:
                if not (defers and hazards and (reason := hazards.found_in(inputs))):
                    raise
        _count_failure(specialization, reason)
        return self._run_eagerly(reason, args, kwargs)

    def _track_reentrant_checkpoint(self) -> bool:
        """Returns whether this call is one of the two runs of a reentrant checkpoint.

        The first has no gradients, so the two would use different specializations.
        """
        if torch_compat.is_in_custom_function():
            self._is_in_reentrant_checkpoint = True
            return True
        return self._is_in_reentrant_checkpoint and (
            torch_compat.is_in_backward() or torch_compat.has_saved_tensor_hooks()
        )

    def _slow_call(self, given: CallInputs, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Checks the full guards. If none passes, it specializes or runs eagerly."""
        self._track_reentrant_checkpoint()
        # A checkpoint's two runs must save the same tensors, so neither may be a warm-up.
        has_saved_tensor_hooks = torch_compat.has_saved_tensor_hooks()
        is_inlined = _WARMING_UP.get() and not has_saved_tensor_hooks
        if is_inlined or torch_compat.is_transforming(given.tensors.values()):
            return self._source(*args, **kwargs)
        if any(torch_compat.GLOBAL_HOOKS):  # They would fire on a trace's own modules.
            return self._run_eagerly("a hook is registered for all modules", args, kwargs)
        with self._lock:
            found = self._find_match(given)
            if isinstance(found, list):
                with ONE_TRACE_AT_A_TIME:  # Another thread's trace patches PyTorch's classes.
                    found = self._find_match(given)
            if not isinstance(found, list):
                return self._run(*found, args, kwargs)
            reasons = found
            for specialization, reason in zip(self.specializations, reasons, strict=True):
                _count_failure(specialization, reason)
            if not self._refusal and len(reasons) < len(self._kinds):
                call = JitCall(self._source, args, kwargs, given, self._hyperparameters)
                if has_saved_tensor_hooks:
                    return self._trace_and_run(call, lambda _: True)
                if self._traces_before_running:
                    return self._trace_and_run(call, self._is_worthwhile)
                return self._run_and_trace(call)
        if self._refusal:
            return self._run_eagerly(self._refusal, args, kwargs)
        last = f", and the last does not fit because {reasons[-1]}" if reasons else ""
        reason = f"it has used up its {len(self._kinds)} specializations"
        return self._run_eagerly(reason, args, kwargs, f"{last}; `strategy` allows more")

    def _find_match(self, given: CallInputs) -> tuple[Specialization, list[Any]] | list[str]:
        """Returns the first specialization whose guard passes, with its inputs; or each failure."""
        reasons = []
        for specialization in self.specializations:
            if not isinstance(outcome := specialization._guard.failure(given), str):
                return specialization, outcome
            reasons.append(outcome)
        return reasons

    def _run_and_trace(self, call: JitCall) -> Any:
        """Runs eagerly and then traces, so that the trace finds caches and lazy layers ready."""
        tensors, token = list(call.given.tensors.values()), _WARMING_UP.set(True)
        before, flags = layouts(tensors), AutogradFlags(tensors)
        try:
            result = self._source(*call.args, **call.kwargs)
        finally:
            _WARMING_UP.reset(token)
        with flags.restored():
            self._trace_after_running(call, is_reshaped=before != layouts(tensors))
        return result

    def _trace_after_running(self, call: JitCall, is_reshaped: bool) -> None:
        given = call.given

        def is_wanted(found: Survey) -> bool:
            # If the state now holds one of the arguments, the next call will not alias it.
            kept, _ = found.carried.match() or ((), ())
            self._traces_before_running |= any(x is y for x in kept for y in given.tensors.values())
            return not self._traces_before_running and self._is_worthwhile(found)

        if not isinstance(self._find_match(given), list):
            self._traces_before_running = True  # The warm-up led to a state that has code already.
            return
        try:
            if CallInputs.of(self._names, call.args, call.kwargs).key != given.key:
                raise UnsupportedError("it changes a container among its arguments")
            if is_reshaped:
                raise UnsupportedError("it changes the shape of an argument in place")
            made = self._specialize(call, is_wanted)
        except UnsupportedError as error:
            self._refuse(error)
            return
        if made:
            specialization, inputs = made
            if specialization._hazards and (reason := specialization._hazards.found_in(inputs)):
                self._report(reason)

    def _trace_and_run(self, call: JitCall, is_wanted: Callable[[Survey], bool]) -> Any:
        try:
            made = self._specialize(call, is_wanted)
        except UnsupportedError as error:
            refusal = error
        else:
            if made is None:
                return self._source(*call.args, **call.kwargs)
            return self._run(*made, call.args, call.kwargs)
        result = self._source(*call.args, **call.kwargs)  # This raises if the call itself is wrong.
        self._refuse(refusal)
        return result

    def _is_worthwhile(self, found: Survey) -> bool:
        """Whether to compile. State that is filling up must first settle, or repeat a form."""
        if found.is_steady or found.carried.before in self._transient_forms:
            return True
        self._transient_forms.append(found.carried.before)
        if len(self._transient_forms) > _MAX_TRANSIENT_FORMS:
            paths = ", ".join(place.path for place in found.carried.read)
            raise UnsupportedError(f"its state in {paths} never settles; bound it with a deque")
        return False

    def _specialize(
        self, call: JitCall, is_wanted: Callable[[Survey], bool]
    ) -> tuple[Specialization, list[Any]] | None:
        with ONE_TRACE_AT_A_TIME:
            kind = self._kinds[len(self.specializations)]
            if (made := specialize(kind, call, self._compiler, is_wanted)) is None:
                return None
            inputs = made._guard.failure(call.given)
        if isinstance(inputs, str):
            raise UnsupportedError(f"what it reads changed while it was traced: {inputs}")
        self.specializations.append(made)
        # A trace leaves cycles that hold its inputs, such as gradients that a step will replace.
        dense = (x for x in inputs if torch.is_tensor(x) and x.layout is torch.strided)
        if sum(x.nbytes for x in dense) > _WORTH_COLLECTING:
            gc.collect()
        return made, inputs

    def _refuse(self, error: UnsupportedError) -> None:
        reason = str(error).replace("the model ", "it ", 1)
        self._refusal = reason if self._options.fallback else None
        self._report(reason)

    def _run_eagerly(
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


def _count_failure(specialization: Specialization, reason: str) -> None:
    failures = specialization.failures
    if reason not in failures and len(failures) >= _MAX_FAILURE_REASONS:
        reason = "other reasons"
    failures[reason] = failures.get(reason, 0) + 1


def _parameter_names(source: Callable[..., Any]) -> list[str]:
    try:
        function = source.forward if isinstance(source, torch.nn.Module) else source
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
