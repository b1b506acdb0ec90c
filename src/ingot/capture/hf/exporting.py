"""Exports `hf:org/name`: an encoder of text, images or speech, or a causal language model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim

from ingot.capture import sources
from ingot.capture.exported import Exported, placeholders
from ingot.capture.file_kinds import HUB
from ingot.capture.hf import decoding, inputs, loading, rebuilding
from ingot.capture.hf.axes import LENGTH, Axes
from ingot.capture.hf.loading import REMEDY, Loaded
from ingot.capture.interface import bind_examples
from ingot.capture.sizes.dynamic import AxisRanges
from ingot.errors import FormatError, IngotError, UnsupportedError
from ingot.lower.diagnostics import first_line

_PROMPT_TOKENS = 8


def export_entries(
    source: str, examples: Any, dynamic_shapes: Any, with_cache: bool
) -> dict[str, Exported]:
    """Exports `forward`; and `with_cache`, also `prefill` and `decode` if the model allows."""
    loaded = loading.load(source)
    module, omissions = loaded.module, list(loaded.warnings)
    if loading.has_decoder(module):
        raise UnsupportedError(
            f"{source} ({type(module).__name__}) has an encoder and a decoder, but {HUB} "
            f"takes encoders and causal language models; {REMEDY}"
        )
    if examples is None:
        examples = _default_examples(loaded)
    else:
        examples = bind_examples(module.forward, examples).arguments.values
    forward, max_tokens = inputs.as_function(module, examples), inputs.most_tokens(module)
    has_own_axes = dynamic_shapes is None or isinstance(dynamic_shapes, AxisRanges)
    axes = Axes.of(module, examples, dynamic_shapes if has_own_axes else None, max_tokens)
    if (asked := axes.chosen.get(LENGTH, (1, None))[1]) and max_tokens and asked > max_tokens:
        raise IngotError(f"{source} has positions for {max_tokens} tokens, not {asked}")
    examples = axes.fitted(examples)
    longest = rebuilding.settle(loaded, examples, max_tokens) if max_tokens else None
    if longest:
        axes, max_tokens = dataclasses.replace(axes, most_tokens=longest), longest
    if has_own_axes:
        exported = _export_most_general(forward, examples, axes, omissions)
    else:
        exported = sources.export_source(forward, examples, dynamic_shapes)
    if longest:
        limit = (
            f"only for a length of up to {longest}, since it has other layers for longer texts; "
            "for one of those, give it as example_inputs, with dynamic_shapes={}"
        )
        if axes.largest(exported).get(LENGTH, 0) > longest:
            raise UnsupportedError(f"{source} can be compiled {limit}")
        if has_own_axes and not asked:
            omissions.append(f"is compiled {limit}")
    _require_weights(loaded, exported)
    capacity = asked or min(max_tokens or decoding.USUAL_CAPACITY, decoding.USUAL_CAPACITY)
    cached = _cached_entries(loaded, capacity, omissions) if with_cache and loaded.is_causal else {}
    said = tuple(f"{source} {omission}" for omission in omissions)
    return {"forward": dataclasses.replace(exported, omissions=said), **cached}


def _default_examples(loaded: Loaded) -> Mapping[str, Any]:
    reason = f"its main input is {loaded.module.main_input_name}"
    for examples in inputs.candidates(loaded):
        forward = inputs.as_function(loaded.scratch_copy(), examples)
        try:
            with torch.no_grad():
                forward(**{name: x[:1] for name, x in examples.items()})
            return examples
        except Exception as error:  # A model may reject inputs with any exception.
            reason = first_line(error)
    raise UnsupportedError(
        f"cannot make up inputs for {loaded.repository.source} ({type(loaded.module).__name__}: "
        f"{reason}); {inputs.GIVE_INPUTS}"
    )


def _export_most_general(
    function: Any, examples: Any, axes: Axes, omissions: list[str]
) -> Exported:
    """Exports with the most general choice of dynamic axes that works."""
    (*general, last), reason = axes.choices(), "its code allows no more"
    for shapes in general:
        try:
            exported = sources.export_source(function, examples, shapes)
            break
        except IngotError as error:
            reason = " ".join(str(error).split())
    else:
        exported = sources.export_source(function, examples, last)
    if limits := axes.unasked_limits(exported):
        omissions.append(f"is compiled only for {' and '.join(limits)}, since {reason}")
    return exported


def _require_weights(loaded: Loaded, exported: Exported) -> None:
    """Raises if the trace reads a missing weight. Those used only in training may be missing."""
    program = exported.program
    for spec, node in placeholders(program):
        weight = program.state_dict.get(spec.target or "")
        if node.users and weight is not None and (name := loaded.missing.get(weight.data_ptr())):
            raise FormatError(
                f"{loaded.repository.source} lacks weights that {type(loaded.module).__name__} "
                f"uses, such as {name}; {REMEDY}"
            )


def _cached_entries(loaded: Loaded, wanted: int, omissions: list[str]) -> dict[str, Exported]:
    try:
        step, capacity = decoding.make_step(loaded, wanted)
        tokens = torch.ones(1, min(_PROMPT_TOKENS, capacity), dtype=torch.int64)
        length = ({1: Dim(LENGTH, min=1, max=capacity)},)
        entries = {
            "prefill": sources.export_source(step, (tokens,), length),
            "decode": sources.export_source(step, (tokens[:, :1].clone(),), None),
        }
    except IngotError as error:
        omissions.append(f"gets no prefill and decode, since {' '.join(str(error).split())}")
        return {}
    if capacity < wanted:
        omissions.append(
            f"decodes only {capacity} tokens, not {wanted}, since for a longer text it computes "
            "the earlier tokens' keys in another way; forward takes such texts"
        )
    return entries
