"""Runs Programs as data, in runtimes that never leave this process."""

import contextlib
import functools
import tempfile
from pathlib import Path
from unittest import mock

from ingot.artifacts.file.writer import write_memory
from ingot.artifacts.folder.sources import executor_sources
from ingot.artifacts.operators.choosing import Selection
from ingot.artifacts.operators.reading import parse_list
from ingot.backends.bytecode import kernel_table
from ingot.backends.bytecode.print_runtime import generate_runtime
from ingot.ir.dtypes import DType
from ingot.lower.policy.policy import Policy
from ingot.lower.policy.user import IMPLEMENTED
from ingot.pipeline import pack_program
from ingot.runtime.model import make_model
from ingot.runtime.shared_library import LoadedProgram, SharedLibrary
from ingot.toolchain.compiler import find_compiler
from ingot.toolchain.objects import Recipe
from ingot.tools import dependencies


def as_in_a_new_process(arguments):
    """Here `--all` would take in the custom operators of other tests, broken ones too."""
    if "--all" not in arguments:
        return contextlib.nullcontext()
    return mock.patch.multiple(dependencies, NATIVES={}, CLASSES={})


@functools.cache
def every_offer():
    return frozenset(kernel_table.for_everything(set(DType)))


def library_of(chosen, compiled=()):
    sources = executor_sources("runtime", generate_runtime(chosen, compiled))
    recipe = Recipe("runtime", sources, find_compiler("native"))
    with tempfile.TemporaryDirectory() as folder:
        recipe.make(Path(folder), lambda _: None)
        return SharedLibrary(Path(folder, recipe.shared_library), recipe.name)


@functools.cache
def whole_library():
    return library_of(every_offer())


@functools.cache
def offered_for(names):
    """What a runtime for a bare list of these operators has."""
    selection = Selection(dependencies.PolicyGraph(Policy(custom=IMPLEMENTED)))
    selection.add_list(parse_list("\n".join(sorted(names)) or "aten::alias", "names"))
    return frozenset(entry.name for entry in selection.entries)


def executed(
    program,
    conventions,
    restructure=None,
    *,
    threads=None,
    in_torch=True,
    compiles=False,
    within=None,
):
    """The Program as a Model on generic kernels, or with `compiles` on compiled ones alone."""
    artifact, packing = pack_program(program, {})
    if within is not None:
        beyond = {offer.name for offer in packing.table_entries} - within
        assert not beyond, f"a runtime for its roots would lack {sorted(beyond)}"
    if compiles:
        library = library_of((), packing.compiled)
    elif packing.table_entries.keys() <= every_offer():
        library = whole_library()
    else:
        library = library_of(packing.table_entries)
    return make_model(
        LoadedProgram(library, write_memory(artifact, conventions)),
        conventions,
        threads=threads,
        restructure=restructure or {},
        tensors_by_default=in_torch,
    )
