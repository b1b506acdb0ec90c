"""`ingot run`: calls a built model on NumPy's files, or on a task's. It never imports torch."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ingot.cli.answers import answers, as_lines, print_generated, print_transcribed
from ingot.cli.arrays import as_numbers, chosen_entry, read_inputs, require_room, write_arrays
from ingot.cli.flags import Threads, repeatable
from ingot.errors import IngotError
from ingot.ir.dtypes import Array
from ingot.runtime import Model, load
from ingot.runtime.model import entries_of, task_of


def run(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A build folder, or a .ingot file.")],
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUTS...",
            help="An .npz file, or an .npy file for each input. "
            "For a task: images, sounds, texts, or - for lines of text from the standard input.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="OUTPUTS",
            help="An .npz file, or .npy for one output. Without it, a task prints its answers.",
        ),
    ] = None,
    runtime: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The runtime for a .ingot file.")
    ] = None,
    entry: Annotated[
        str | None, typer.Option(help="The entry point, if there are several.")
    ] = None,
    threads: Threads = None,
    settings: Annotated[
        list[str] | None,
        repeatable("--set", metavar="NAME=VALUE", help="A setting of generate or transcribe."),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continues each text, though the model could chat.")
    ] = False,
) -> None:
    """Run a built model on NumPy arrays, or that of a task on texts, images or sounds."""
    model = load(path, runtime=runtime, threads=threads)
    task = task_of(model) if entry is None else ""
    if raw and task != "generate":
        raise typer.BadParameter("only the task generate takes it", param_hint="--raw")
    if task in ("generate", "transcribe"):
        if out:
            raise typer.BadParameter("the text is printed; redirect it", param_hint="--out")
        if task == "transcribe":
            print_transcribed(model, inputs, settings or ())
        else:
            is_chat = "start_chat" in entries_of(model) and not raw
            print_generated(model, inputs, settings or (), is_chat)
        return
    if settings:
        raise typer.BadParameter("only generate and transcribe take it", param_hint="--set")
    if task:
        results = answers(model, inputs)
        if out is None:
            sys.stdout.writelines(f"{line}\n" for line in as_lines(model, results))
            return
        require_room(out, list(results))
    elif out is None:
        raise typer.BadParameter("name a file for the outputs", param_hint="--out")
    else:
        results = _on_arrays(model, entry, list(map(Path, inputs)), out)
    write_arrays(out, results)
    shown = (f"{name}: {x.dtype}{list(x.shape)}" for name, x in results.items())
    print(f"Wrote {out}: {', '.join(shown) or 'no arrays'}")


def _on_arrays(model: Model, entry: str | None, inputs: list[Path], out: Path) -> dict[str, Array]:
    entries = entries_of(model)
    chosen = entries[chosen_entry(list(entries), entry)]
    signature = chosen.signature
    arrays = read_inputs(inputs, {port.name: port.dtype for port in signature.inputs})
    if out.exists() and any(map(out.samefile, inputs)):
        raise IngotError(f"the outputs would replace the inputs in {out}; choose another file")
    mutated = {p.name: x for p, x in zip(signature.inputs, arrays, strict=True) if p.mutated}
    names = [*(port.name for port in signature.outputs), *mutated]
    require_room(out, names)
    found = map(as_numbers, (*chosen.run(arrays), *mutated.values()))
    return dict(zip(names, found, strict=True))
