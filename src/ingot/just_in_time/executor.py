"""The profiling executor: it finds the specialization that serves a call, or makes one."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ingot.capture.program import ONE_TRACE_AT_A_TIME
from ingot.errors import UnsupportedError, warn_user
from ingot.frontend import torch_private
from ingot.just_in_time.graphs import GraphCompiler
from ingot.just_in_time.guards import Guard
from ingot.just_in_time.inputs import Inputs
from ingot.just_in_time.profiling import OBSERVED, profiled
from ingot.just_in_time.specialization import Specialization, specialize
from ingot.options import JitOptions

_MOST_REASONS = 32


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

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or OBSERVED.get():
            return self._source(*args, **kwargs)
        given = None
        for specialization in self.specializations:
            guard = specialization._guard
            if guard.is_flat:
                fits = not kwargs and len(args) == guard.arity
                tensors = guard.passes_quickly(args) if fits else None
            else:
                given = given or Inputs.of(self._names, args, kwargs)
                fits = given.key == guard.key
                tensors = guard.passes_quickly(tuple(given.tensors.values())) if fits else None
            if tensors is not None and specialization._hazards is None:
                # This is `_run`, without the cost of calling it.
                specialization.hits += 1
                return specialization._result(specialization._compiled.run(*tensors))
            if tensors is not None and not _needs_merging(specialization, tensors):
                return self._run(specialization, tensors, args, kwargs)
        return self._search(given or Inputs.of(self._names, args, kwargs), args, kwargs)

    def _run(
        self,
        specialization: Specialization,
        tensors: Sequence[Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if specialization._hazards and (reason := specialization._hazards.found_in(tensors)):
            _count(specialization, reason)
            return self._eagerly(reason, args, kwargs)
        specialization.hits += 1
        return specialization._result(specialization._compiled.run(*tensors))

    def _search(self, given: Inputs, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if torch_private.is_transforming(given.tensors.values()):
            return self._source(*args, **kwargs)
        if any(torch_private.GLOBAL_HOOKS.values()):  # They would fire on a trace's own modules.
            return self._eagerly("a hook is registered for all modules", args, kwargs)
        tried, reasons = list(self.specializations), []
        for specialization in tried:
            outcome = specialization._guard.failure(given)
            if isinstance(outcome, str):
                reasons.append(outcome)
            elif not _needs_merging(specialization, outcome):
                return self._run(specialization, outcome, args, kwargs)
            else:
                reasons.append("it writes to a tensor that is now passed twice")
        for specialization, reason in zip(tried, reasons, strict=True):
            _count(specialization, reason)
        if self._refusal:
            return self._eagerly(self._refusal, args, kwargs)
        if len(tried) >= len(self._kinds):
            last = f", and the last does not fit because {reasons[-1]}" if reasons else ""
            reason = f"it has used up its {len(self._kinds)} specializations"
            return self._eagerly(reason, args, kwargs, f"{last}; `strategy` allows more")
        return self._profile(given, args, kwargs, len(tried))

    def _profile(
        self, given: Inputs, args: Sequence[Any], kwargs: Mapping[str, Any], known: int
    ) -> Any:
        guard, layouts = Guard(given), [(x.shape, x.stride()) for x in given.tensors.values()]
        result, profile = profiled(self._source, args, kwargs)
        with ONE_TRACE_AT_A_TIME:
            newer = self.specializations[known:]  # From other threads.
            served = any(not isinstance(x._guard.failure(given), str) for x in newer)
            if served or self._refusal or len(self.specializations) >= len(self._kinds):
                return result
            try:
                now = Inputs.of(self._names, args, kwargs)
                if now.key != given.key:
                    raise UnsupportedError("it changes a container among its arguments")
                if layouts != [(x.shape, x.stride()) for x in given.tensors.values()]:
                    raise UnsupportedError("it changes the shape of an argument in place")
                kind, call = self._kinds[len(self.specializations)], (args, kwargs)
                made = specialize(kind, self._source, call, given, guard, profile, self._compiler)
                self.specializations.append(made)
            except UnsupportedError as error:
                self._refusal = str(error) if self._options.fallback else None
                self._report(str(error))
                return result
        tensors = guard.failure(given)
        if (
            made._hazards
            and not isinstance(tensors, str)
            and (why := made._hazards.found_in(tensors))
        ):
            self._report(why)
        return result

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


def _needs_merging(specialization: Specialization, tensors: Sequence[Any]) -> bool:
    """One tensor in two roles is no hazard for a trace that knows of it."""
    mutated = specialization._compiled.mutated if len({*map(id, tensors)}) < len(tensors) else ()
    return any(sum(tensors[at] is other for other in tensors) > 1 for at in mutated)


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
