"""Runs the samples of one OpInfo forward and backward through the JIT."""

import dataclasses
import functools

import torch
from torch.utils._pytree import tree_leaves

import ingot

from . import eligibility
from .eligibility import IneligibleError, Observed
from .judge import WrongError, judge
from .results import PASSED, REFUSED, WRONG, Outcome
from .samples import OPINFOS, Batch, samples_of
from .trial import failure_of
from .unspecified import without_signs

NO_GRADIENT = "it has no gradient"
NO_FORWARD = "Ingot does not support it without gradients"
BATCH_SIZE = 32


@torch.no_grad()
def outcomes_of(name, order, limit, seed):
    info, samples = OPINFOS[name], samples_of(name, "gradients", limit, seed)
    samples = [dataclasses.replace(x, function=without_signs(info, x.function)) for x in samples]
    outcomes, expected = {}, {}
    for sample in samples:
        try:
            expected[sample] = eligibility.run_eagerly(_differentiated(sample, order))
            if why := eligibility.uncounted(info, eligibility.run_eagerly(sample)):
                raise IneligibleError(why)
            if not expected[sample].results:
                raise IneligibleError(NO_GRADIENT)
        except IneligibleError as error:
            outcomes[sample] = Outcome(sample.number, None, "", str(error), "")
    pending = [sample for sample in samples if sample not in outcomes]
    batches = [pending[start : start + BATCH_SIZE] for start in range(0, len(pending), BATCH_SIZE)]
    while batches:
        batch = batches.pop()
        try:
            found = _compiled_gradients(batch, order)
        except Exception as error:
            if len(batch) > 1:
                batches += [[sample] for sample in batch]
            else:
                outcomes[batch[0]] = _failed(batch[0], error)
            continue
        for sample, observed in zip(batch, found, strict=True):
            try:
                verdict = (
                    PASSED,
                    judge(
                        info, _differentiated(sample, order), observed, expected[sample], whole=True
                    ),
                )
            except WrongError as error:
                verdict = WRONG, str(error)
            outcomes[sample] = Outcome(sample.number, *verdict, None, str(sample))
    return [outcomes[sample] for sample in samples]


def _failed(sample, error):
    status, detail = failure_of(error)
    excluded = NO_FORWARD if status == REFUSED and not _runs_forward(sample) else None
    return Outcome(sample.number, status, detail, excluded, str(sample))


def _runs_forward(sample):
    try:
        with torch.no_grad():
            ingot.compile(Batch([sample]), ([[x.detach() for x in sample.tensors]],))
    except ingot.IngotError:
        return False
    return True


def _leaves(sample, tensors):
    return [x.requires_grad_(y.requires_grad) for x, y in zip(tensors, sample.tensors, strict=True)]


def _derivatives(groups, order):
    for left in reversed(range(order)):
        found = _products(groups, create_graph=left > 0)
        groups = [(x, inputs) for x, (_, inputs) in zip(found, groups, strict=True)]
    return found


def _products(groups, create_graph):
    """For each pair of results and inputs, the gradient of a fixed random sum of those results."""
    roots, vectors = [], []
    for results, _ in groups:
        for at, x in enumerate(results):
            if not (torch.is_tensor(x) and x.requires_grad):
                continue
            generator = torch.Generator().manual_seed(at)
            roots.append(x)
            vectors.append(
                torch.randn(x.shape, dtype=torch.float32, generator=generator).to(x.dtype)
            )
    leaves = [[x for x in tensors if x.requires_grad] for _, tensors in groups]
    if not roots:
        return [[] for _ in groups]
    flat = [x for own in leaves for x in own]
    found = iter(
        torch.autograd.grad(roots, flat, vectors, None, create_graph, materialize_grads=True)
    )
    return [[next(found).to_dense() for _ in own] for own in leaves]


@functools.cache
def _differentiated(sample, order):
    """A sample whose results are the gradients."""

    def gradients(*args, **kwargs):
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if torch.is_tensor(x)]
        copies = _leaves(sample, [x.detach().clone() for x in tensors])
        with torch.enable_grad():
            results = dataclasses.replace(sample, leaves=tuple(leaves))(copies)
            return _derivatives([(results, copies)], order)[0]

    return dataclasses.replace(sample, function=gradients)


@torch.enable_grad()
def _compiled_gradients(batch, order):
    calls = [sample.__call__ for sample in batch]
    fast = ingot.jit(
        lambda given: [f(x) for f, x in zip(calls, given, strict=True)], fallback=False, threads=1
    )
    for _ in range(2):
        inputs = [_leaves(sample, [x.detach().clone() for x in sample.tensors]) for sample in batch]
        results = fast(inputs)
    assert fast.specializations[0].hits == 1
    found = _derivatives(list(zip(results, inputs, strict=True)), order)
    return [
        Observed(gradients, sample.inputs()) for gradients, sample in zip(found, batch, strict=True)
    ]
