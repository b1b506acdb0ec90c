"""A compiled model as Python calls it."""

import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any, NoReturn, TypeGuard

from ingot.artifacts.file.conventions import conventions_from_json, conventions_to_json
from ingot.errors import FormatError, InputError
from ingot.ir.convention import Convention, Fixed, Leaf, Tree, task_among
from ingot.runtime import operands, result_types, tasks, trees
from ingot.runtime.generation import Generation
from ingot.runtime.pickling import PickledProgram
from ingot.runtime.sessions import Sessions, requested_threads
from ingot.runtime.shared_library import EntryInfo, LoadedProgram
from ingot.runtime.texts import split_texts
from ingot.runtime.transcription import Transcription
from ingot.runtime.trees import Restructure


class EntryPoint:
    """One entry point of a model."""

    def __init__(
        self,
        sessions: Sessions,
        signature: EntryInfo,
        convention: Convention,
        restructure: Restructure | None,
        tensors_by_default: bool,
    ) -> None:
        self.signature = signature
        self.is_profiling: Callable[[], bool] | None = None
        """Tells whether PyTorch's profiler is on. `ingot.compile` sets it; `load` has no torch."""
        self.convention, self.restructure = convention, restructure
        self._caller = sessions.caller(signature)
        arguments = [tree for _, tree in convention.parameters]
        ports = [leaf for tree in arguments for leaf in trees.leaves(tree) if type(leaf) is Leaf]
        results = [leaf for leaf in trees.leaves(convention.result) if type(leaf) is Leaf]
        if (len(ports), len(results)) != (len(signature.inputs), len(signature.outputs)):
            raise ValueError(f"the convention of '{signature.name}' does not fit its ports")
        self._scalars = [index for index, leaf in enumerate(ports) if leaf.scalar]
        self._complex_inputs = [index for index, leaf in enumerate(ports) if leaf.complex]
        self._complex_outputs = {index for index, leaf in enumerate(results) if leaf.complex}
        self._always_tensors = tensors_by_default and len(self._scalars) == len(ports)

        self._result: Callable[[tuple[Any, ...]], Any]
        if convention.result == Leaf():
            self._result = itemgetter(0)
        else:
            self._result = trees.result_builder(convention.result, restructure)

    def as_function(self) -> Callable[..., Any]:
        """Returns a function with the same arguments and result as the source."""
        arguments = [tree for _, tree in self.convention.parameters]
        is_port = [tree == Leaf() for tree in arguments]
        constants = {at: x.value for at, x in enumerate(arguments) if _is_simple_constant(x)}
        is_flat = self.convention.positional == len(arguments) == sum(is_port) + len(constants)
        if not (is_flat and any(is_port)) or self._complex_outputs or self.convention.ordered:
            return self._call
        on_arrays = partial(self._caller.with_fast_path, sum(is_port), self._result)
        if not constants:
            return on_arrays(self._call_flat)
        on_ports = on_arrays(lambda *inputs: self._profiled(self._run_flat, inputs))

        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != len(is_port):
                return self._call(*args, **kwargs)
            for at, value in constants.items():
                if type(args[at]) is not type(value) or args[at] != value:
                    return self._call(*args)
            return on_ports(*compress(args, is_port))

        return call

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._profiled(self.run, trees.flatten_arguments(self.convention, args, kwargs))

    def _call_flat(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like `_call`, where each argument is a tensor that needs no conversion."""
        if kwargs or len(args) != len(self.convention.parameters):
            return self._call(*args, **kwargs)
        return self._profiled(self._run_flat, args)

    def _profiled(self, run: Callable[[Sequence[Any]], Any], inputs: Sequence[Any]) -> Any:
        if self.is_profiling is None or not self.is_profiling():
            return self._result(run(inputs))
        with sys.modules["torch"].profiler.record_function(f"ingot::{self.signature.name}"):
            return self._result(run(inputs))

    def _run_flat(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return operands.run(self._caller, self.signature, inputs, tensors=False)

    def run(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Runs on one value for each input port, and returns one for each output port."""
        values = list(inputs)
        for index in self._scalars:
            values[index] = operands.scalar_array(self.signature.inputs[index], values[index])
        for index in self._complex_inputs:
            values[index] = operands.as_pairs(self.signature.inputs[index], values[index])
        outputs = None if self._always_tensors else self._caller.on_arrays(tuple(values))
        if outputs is None:
            outputs = operands.run(self._caller, self.signature, values, self._always_tensors)
        return tuple(
            operands.as_complex(output) if index in self._complex_outputs else output
            for index, output in enumerate(outputs)
        )


def _is_simple_constant(tree: Tree) -> TypeGuard[Fixed]:
    """Whether an argument must be one value, which its type and `==` tell from all others."""
    return isinstance(tree, Fixed) and type(tree.value) in (int, bool, str, type(None))


@dataclass
class _Seeding:
    """Lets `torch.manual_seed` govern a compiled model, as it does the source."""

    sessions: Sessions
    follows_torch: bool

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.follows_torch and (torch := sys.modules.get("torch")):
            self.sessions.seed(int(operands.seed_from(torch)))
        return function(*args, **kwargs)


class Model:
    """A compiled model, from `ingot.compile` or `ingot.load`. Call it like its source.

    It takes torch tensors or NumPy arrays, and returns the kind that it was given. Several threads
    may call it at once; a model with state takes their calls one at a time. A pickle of it holds
    its code, weights and state, so whoever loads that needs no files, PyTorch or compiler.
    """

    __iter__ = None  # Otherwise Python would iterate by calling `__getitem__` from 0 up.

    def __init__(
        self, sessions: Sessions, entries: Mapping[str, EntryPoint], tensors_by_default: bool
    ) -> None:
        self._sessions = sessions
        self._entries, self._tensors_by_default = entries, tensors_by_default
        self._functions = {name: entry.as_function() for name, entry in entries.items()}
        self._seeding = _Seeding(sessions, follows_torch=tensors_by_default)
        if sessions.is_random and tensors_by_default:
            self._functions = {
                name: partial(self._seeding.call, function)
                for name, function in self._functions.items()
            }
        default = next(iter(entries)) if len(entries) == 1 else "forward"
        self._default = self._functions.get(default) or partial(_ask_for_entry, list(entries))
        if (task := task_of(self)) == "generate":
            self._default = Generation(self._functions, sessions.reset)
        elif task == "transcribe":
            self._default = Transcription(self._functions, sessions.reset)
        elif task in tasks.CALLERS:
            self._default = tasks.CALLERS[task](self._functions)
        elif task:
            raise FormatError(f"the model's task, {task!r}, needs a newer Ingot")

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    else:
        # A Python method would double the time of a small model's call.
        __call__ = property(attrgetter("_default"), doc="Runs the only entry point, or forward.")

    def __getitem__(self, entry: str) -> Callable[..., Any]:
        """Returns the entry point of that name."""
        if entry not in self._entries:
            raise InputError(f"there is no entry point {entry!r}; there are {list(self._entries)}")
        return self._functions[entry]

    @property
    def labels(self) -> list[str]:
        """The name of each class, for the tasks `classify` and `detect`."""
        if not task_of(self) or "labels" not in self._entries:
            raise AttributeError("only a model for the task 'classify' or 'detect' has labels")
        return split_texts(**self._functions["labels"]())

    @property
    def sample_rate(self) -> int:
        """The samples in a second, for the task `transcribe`."""
        if not isinstance(self._default, Transcription):
            raise AttributeError("only a model for the task 'transcribe' has a sample rate")
        return self._default.sample_rate

    def stream(self, prompt: Any, **settings: Any) -> Iterator[str]:
        """Yields the new text in pieces, for the task `generate`. To cancel, stop asking."""
        if not isinstance(self._default, Generation):
            raise InputError("only a model for the task 'generate' can stream")
        return self._default.stream(prompt, **settings)

    def reset(self) -> None:
        """Puts the state back to what it was when the model was compiled."""
        self._sessions.reset()

    def save_state(self) -> bytes:
        """Returns the current state, for `restore_state` in Python or in C."""
        return self._sessions.save_state()

    def restore_state(self, saved: bytes | bytearray | memoryview) -> None:
        """Restores a state that any build of this model saved. A failure changes nothing."""
        if not isinstance(saved, bytes | bytearray | memoryview):
            raise InputError(
                f"the state is a {type(saved).__name__}, expected bytes from save_state"
            )
        self._sessions.restore_state(bytes(saved))

    def seed(self, seed: int) -> None:
        """Seeds the model's random operators. From then on they ignore PyTorch's generator."""
        if not isinstance(seed, numbers.Integral):
            raise InputError(f"the seed is {seed!r}, expected a whole number")
        self._seeding.follows_torch = False
        self._sessions.seed(int(seed))

    def __reduce__(self) -> tuple[Any, ...]:
        conventions = {name: entry.convention for name, entry in self._entries.items()}
        outlines = {
            name: result_types.outline_of(entry.restructure, entry.convention.result)
            for name, entry in self._entries.items()
            if entry.restructure
        }
        program, threads = PickledProgram(self._sessions.program), self._sessions.requested_threads
        conventions_json = conventions_to_json(conventions)
        arguments = program, conventions_json, outlines, threads, self._tensors_by_default
        return _unpickled, arguments, self.__getstate__()

    def __getstate__(self) -> tuple[bytes | None, bool]:
        has_state = self._sessions.program.has_state
        return self.save_state() if has_state else None, self._seeding.follows_torch

    def __setstate__(self, state: tuple[bytes | None, bool]) -> None:
        saved, self._seeding.follows_torch = state
        if saved is not None:
            self.restore_state(saved)

    def __copy__(self) -> "Model":
        """Returns a model with its own state. Code and weights are immutable, and shared."""
        copy = make_model(
            self._sessions.program,
            {name: entry.convention for name, entry in self._entries.items()},
            threads=self._sessions.requested_threads,
            restructure={k: x.restructure for k, x in self._entries.items() if x.restructure},
            tensors_by_default=self._tensors_by_default,
        )
        for name, entry in copy._entries.items():
            entry.is_profiling = self._entries[name].is_profiling
        copy.__setstate__(self.__getstate__())
        return copy

    def __deepcopy__(self, _memo: object) -> "Model":
        return self.__copy__()

    def __repr__(self) -> str:
        return f"<ingot.Model with entry points {list(self._entries)}>"


def _unpickled(
    program: LoadedProgram,
    conventions_json: bytes,
    outlines: Mapping[str, bytes | None],
    threads: int | None,
    tensors_by_default: bool,
) -> Model:
    conventions = conventions_from_json(conventions_json)
    restructure = {
        name: found
        for name, outline in outlines.items()
        if outline and (found := result_types.restructure_from(outline, conventions[name].result))
    }
    return make_model(
        program,
        conventions,
        threads=requested_threads(threads),
        restructure=restructure,
        tensors_by_default=tensors_by_default,
    )


def _ask_for_entry(names: list[str], /, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise InputError(
        f"the model has the entry points {names}; choose one, as in model[{names[0]!r}](...)"
    )


def entries_of(model: Model) -> Mapping[str, EntryPoint]:
    """Returns the entry points with their ports, for Ingot's own tools."""
    return model._entries


def task_of(model: Model) -> str:
    return task_among(entry.convention for entry in model._entries.values())


def program_of(model: Model) -> LoadedProgram:
    return model._sessions.program


def threads_of(model: Model) -> int:
    return model._sessions.threads


def make_model(
    program: LoadedProgram,
    conventions: Mapping[str, Convention],
    *,
    threads: int | None,
    restructure: Mapping[str, Restructure],
    tensors_by_default: bool,
) -> Model:
    # A runtime of the first release also lists the specializations for small sizes ("@...").
    signatures = [x for x in program.signatures() if not x.name.startswith("@")]
    if {signature.name for signature in signatures} != set(conventions):
        raise ValueError("the conventions do not name the entry points")
    sessions = Sessions(program, threads)
    entries = {
        s.name: EntryPoint(
            sessions, s, conventions[s.name], restructure.get(s.name), tensors_by_default
        )
        for s in signatures
    }
    return Model(sessions, entries, tensors_by_default)
