"""The options of a compilation, as one frozen object."""

import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ingot.errors import IngotError, did_you_mean, warn_user
from ingot.lower.policy.public import Decompositions, operator_names
from ingot.runtime.shared_library import MAX_THREADS

PRECISIONS = ("float32", "bfloat16", "int8", "int4")
TASKS = ("embed", "classify", "detect", "generate", "transcribe")
_MISNAMED_ARGUMENTS = {
    **dict.fromkeys(("dynamic_shapes", "dynamic_axes", "dynamic"), "dynamic_shapes"),
    **dict.fromkeys(("example_inputs", "inputs", "args", "kwargs"), "example_inputs"),
}
"""Maps names that end up in `**options` by mistake to the argument that was probably meant."""


class CallSequence(list[Mapping[str, Any]]):
    """A calibration sample that takes several calls, each a dict by entry point."""


class SampleReader(ABC):
    """Calibration data that can be read only once the model's ports are known."""

    @abstractmethod
    def read(self, captured: Any) -> Iterator[Mapping[str, Sequence[Any]]]:
        """Yields samples: for some entry points, a tensor for each input port."""


@dataclass(frozen=True)
class Options:
    threads: int | None = None
    precision: str = "float32"
    keep_float32: tuple[str, ...] = ()
    calibration: Iterable[Any] | SampleReader | None = dataclasses.field(
        default=None, compare=False
    )
    """Samples, each in the form of the example inputs."""
    decompositions: Decompositions = dataclasses.field(default_factory=Decompositions)
    gradients: tuple[str, ...] = ()
    """What to differentiate by: 'inputs', 'parameters', or some of them by name."""
    dump: Path | None = None
    task: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Checks the user's keyword arguments, and normalizes their values."""
        known = sorted(field.name for field in dataclasses.fields(cls))
        meanings = {name: name for name in known} | (_MISNAMED_ARGUMENTS if cls is Options else {})
        for name in given:
            if name not in known:
                hint = did_you_mean(name, meanings)
                if name == "target":
                    hint = " (only ingot.build takes it)"
                raise IngotError(
                    f"unknown option '{name}'{hint}; the options are {', '.join(known)}"
                )
        options = cls(**given)
        threads = options.threads
        if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
            raise IngotError(f"threads is {threads!r}; give a number from 1 to {MAX_THREADS}")
        if options.precision not in PRECISIONS:
            raise IngotError(
                f"precision is {options.precision!r}; use one of {', '.join(PRECISIONS)}"
            )
        if options.task is not None and options.task not in TASKS:
            raise IngotError(f"task is {options.task!r}; use one of {', '.join(TASKS)}")
        _check_calibration(options.calibration, options.precision)
        policy = Decompositions() if given.get("decompositions") is None else options.decompositions
        if not isinstance(policy, Decompositions):
            raise IngotError(
                f"decompositions is a {type(policy).__name__}; give an ingot.Decompositions, "
                "and register rules with ingot.decomposition"
            )
        return dataclasses.replace(
            options,
            keep_float32=_layers(options.keep_float32),
            decompositions=policy,
            gradients=_differentiated(options.gradients),
            dump=None if options.dump is None else as_path(options.dump, "dump"),
        )


@dataclass(frozen=True)
class JitOptions(Options):
    fallback: bool = True
    torch_executed_ops: tuple[str, ...] = ()
    min_block_size: int = 1

    @classmethod
    def for_live_weights(cls, given: Mapping[str, Any]) -> Self:
        """Like `parse`, but refuses a lower precision, which needs frozen weights."""
        options = cls.parse(given)
        if options.task:
            raise IngotError("a task is for a model by its name; use ingot.compile")
        if options.gradients or options.keep_float32:
            warn_user("the JIT has no use for gradients= or keep_float32=; leave them out")
        if options.precision != "float32":
            raise IngotError(
                f"precision={options.precision!r} packs weights once, but the JIT reads them on "
                "each call; use ingot.compile, or torch.autocast"
            )
        return options

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        options = super().parse(given)
        if not isinstance(options.fallback, bool):
            raise IngotError(f"fallback is {options.fallback!r}; give True or False")
        if type(options.min_block_size) is not int or options.min_block_size < 1:
            raise IngotError(f"min_block_size is {options.min_block_size!r}; give 1 or more")
        return dataclasses.replace(
            options, torch_executed_ops=operator_names(options.torch_executed_ops)
        )


def _check_calibration(given: object, precision: str) -> None:
    if given is None:
        return
    if precision not in ("int8", "int4"):
        raise IngotError(f"calibration is not for {precision}; add precision 'int8' or 'int4'")
    is_one_sample = isinstance(given, Mapping) or hasattr(given, "shape")
    is_iterable = isinstance(given, Iterable | SampleReader) or hasattr(given, "__getitem__")
    if is_one_sample or not is_iterable or isinstance(given, str | bytes):
        raise IngotError(
            f"calibration is a {type(given).__name__}; give a list of samples, each in the form "
            "of example_inputs, such as batch.split(1) for a tensor"
        )


def _layers(given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given or ()
    if not isinstance(names, list | tuple | set) or not all(isinstance(x, str) for x in names):
        raise IngotError(f"keep_float32 is {given!r}; give the paths of layers, such as 'lm_head'")
    return tuple(sorted(names))


def _differentiated(given: object) -> tuple[str, ...]:
    if given is None or isinstance(given, bool):
        return ("inputs", "parameters") if given else ()
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple | set) or not all(isinstance(x, str) for x in names):
        raise IngotError(f"gradients is {given!r}; give True, 'inputs', 'parameters', or names")
    return tuple(names)


def as_path(path: object, name: str, kind: str = "folder") -> Path:
    """Checks that the argument called `name` is the path of a `kind`."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise IngotError(f"{name} is {path!r}; give the path of a {kind}")
    if Path(path).parts[:1] == ("~",):  # A folder called ~ would be dangerous to remove.
        raise IngotError(f"{name} is {os.fspath(path)!r}; write the home folder in full, not as ~")
    return Path(path)
