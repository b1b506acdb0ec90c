"""`ingot runtime`: builds a library that runs .ingot files, with only the operators chosen."""

import dataclasses
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ingot import api
from ingot.artifacts.file import layout
from ingot.artifacts.folder import build as folders
from ingot.artifacts.folder.project import SIZE_REPORT
from ingot.artifacts.folder.runtime_contents import read_plan
from ingot.artifacts.operators.operator_list import OperatorList, OperatorUse
from ingot.artifacts.operators.reading import parse_list, read_list
from ingot.cli.examples import parse_dtype
from ingot.cli.flags import (
    POLICY,
    PRECISION,
    SOURCE,
    Flags,
    GradientsOf,
    Name,
    Target,
    folder,
    with_flags,
)
from ingot.cli.models import load_libraries, read_model
from ingot.cli.selection import dependency_graph
from ingot.options import Options
from ingot.progress import shown_progress
from ingot.runtime.loading import model_file
from ingot.toolchain.targets import TARGETS


@with_flags(*PRECISION, *SOURCE, *POLICY)
def runtime(
    out: Annotated[
        Path,
        typer.Option("--out", "-o", metavar="DIR", parser=folder, help="The runtime's folder."),
    ],
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Models, or .ingot files, that it must run."),
    ] = None,
    ops: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A list of operators. May be repeated."),
    ] = None,
    op: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="One operator. May be repeated.")
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A dtype to add. Bare names and --all then get only those given. May be repeated.",
        ),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Includes every operator.")] = False,
    generic_only: Annotated[
        bool, typer.Option("--generic-only", help="Leaves out the models' compiled kernels.")
    ] = False,
    name: Name = "runtime",
    target: Target = "native",
    *,
    flags: Flags,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Adds what training these operators needs.")
    ] = False,
    gradients_of: GradientsOf = None,
) -> None:
    """Build a library that loads models as data, with only the operators chosen."""
    started = time.monotonic()
    flags = dataclasses.replace(flags, gradients=gradients, gradients_of=gradients_of)
    dtypes = frozenset(parse_dtype(x, "--dtype") for x in dtype or ())
    folders.check_request(out, name, target)
    files = [x for x in models or () if x.endswith(".ingot") or Path(x).is_dir()]
    sources = [x for x in models or () if x not in files]
    packed = [layout.read_file(model_file(Path(file))) for file in files]
    lists = [*_given_lists(ops or (), op or (), everything), *map(_list_in, packed)]
    if not lists and not sources:
        warnings.warn("no model or operator is named, so this is the executor alone", stacklevel=1)
    if files and not generic_only:
        warnings.warn("a packed model adds no compiled kernels; name its source", stacklevel=1)
    load_libraries(flags.library)
    with shown_progress(in_logs=True) as progress:
        progress("Reading the models")
        from ingot.artifacts.operators.choosing import Selection, of_precision, with_dtypes

        # A model's file may define operators and rules, which the policy must know.
        read = {x: read_model(x, None, flags.shapes, is_shared=len(sources) > 1) for x in sources}
        options = Options.parse(flags.keywords())
        shared = flags.dynamic_shapes(is_shared=True) if flags.ranges else None
        requests = {name: api.Request(*x, shared, options).resolved() for name, x in read.items()}
        lists.append(of_precision(flags.precision))
        selection = Selection(dependency_graph(options.decompositions, lists, bool(sources)))
        inputs: dict[str, None] = {}
        for model, request in requests.items():
            made = api.pack_in_memory(request, Path(model).name, progress)
            selection.add_model(made.assembly, compiles=not generic_only)
            selection.add_list(with_dtypes(made.listing, dtypes))
            inputs |= {port.name: None for x in made.artifact.entries for port in x.inputs}
        if shared:
            shared.require_among(inputs)
        progress("Choosing kernels")
        for file in packed:
            selection.add_file(str(file.path), read_plan(file))
        for listing in lists:
            wanted = with_dtypes(_trained(listing) if options.gradients else listing, dtypes)
            selection.add_list(wanted, bool(options.gradients))
        generated, blame = selection.generate()
        listed = selection.listing.text()
        folders.build_runtime(
            generated, blame, listed, out, name=name, target=target, progress=progress
        )
    compiled = sum(entry.startswith("#") for entry in generated.parts)
    print(f"Built {out} in {time.monotonic() - started:.1f} s")
    print(f"  {compiled} compiled kernels, {len(generated.parts) - compiled} generic ones")
    code = TARGETS[target].products(name)[0]
    print(f"  {code}: {decimal((out / code).stat().st_size)}; see {SIZE_REPORT}")


def _given_lists(
    files: Sequence[Path], names: Sequence[str], everything: bool
) -> Iterator[OperatorList]:
    yield from (_credited(read_list(file), file.name) for file in files)
    if names:
        yield _credited(parse_list("\n".join(names), "--op"), "--op")
    if everything:
        yield OperatorList(include_all_operators=True, include_all_non_op_selectives=True)


def _list_in(file: layout.File) -> OperatorList:
    text = file[layout.OPERATORS].decode(errors="replace")
    return parse_list(text, f"the list in {file.path}")


def _credited(listing: OperatorList, source: str) -> OperatorList:
    """Names the list itself as the reason for each operator whose `debug_info` is empty."""
    credit = OperatorUse(False, False, False, listing.debug_info or frozenset([source]))
    operators = {k: use if use.debug_info else use | credit for k, use in listing.operators.items()}
    return dataclasses.replace(listing, operators=operators)


def _trained(listing: OperatorList) -> OperatorList:
    """Marks every operator as used for training."""
    operators = {
        name: dataclasses.replace(use, is_used_for_training=True)
        for name, use in listing.operators.items()
    }
    return dataclasses.replace(listing, operators=operators)
