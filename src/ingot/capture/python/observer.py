"""Follows a run of the user's Python, instruction by instruction, through `sys.settrace`.

Everything that the run reaches is tracked in a `Heap`, which is restored afterwards. The run is
stopped just before it uses anything that is not known to be pure, so it has no lasting effect.
"""

import builtins
import contextlib
import functools
import gc
import importlib.util
import inspect
import itertools
import operator
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FrameType, GetSetDescriptorType
from typing import Any, NoReturn, ParamSpec, Protocol, TypeVar

import torch

from ingot import torch_compat
from ingot.capture.python import bytecode, purity
from ingot.capture.python.atomic_operators import AtomicOperators
from ingot.capture.python.bytecode import Attribute, ConstOperand, Free, Global, Local, Operand
from ingot.capture.python.heap import Heap, Restoring
from ingot.capture.python.lookup import UNKNOWN, Lookup
from ingot.capture.python.places import Place, is_a
from ingot.capture.python.purity import Effect
from ingot.errors import UnsupportedError
from ingot.lower import origins
from ingot.lower.diagnostics import format_frame, place_of

OBSERVER = ContextVar["Observer | None"]("observer", default=None)
"""The observer of the run under way. A jitted function that is called in it is inlined."""

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_GETTER_CLASSES = (operator.attrgetter, operator.methodcaller)
_REFLECTIVE = (
    *(getattr, hasattr, setattr, delattr, vars, dir, globals, eval, exec),
    *(inspect.getattr_static, inspect.getmembers, *_GETTER_CLASSES),
)
_TYPE_TESTS = ("isinstance", "type", "is_tensor")
_IMPORT = "_find_and_load"
"""The function of `importlib` that runs a module's first import."""
_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
_ATTRIBUTE_IN_TEMPLATE = re.compile(r"\{[^{}:!]*\.")
_ATTRIBUTE_WRITERS = ("setattr", "delattr", "__setattr__", "__delattr__")


class _Stop(BaseException):
    """Ends a run. It is not an `Exception`, so that the model does not catch it."""


@dataclass(frozen=True)
class _CodeInfo:
    code: CodeType
    is_followed: bool
    is_special: bool
    """Whether a call of it needs attention even if it is not followed."""
    reached: dict[int, bytecode.Access | None] = field(default_factory=dict)
    """The instructions that have run, by offset."""


class RunListener(Protocol):
    """Hears of what may need a function to be rewritten. It may stop the run."""

    def note_round(self, frame: FrameType, rounds: int) -> None:
        """A `for` loop has had this many rounds that ran operators."""

    def note_guard(self, frame: FrameType) -> None:
        """A frame is about to restrict a dynamic size."""

    def note_question(self, frame: FrameType, is_about_truth: bool = False) -> None:
        """A frame is about to ask for the type or the identity of a value, such as `is True`."""

    def note_store(self, frame: FrameType, owner: Any) -> None:
        """An attribute of an object is about to be assigned."""


