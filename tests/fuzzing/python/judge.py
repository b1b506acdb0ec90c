"""Runs a program eagerly and through Ingot, and says how the two compare."""

import contextlib
import dataclasses
import importlib.util
import io
import itertools
import logging
import os
import random
import re
import sys
import traceback
import types
from pathlib import Path

import numpy as np
import torch

import ingot

from .snapshots import Snapshot

COMPILED = "right"
EAGER = "right, but no compiled code ran"
REFUSED = "refused"
REFUSED_WITHOUT_LINE = "refused, naming no line"
REFUSED_CALL = "refused at a call"
DYNAMO = "wrong under Dynamo without Ingot too"
WRONG = "wrong"
CRASH = "crash"
MISREPORTED = "refused, naming a file of Ingot's"
INVALID = "rejected by eager"
FAILURES = (WRONG, CRASH, MISREPORTED, INVALID)

INGOT_FILES = {file.name for file in Path(ingot.__file__).parent.rglob("*.py")}
FILE_NUMBERS = itertools.count()


@dataclasses.dataclass(frozen=True)
class Verdict:
    outcome: str
    detail: str = ""


class DifferenceError(Exception):
    """Ingot did something else than eager."""


class Instance:
    """A fresh copy of a program: its globals, its classes and its object."""

    def __init__(self, file):
        spec = importlib.util.spec_from_file_location(file.stem, file)
        self.module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)
        self.net, self.entries, self.changes = self.module.make()
        forget_environment()

    def state(self, **options):
        names = {
            name: value
            for name, value in vars(self.module).items()
            if not name.startswith("__") and not isinstance(value, types.ModuleType)
        }
        roots = {"self": self.net, "entries": self.entries, **names}
        return Snapshot(roots, self.module.__name__, aliases=True, **options)

    def observe(self, entries, *, effects):
        """Makes the calls. After each, yields snapshots of all that is to be compared."""
        random.seed(1)
        np.random.seed(1)
        session, history = self.module.session(entries, self.changes), []
        while True:
            with (
                torch.set_grad_enabled(self.module.GRAD_ENABLED),
                contextlib.redirect_stdout(io.StringIO()) as printed,
            ):
                step = next(session, None)
            if step is None:
                return
            seen = [Snapshot({"result": step[1], "arguments": step[0]})]
            if effects:
                outside = {
                    "the printed text": printed.getvalue(),
                    "Python's generator": hash(random.getstate()[1]),
                    "NumPy's generator": np.random.get_state()[2],
                    "earlier calls": history,  # whose tensors the state may still share
                }
                seen += [self.state(), Snapshot(outside)]
                history.append(step)
            yield seen


def forget_environment():
    for name in [name for name in os.environ if name.startswith("FUZZED_")]:
        del os.environ[name]


def require_same(found, expected, when):
    if difference := found.difference(expected):
        raise DifferenceError(f"{when}: {difference}")


def compare(observed, expected, label="call"):
    for number, pair in enumerate(zip(observed, expected, strict=True)):
        for found, wanted in zip(*pair, strict=True):
            require_same(found, wanted, f"{label} {number}")


def refusal(error, file):
    message = str(error)
    named = set(re.findall(r"([\w./-]+\.py)(?::|\", line )\d+", message))
    if any(Path(name).name in INGOT_FILES and "torch/" not in name for name in named):
        return Verdict(MISREPORTED, message)
    has_line = any(Path(name).name == file.name for name in named)
    return Verdict(REFUSED if has_line else REFUSED_WITHOUT_LINE, message)


def through_compile(file, expected):
    instance = Instance(file)
    sources, example = instance.entries, instance.module.EXAMPLE
    axes = instance.module.DYNAMIC_SHAPES
    if len(sources) == 1:
        source = sources["forward"]
    else:
        source, example = sources, dict.fromkeys(sources, example)
        axes = axes and dict.fromkeys(sources, axes)
    before = instance.state(identities=True)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            model = ingot.compile(source, example, dynamic_shapes=axes)
    except ingot.ToolchainError:
        raise
    except ingot.IngotError as error:
        require_same(instance.state(identities=True), before, "after a refusal")
        return refusal(error, file)
    require_same(instance.state(identities=True), before, "after compiling")
    entries = {"forward": model} if len(sources) == 1 else {name: model[name] for name in sources}
    try:
        compare(instance.observe(entries, effects=False), expected)
        model.reset()
        compare(instance.observe(entries, effects=False), expected, "after reset(), call")
    except ingot.InputError as error:
        return Verdict(REFUSED_CALL, str(error))
    require_same(instance.state(identities=True), before, "after the calls")
    return Verdict(COMPILED)


def run_wrapped(file, expected, wrap):
    instance = Instance(file)
    entries = {name: wrap(source) for name, source in instance.entries.items()}
    compare(instance.observe(entries, effects=True), expected)
    return entries


def through_jit(file, expected):
    forward = run_wrapped(file, expected, ingot.jit)["forward"]
    return Verdict(COMPILED if any(each.hits for each in forward.specializations) else EAGER)


def ingot_backend(graph, examples):
    return torch._dynamo.lookup_backend("ingot")(graph, examples)


def through_dynamo(file, expected):
    def run(backend):
        torch.compiler.reset()
        run_wrapped(file, expected, lambda source: torch.compile(source, backend=backend))

    graphs, fallbacks = [], []

    def counting(graph, examples):
        graphs.append(graph)
        return ingot_backend(graph, examples)

    logger, note = logging.getLogger("ingot"), fallbacks.append
    logger.addFilter(note)
    try:
        run(counting)
    except Exception as error:
        # The second has AOTAutograd's guards too, and frees a whole graph in one backward pass.
        has_raised = "a second time" in str(error) or not isinstance(error, DifferenceError)
        for backend in ("eager", "aot_eager") if has_raised else ("eager",):
            try:
                run(backend)
            except Exception as own:
                # A later fault of Dynamo's does not excuse an earlier one of Ingot's.
                if fault_site(own) == fault_site(error):
                    return Verdict(DYNAMO, str(own))
        raise
    finally:
        logger.removeFilter(note)
    return Verdict(COMPILED if len(graphs) > len(fallbacks) else EAGER)


def fault_site(error):
    return str(error).split(" is ")[0] if isinstance(error, DifferenceError) else type(error)


RUNNERS = {"compile": through_compile, "jit": through_jit, "torch.compile": through_dynamo}


def judge(program, folder):
    """The verdict on a program, whose file is written into `folder`."""
    file = Path(folder, f"fuzzed_{os.getpid()}_{next(FILE_NUMBERS)}.py")
    file.write_text(str(program))
    expected = None
    try:
        twin = Instance(file)
        expected = list(twin.observe(twin.entries, effects=program.path != "compile"))
        return RUNNERS[program.path](file, expected)
    except DifferenceError as error:
        return Verdict(WRONG, str(error))
    except Exception as error:
        where = "".join(traceback.format_tb(error.__traceback__, limit=-3))
        return Verdict(INVALID if expected is None else CRASH, f"{error!r:.600}\n{where}")
    finally:
        forget_environment()
        sys.modules.pop(file.stem, None)
        file.unlink()


def shrunk(program, verdict, folder):
    """Without the fragments that the outcome does not need."""
    for part in program.parts:
        rest = tuple(each for each in program.parts if each is not part)
        smaller = dataclasses.replace(program, parts=rest)
        if rest and (again := judge(smaller, folder)).outcome == verdict.outcome:
            program, verdict = smaller, again
    return program, verdict
