"""Exports `hf:org/name`: an encoder of text, images or speech, or a causal language model."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import Dim

from ingot.capture import sources
from ingot.capture.dynamic import AxisRanges
from ingot.capture.exported import Exported, placeholders
from ingot.capture.file_kinds import HUB
from ingot.capture.hub import decoding, inputs, loading
from ingot.capture.hub.axes import LENGTH, Axes
from ingot.capture.hub.loading import REMEDY, Loaded
from ingot.capture.interface import bind_examples
from ingot.errors import FormatError, IngotError, UnsupportedError
from ingot.frontend.diagnostics import first_line


def export_entries(
    source: str, examples: Any, dynamic_shapes: Any, with_cache: bool
) -> dict[str, Exported]:
    """`forward`, and if asked `prefill` and `decode` for a model that can have them."""
    loaded = loading.load(source.removeprefix(HUB))
    module = loaded.module
    if "decoder_input_ids" in inspect.signature(module.forward).parameters:
        raise UnsupportedError(
            f"{source} ({type(module).__name__}) has an encoder and a decoder, but {HUB} "
            f"takes encoders and causal language models; {REMEDY}"
        )
    if examples is None:
        examples = _own_examples(source, loaded)
    else:
        examples = bind_examples(module.forward, examples).arguments.values
    forward, most = _forward(module, list(examples)), inputs.most_tokens(module)
    capacity = min(most or decoding.USUAL_CAPACITY, decoding.USUAL_CAPACITY)
    if dynamic_shapes is None or isinstance(dynamic_shapes, AxisRanges):
        axes = Axes.of(module, examples, dynamic_shapes)
        if LENGTH in axes.chosen:
            capacity = axes.chosen[LENGTH][1]
        if capacity > (most or capacity):
            raise IngotError(f"{source} has positions for {most} tokens, not {capacity}")
        exported = _first_that_exports(forward, axes.fitted(examples), axes.choices(most))
    else:
        exported = sources.export_source(forward, examples, dynamic_shapes)
    _require_weights(source, loaded, exported)
    cached = _with_cache(module, capacity) if with_cache and loaded.is_causal else {}
    return {"forward": exported, **cached}


def _own_examples(source: str, loaded: Loaded) -> Mapping[str, Any]:
    module = loaded.module
    reason = f"its main input is {module.main_input_name}"
    for examples in inputs.candidates(loaded):
        try:
            with torch.no_grad():
                _forward(module, list(examples))(**{k: x[:1] for k, x in examples.items()})
            return examples
        except Exception as error:  # Each model has its own way to refuse.
            reason = first_line(error)
    raise UnsupportedError(
        f"cannot make up inputs for {source} ({type(module).__name__}: {reason}); "
        "give example_inputs, or --input NAME=SHAPE:DTYPE for each"
    )


def _forward(module: Any, names: list[str]) -> Callable[..., Any]:
    """It takes just these inputs, so that they can also be given in order."""
    takes = inspect.signature(module.forward).parameters
    settings = {"return_dict": True} | ({"use_cache": False} if "use_cache" in takes else {})
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD

    def forward(**given: Any) -> Any:
        return module(**(settings | given))

    forward.__signature__ = inspect.Signature([inspect.Parameter(x, kind) for x in names])  # type: ignore[attr-defined]
    return forward


def _first_that_exports(function: Any, examples: Any, choices: list[Any]) -> Exported:
    *general, last = choices
    for shapes in general:
        with contextlib.suppress(IngotError):
            return sources.export_source(function, examples, shapes)
    return sources.export_source(function, examples, last)


def _require_weights(source: str, loaded: Loaded, exported: Exported) -> None:
    """A checkpoint may lack those that only training reads."""
    program = exported.program
    for spec, node in placeholders(program):
        weight = program.state_dict.get(spec.target or "")
        if node.users and weight is not None and (name := loaded.missing.get(weight.data_ptr())):
            raise FormatError(
                f"{source} lacks weights that {type(loaded.module).__name__} uses, "
                f"such as {name}; {REMEDY}"
            )


def _with_cache(module: Any, capacity: int) -> dict[str, Exported]:
    if (step := decoding.stepper(module, capacity)) is None:
        return {}
    tokens = torch.ones(1, min(8, capacity), dtype=torch.int64)
    length = ({1: Dim(LENGTH, min=1, max=capacity)},)
    try:
        return {
            "prefill": sources.export_source(step, (tokens,), length),
            "decode": sources.export_source(step, (tokens[:, :1].clone(),), None),
        }
    except IngotError:
        return {}