class Observer:
    def __init__(
        self,
        tolerated: Collection[Effect],
        given: Collection[Place] = (),
        admits_tracing: bool = True,
        is_eager: bool = False,
        restores: Restoring = Restoring.NOTHING,
    ) -> None:
        """Unless `admits_tracing`, `is_compiling()` tells the user's code that it runs eagerly.

        With `is_eager` no function mode is installed, since some of PyTorch's layers would notice
        it.
        """
        self.heap = Heap(self._check_purity, self._current_line, given, restores)
        self.queries: dict[Callable[[], object], None] = {}
        """The PyTorch functions through which the run may have read a global setting."""
        self.names: set[str] = set()
        """The names of the attributes and globals that the run read."""
        self.names_on_tensors: set[str] = set()
        """The custom attributes that the run looked for on fake tensors."""
        self.data_aliases: dict[int, torch.Tensor] = {}
        """By `id`, what `.data` has given. In eager, a write to it changes no version."""
        self.asked_if_traced = False
        self.identity_test: traceback.FrameSummary | None = None
        """The first line that may have asked whether two tensors are the same object."""
        self.operator_count = 0
        self.listener: RunListener | None = None
        self._loops: dict[tuple[int, int], tuple[int, int]] = {}
        """By frame and line: a loop's rounds that ran operators, and the last `operator_count`."""
        self._tolerated, self._admits_tracing = tolerated, admits_tracing
        self._mode = contextlib.nullcontext() if is_eager else AtomicOperators(self)
        self._allows_output = Effect.OUTPUT in tolerated
        self._codes: dict[int, _CodeInfo] = {}
        """Keyed by `id`, since the hash of a code object is recomputed each time."""
        self._lookup, self._reads_everything = Lookup(self.heap), False
        self._instructions: list[tuple[CodeType, int]] = []
        self._pure: dict[int, object] = {}
        self._is_muted = False
        self._is_resolved = False
        """Whether the builtin being loaded is only the callee of a call that `_reflect` handles."""
        self._frame: FrameType | None = None
        self._refusal: UnsupportedError | None = None

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """On exit, restores whatever the runs inside have changed."""
        try:
            yield
        finally:
            self.heap.restore()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function under observation. If it existed before, `take` it first."""
        previous, token = sys.gettrace(), OBSERVER.set(self)
        sys._getframe().f_trace_opcodes = True  # Otherwise Python 3.12 sends no opcode events.
        try:
            with self._mode, _without_gc():
                sys.settrace(self._on_call)
                try:
                    result = origins.call_model(function, *args, **kwargs)
                    has_steps = self._frame is None or bool(self._instructions)
                    is_complete = has_steps and sys.gettrace() == self._on_call
                finally:
                    sys.settrace(previous)
        except _Stop:
            pass
        finally:
            self._frame = None
            OBSERVER.reset(token)
        if self._refusal:
            raise self._refusal
        if not is_complete:
            raise UnsupportedError("the model starts a debugger or a tracer; do that outside it")
        return result

    def take(self, value: object, path: str) -> None:
        """Tracks an object that the run starts with."""
        with contextlib.suppress(_Stop):
            self.heap.use(value, path)
        if self._refusal:
            raise self._refusal

    def refuse(self, action: str, remedy: str) -> NoReturn:
        """Stops the run, with an error that names its current line."""
        place = place_of(traceback.extract_stack()) if self._frame else ""
        self._refusal = self._refusal or UnsupportedError(f"the model {action}{place}; {remedy}")
        raise _Stop

    @property
    def path(self) -> list[tuple[CodeType, int]]:
        """The model's own instructions that ran, in order of first execution."""
        return [x for x in self._instructions if not origins.is_framework_file(x[0].co_filename)]

    def took_same_path(self, other: "Observer", other_failed: bool = False) -> bool:
        """Whether the user's own code ran the same instructions under both observers.

        Installed packages are ignored, since they may rightly test for tracers. So is a function
        that only one run entered, as its call site counts already, and tracers run generated code
        only when their caches miss. If `other_failed`, this run need only cover the other's path.
        """
        shared = {code for code, _ in self.path} & {code for code, _ in other.path}
        own = {code for code in shared if not origins.installed_package(code.co_filename)}
        ours, theirs = ({x for x in each.path if x[0] in own} for each in (self, other))
        return ours >= theirs if other_failed else ours == theirs

    def _last_shared_line(self, other: "Observer") -> str:
        """The model's last line before the two runs diverged, as a phrase for a message."""
        pairs = zip(self.path, other.path, strict=False)
        shared = [ours for ours, _ in itertools.takewhile(lambda pair: operator.eq(*pair), pairs)]
        if not shared:
            return ""
        code, offset = shared[-1]
        lines = (line for start, end, line in code.co_lines() if start <= offset < end)
        return format_frame(traceback.FrameSummary(code.co_filename, next(lines), ""))

    def divergence(self, eager: "Observer") -> UnsupportedError:
        """The error for a trace whose results are not those of an eager run."""
        place = self._last_shared_line(eager)
        return UnsupportedError(
            f"the model does something else when it is traced than in eager{place}, as after "
            "is_compiling, or a test of a tensor's or a size's type; take that test out"
        )

    def line_of(self, path: str) -> str:
        """The model's line that first read `path` or its container, as a phrase for a message."""
        places = (x for x, line in self.heap.reads.items() if line and path.startswith(x.path))
        if (place := max(places, key=lambda x: len(x.path), default=None)) is None:
            return ""
        file, line = self.heap.reads[place]
        return format_frame(traceback.FrameSummary(file, line, ""))

    def _current_line(self) -> tuple[str, int] | None:
        frame = self._frame
        while frame and origins.is_framework_file(frame.f_code.co_filename):
            frame = None if frame.f_code is origins.call_model.__code__ else frame.f_back
        return (frame.f_code.co_filename, frame.f_lineno) if frame else None

    def _read_unexecuted(self, frame: FrameType) -> None:
        """Reads all that a frame's callbacks could read, as Dynamo interprets them unseen."""
        pending = [(x, frame.f_globals) for x in frame.f_code.co_consts if is_a(x, CodeType)]
        seen: set[CodeType] = set()
        while pending := pending or [
            (x.__code__, x.__globals__)
            for x in self.heap.unentered_functions()
            if x.__code__ not in seen and self._info(x.__globals__, x.__code__).is_followed
        ]:
            code, namespace = pending.pop()
            seen.add(code)
            self.heap.enter(code)
            pending += ((x, namespace) for x in code.co_consts if is_a(x, CodeType))
            self._lookup.all_named(code, namespace)

    def _check_purity(self, value: Any) -> None:
        if id(value) in self._pure:
            return
        if value is sys.modules and self._frame:  # The code may test for any module that it names.
            for name in (x for x in self._frame.f_code.co_consts if is_a(x, str)):
                self.heap.read(self.heap.globals(value).place(name))
        if any(value is x for x in _REFLECTIVE) or type(value) in _GETTER_CLASSES:
            if not self._is_resolved:
                self._reflect_on_everything(value)
            return
        self._pure[id(value)] = value
        if purity.is_query(value):
            self.queries[value] = None
        elif effect := purity.effect_of(value):
            self._refuse_unless_tolerated(effect, purity.name_of(value))
        elif purity.reads_itself_unobserved(value):
            self._lookup.all_attributes(value)

    def _refuse_unless_tolerated(self, effect: Effect, name: str) -> None:
        module = self._frame.f_globals.get("__name__") if self._frame else ""
        effect = Effect.OUTPUT if purity.is_for_output(str(module)) else effect
        if effect not in self._tolerated:
            action, remedy = effect.value
            self.refuse(action.format(name=name), remedy)

    def _reflect_on_everything(self, function: object) -> None:
        if function in (globals, eval, exec) and self._frame:
            self.heap.use(self.heap.globals(self._frame.f_globals).live, "globals()")
        else:
            self._reads_everything = True
        self._lookup.store(UNKNOWN, None)

    def _info(self, namespace: dict[str, Any], code: CodeType) -> "_CodeInfo":
        if (info := self._codes.get(id(code))) is None:
            module = str(namespace.get("__name__"))
            is_special = (
                code in (*torch_compat.TRACING_QUERIES, *torch_compat.COMPILES_CALLBACKS)
                or code is _READS_ENVIRONMENT
                or code.co_name == _IMPORT
                or module == "logging"
                or torch_compat.chooses_kernels(module, code.co_name)
            )
            is_followed = purity.is_observed(module, code.co_qualname, self._allows_output)
            info = self._codes[id(code)] = _CodeInfo(code, is_followed, is_special)
        return info

    def _on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        if self._is_muted:
            return None
        code, caller = frame.f_code, frame.f_back
        info, is_known = self._info(frame.f_globals, code), self.heap.has_function(code)
        if not (info.is_followed or info.is_special or is_known):
            return None
        is_from_model = caller is not None and caller.f_trace == self._on_step
        if code in torch_compat.TRACING_QUERIES and is_from_model and caller:
            return self._answer_if_traced(frame, caller)
        if code in torch_compat.COMPILES_CALLBACKS or code.co_name == _IMPORT:
            if caller and is_from_model and code in torch_compat.COMPILES_CALLBACKS:
                self._read_unexecuted(caller)
            return self._until_return(frame, self._muted())
        if code is _READS_ENVIRONMENT and is_from_model:
            self._frame, variable = frame, str(frame.f_locals[code.co_varnames[1]])
            file, _ = self._current_line() or ("", 0)
            if not purity.configures_package(variable, file):
                self._refuse_unless_tolerated(Effect.ENVIRONMENT, variable)
        module = str(frame.f_globals.get("__name__"))
        # Log handlers are arbitrary code outside the model, and tracers log too.
        is_logging = module == "logging" and (self._allows_output or not is_from_model)
        if is_logging or torch_compat.chooses_kernels(module, code.co_name):
            return self._until_return(frame, self._muted())
        if not info.is_followed:
            if is_known and (is_from_model or self.heap.unentered_functions(code)):
                name = f"{module}.{code.co_qualname}"
                if effect := purity.effect_by_name(name):
                    self._refuse_unless_tolerated(effect, name)
            return None
        is_model = is_known or torch_compat.is_model_code(module, code.co_qualname)
        if not (is_from_model or is_model) and purity.is_infrastructure(module):
            return None
        self._frame = frame
        self.heap.enter(code)
        frame.f_trace = self._on_step
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return self._on_step

    def _on_step(self, frame: FrameType, event: str, _argument: object) -> Any:
        if event == "opcode":
            info, offset = self._codes[id(frame.f_code)], frame.f_lasti
            if offset not in info.reached:
                info.reached[offset] = bytecode.accesses(info.code).get(offset)
                self._instructions.append((info.code, offset))
            if self._reads_everything:
                self._lookup.all_attributes(UNKNOWN)
            if access := info.reached[offset]:
                self._frame = frame
                self._follow(frame, access)
        return self._on_step

    def _follow(self, frame: FrameType, access: bytecode.Access) -> None:
        heap, lookup = self.heap, self._lookup
        if isinstance(access, Global | Attribute):
            self.names.add(access.name)
            value = self._evaluate(frame, access)
            is_test = access.name == "__class__" or (
                access.is_called and access.name in _TYPE_TESTS
            )
            if self.listener and is_test:
                self.listener.note_question(frame)
            if access.is_called and is_a(value, type):
                for name in purity.native_constructors(value):
                    if effect := purity.effect_by_name(name):
                        self._refuse_unless_tolerated(effect, name)
        elif isinstance(access, Free):
            # A frame does not expose its cells, so read every cell with that name and value.
            value = frame.f_locals.get(access.name)
            for cell in (x for x in heap.cells[access.name][:] if x.get() is value):
                heap.load(cell, access.next_attr)
        elif isinstance(access, bytecode.AttributeStore):
            self._store(owner := self._evaluate(frame, access.owner), access.name)
            if self.listener:
                self.listener.note_store(frame, owner)
        elif isinstance(access, bytecode.StoreGlobal):
            place = heap.globals(frame.f_globals).place(access.name)
            heap.store(access.name, [place], is_certain=True)
        elif isinstance(access, bytecode.StoreFree):
            cells = heap.cells[access.name]
            heap.store(access.name, cells, is_certain=len(cells) == 1)
        elif isinstance(access, bytecode.ImportFrom):
            name = importlib.util.resolve_name(access.module, frame.f_globals.get("__package__"))
            lookup.attribute(sys.modules.get(name, UNKNOWN), access.name)
        elif isinstance(access, bytecode.Reflection):
            self._reflect(frame, access)
        elif isinstance(access, bytecode.Identity):
            if self.listener:
                self._note_identity_test(self.listener, frame, access.operands)
            if not (self.identity_test or origins.is_framework_file(frame.f_code.co_filename)):
                operands = (self._evaluate(frame, x) for x in access.operands)
                if all(x is UNKNOWN or is_a(x, torch.Tensor) for x in operands):
                    self.identity_test = traceback.extract_stack(frame, limit=1)[0]
        elif isinstance(access, bytecode.LoopStep):
            self._count_round(frame, access.is_start)
        elif isinstance(access, bytecode.MatchClass):
            if self.listener:
                self.listener.note_question(frame, is_about_truth=True)
            self._reads_everything = True
            lookup.all_attributes(UNKNOWN)

    def _note_identity_test(
        self, listener: RunListener, frame: FrameType, operands: Sequence[Operand]
    ) -> None:
        constants = [x.value for x in operands if isinstance(x, ConstOperand)]
        if not constants:
            listener.note_question(frame)
        elif any(type(x) is bool for x in constants):
            values = [self._evaluate(frame, x) for x in operands]
            if any(x is UNKNOWN or is_a(x, torch.SymBool | torch.Tensor) for x in values):
                listener.note_question(frame, is_about_truth=True)

    def _store(self, owner: Any, name: str | None) -> None:
        self._lookup.store(owner, name)
        if name and self.heap.knows(owner) and not is_a(owner, torch.Tensor):
            setter = inspect.getattr_static(type(owner), name, None)
            if is_a(setter, GetSetDescriptorType):  # It is in C, so its effect cannot be undone.
                path = f"{self.heap.path_of(owner)}.{name}"
                self.refuse(f"assigns to {path}", "do that outside the model")

    def _count_round(self, frame: FrameType, is_start: bool) -> None:
        key, now = (id(frame), frame.f_lineno), self.operator_count
        rounds, before = (0, now) if is_start else self._loops.get(key, (0, now))
        self._loops[key] = rounds + (now > before), now
        if self.listener and now > before:
            self.listener.note_round(frame, rounds + 1)

    def note_unbinding(self, tensor: torch.Tensor) -> None:
        """A loop over a tensor starts with `unbind`, which fixes its length."""
        if self.listener and self._frame and isinstance(tensor.shape[0], torch.SymInt):
            self.listener.note_guard(self._frame)

    def _evaluate(self, frame: FrameType, operand: Operand) -> Any:
        if isinstance(operand, Local | Free):
            return frame.f_locals.get(operand.name, UNKNOWN)
        if isinstance(operand, Global):
            self._is_resolved = operand.is_resolved_call
            value = self._lookup.variable(frame.f_globals, operand.name, operand.next_attr)
            self._is_resolved = False
            return value
        if isinstance(operand, Attribute):
            owner = self._evaluate(frame, operand.owner)
            return self._attribute(owner, operand.name, operand.next_attr)
        if isinstance(operand, bytecode.Super):
            implicit = Free("__class__"), Local(next(iter(frame.f_code.co_varnames), ""))
            with contextlib.suppress(TypeError):
                return super(*(self._evaluate(frame, x) for x in operand.arguments or implicit))
        return operand.value if isinstance(operand, ConstOperand) else UNKNOWN

    def _attribute(self, owner: object, name: str, next_attr: str | None = None) -> Any:
        if torch_compat.is_foreign_attribute(owner, name):
            self.names_on_tensors.add(name)
        if name in ("format", "format_map") and is_a(owner, str):
            self._reads_everything |= bool(_ATTRIBUTE_IN_TEMPLATE.search(str(owner)))
        return self._lookup.attribute(owner, name, next_attr)

    def _reflect(self, frame: FrameType, call: bytecode.Reflection) -> None:
        callee, arguments = call.callee, [self._evaluate(frame, x) for x in call.arguments]
        if isinstance(callee, Attribute):
            owner = self._evaluate(frame, callee.owner)
            owner = owner.__self__ if is_a(owner, super) else owner
            # A method called on a class, as in `object.__setattr__(self, ...)`, gets the object.
            arguments = arguments if is_a(owner, type) else [owner, *arguments]
        elif self._evaluate(frame, callee) is not vars(builtins).get(callee.name):
            return
        owner, name, *_ = *arguments, UNKNOWN, UNKNOWN
        name = name if is_a(name, str) else None
        if callee.name in _ATTRIBUTE_WRITERS:
            self._store(owner, name)
        elif name:
            self.names.add(name)
            self._attribute(owner, name)
        elif arguments:
            self._lookup.all_attributes(owner)

    def _answer_if_traced(self, frame: FrameType, caller: FrameType) -> Any:
        if torch_compat.is_optimizer(str(caller.f_globals.get("__name__"))):
            return self._until_return(frame, torch_compat.hiding_compilation())
        if origins.installed_package(caller.f_code.co_filename):
            return None
        self.asked_if_traced = True
        eagerly = torch_compat.hiding_compilation()
        return None if self._admits_tracing else self._until_return(frame, eagerly)

    @contextlib.contextmanager
    def _muted(self) -> Iterator[None]:
        self._is_muted = True
        yield
        self._is_muted = False

    def _until_return(self, frame: FrameType, context: Any) -> Any:
        """Holds a context manager open while a frame runs."""

        def on_event(_frame: FrameType, event: str, _argument: object) -> Any:
            if event == "return":
                context.__exit__(None, None, None)
            return on_event

        context.__enter__()
        frame.f_trace_lines = False
        return on_event


def unobserved(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For Ingot's own work during a run, which observation would only slow down."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(tracer)

    return call


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Suspends garbage collection: unrelated finalizers would be taken for part of the model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
