"""Grows one of PyTorch's samples of an operator to a realistic size, by trying it on eager."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tests.conformance.samples import Sample, samples_of

ELEMENTS, SECONDS = 1 << 19, 2e-3
"""A sample has grown enough when its inputs and results, or eager's time, reach one of these."""
SAMPLES_TRIED = 6
_MATRIX_OPERATORS = ("linalg.", "cholesky", "lu", "triangular_solve", "logdet", "pinverse", "svd")

Choice = Callable[[int, Tensor, int], bool]
"""Whether to grow an axis, given the number of a tensor, the tensor and the axis."""


def scaled(name: str, variant: str) -> Sample | None:
    """The first of the largest samples that eager takes at that size, and does not just alias."""
    samples = [x for x in samples_of(name, variant) if x.tensors and _is_dense(x)]
    samples.sort(key=lambda x: -sum(tensor.numel() for tensor in x.tensors))
    for sample in samples[:SAMPLES_TRIED]:
        for choice in _choices(sample):
            with contextlib.suppress(Exception):  # Eager refuses sizes that do not fit each other.
                return _grown(sample, choice, name.startswith(_MATRIX_OPERATORS))
    return None


def _is_dense(sample: Sample) -> bool:
    return all(x.layout is torch.strided and x.numel() for x in sample.tensors)


def _choices(sample: Sample) -> Iterator[Choice]:
    first = sample.tensors[0]
    if first.ndim > 3:  # Likely images, with a batch and channels.
        yield lambda at, x, axis: at == 0 and axis > 1
    yield lambda at, x, axis: x.ndim - axis <= 2 and x.shape[axis] > 1
    yield lambda at, x, axis: x.shape[axis] > 1
    for size in dict.fromkeys(first.shape):
        yield lambda at, x, axis, size=size: x.shape[axis] == size
    for chosen in range(first.ndim):
        yield lambda at, x, axis, chosen=chosen: (at, axis) == (0, chosen)


def _grown(sample: Sample, choice: Choice, are_matrices: bool) -> Sample:
    for step in range(2, 40):
        factor, numbers = round(2 ** (step / 2)), itertools.count()

        def grow(leaf: object, factor: int = factor, numbers: Iterator[int] = numbers) -> object:
            if not isinstance(leaf, Tensor):
                return leaf
            at = next(numbers)
            factors = [factor if choice(at, leaf, axis) else 1 for axis in range(leaf.ndim)]
            return _like(leaf, factors, are_matrices)

        larger = sample.map(grow)
        inputs = larger.inputs()
        larger(larger.inputs())
        start = time.perf_counter()
        results = [x for x in larger(inputs) if isinstance(x, Tensor)]
        seconds = time.perf_counter() - start
        storages = {x.untyped_storage().data_ptr() for x in inputs}
        if all(x.untyped_storage().data_ptr() in storages for x in results):
            break
        if sum(x.numel() for x in (*inputs, *results)) >= ELEMENTS or seconds >= SECONDS:
            return larger
    raise ValueError("the sample computes nothing, or does not grow")


def _like(x: Tensor, factors: list[int], is_matrix: bool) -> Tensor:
    """New values in the range of the old ones, so that indices and domains stay valid."""
    shape = [size * factor for size, factor in zip(x.shape, factors, strict=True)]
    if math.prod(factors) == 1:
        return x
    if is_matrix and x.is_floating_point() and x.ndim > 1 and x.shape[-1] == x.shape[-2]:
        return _matrices_like(x.repeat(*factors[:-2], 1, 1), factors[-1], factors[-2])
    if is_matrix and x.dtype is torch.int32:  # Pivots.
        batch = shape[:-1] if factors[-1] == 1 else x.shape[:-1]
        return torch.arange(1, shape[-1] + 1, dtype=x.dtype).repeat(*batch, 1)
    if x.is_floating_point():
        finite, count = x[x.isfinite()], math.prod(shape)
        distinct = torch.linspace(finite.min(), finite.max(), count, dtype=x.dtype)
        values = distinct[torch.randperm(count)].reshape(shape)
    else:
        values = torch.randint(int(x.min()), int(x.max()) + 1, shape).to(x.dtype)
    is_sorted = x.shape[-1] > 2 and torch.equal(x, x.sort().values)
    return values.sort().values if is_sorted else values


def _matrices_like(x: Tensor, columns: int, rows: int) -> Tensor:
    """Keeps them triangular, symmetric, definite and well conditioned, if they were."""
    if rows != columns:
        return x.repeat(*[1] * (x.ndim - 2), rows, columns)
    blocks = torch.kron(torch.diag(torch.rand(rows, dtype=x.dtype) + 0.5), x.contiguous())
    if torch.equal(x, x.tril()) or torch.equal(x, x.triu()):
        return blocks
    rotation = torch.linalg.qr(torch.randn(blocks.shape[-2:], dtype=x.dtype)).Q
    return rotation @ blocks @ rotation.T
