"""Which samples are deterministic, dense, real and exportable with static sizes.

Only PyTorch is asked. Nothing here imports Ingot.
"""

import contextlib
import io
from dataclasses import dataclass

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .samples import export_arguments
from .unspecified import has_unspecified_elements

RANDOM = "it draws random numbers"
SPARSE = "it takes or gives a sparse tensor"
EAGER_FAILS = "eager PyTorch fails on it on the CPU"
COMPLEX = "it takes or gives complex numbers"
UNSPECIFIED = "its OpInfo says that the values of its results are not determined"
NOT_EXPORTED = "torch.export fails on it"
DATA_DEPENDENT = "the sizes of its results depend on data"


class IneligibleError(Exception):
    """There is no result to compare with. The text is the reason."""


@dataclass(frozen=True)
class Observed:
    """What a run leaves behind."""

    results: list
    inputs: list


def run_eagerly(sample):
    if not _are_dense(sample.tensors):
        raise IneligibleError(SPARSE)
    inputs, generator = sample.inputs(), torch.get_rng_state()
    try:
        results = sample(inputs)
    except Exception as error:
        raise IneligibleError(EAGER_FAILS) from error
    if not torch.equal(generator, torch.get_rng_state()):
        raise IneligibleError(RANDOM)
    if not _are_dense(results):
        raise IneligibleError(SPARSE)
    return Observed(results, inputs)


def uncounted(info, expected):
    """Why a sample that can be run and compared is nonetheless not eligible, if it is not."""
    if has_unspecified_elements(info):
        return UNSPECIFIED
    values = (*expected.results, *expected.inputs)
    is_complex = any(
        isinstance(x, complex) or (torch.is_tensor(x) and x.is_complex()) for x in values
    )
    return COMPLEX if is_complex else None


def unexportable(samples):
    """The samples that plain `torch.export` does not take with static sizes, with reasons."""
    model, inputs, dynamic_shapes = export_arguments(samples)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            program = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    except Exception:
        if len(samples) == 1:
            return {samples[0]: NOT_EXPORTED}
        return {key: why for sample in samples for key, why in unexportable([sample]).items()}
    returned = program.graph.output_node().args[0]
    examples = [x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in returned]
    results = program.call_spec.out_spec.unflatten(examples)
    pairs = zip(samples, results, strict=True)
    return {sample: DATA_DEPENDENT for sample, own in pairs if not all(map(_is_static, own))}


def _is_static(result):
    return not (torch.is_tensor(result) and free_unbacked_symbols(result.shape))


def _are_dense(values):
    return all(x.layout is torch.strided for x in values if torch.is_tensor(x))
