"""Checks the harness itself, with executors that are known to be right or wrong."""

import os

import torch
from torch.utils import _pytree as pytree

import ingot

from .results import CRASHED, PASSED, REFUSED, WRONG, Result
from .trial import outcomes_of
from .workers import LostError, in_workers


def result_of(name, executor, variant="float32"):
    return Result(name, variant, {}, 0, outcomes_of(name, variant, executor, limit=8, seed=0))


def eager_then(change):
    def executor(model, *_):
        return lambda inputs: pytree.tree_map_only(torch.Tensor, change, model(inputs))

    return executor


def changing(change):
    return lambda model, *_: lambda inputs: [list(change(*each)) for each in model(inputs)]


def raising(error):
    def executor(*_):
        raise error

    return executor


def check_verdicts():
    expected = [
        ("add", eager_then(lambda x: x), PASSED),
        ("add", eager_then(lambda x: x * 1.0001), WRONG),
        ("add", eager_then(lambda x: x * torch.nan), WRONG),
        ("add", eager_then(torch.Tensor.double), WRONG),
        ("add", eager_then(lambda x: x.unsqueeze(0)), WRONG),
        ("topk", eager_then(lambda x: x if x.is_floating_point() else x * 0), WRONG),
        ("linalg.svd", changing(lambda u, s, vh: (-u, s, -vh)), PASSED),
        ("linalg.svd", changing(lambda u, s, vh: (-u, s, vh)), WRONG),
        ("linalg.svd", changing(lambda u, s, vh: (u * 2, s, vh / 2)), WRONG),
        ("linalg.eigh", changing(lambda values, vectors: (values, -vectors)), PASSED),
        ("linalg.eigh", changing(lambda values, vectors: (values, vectors.flip(-1))), WRONG),
        ("empty", eager_then(lambda x: x.fill_(7)), PASSED),
        ("add", raising(ingot.UnsupportedError("refused")), REFUSED),
        ("add", raising(ingot.IngotError("not a refusal")), CRASHED),
    ]
    for row, (name, executor, status) in enumerate(expected):
        assert result_of(name, executor).status == status, f"row {row} is not {status}"
    assert result_of("sum", eager_then(lambda x: x * 1.1), "bfloat16").status == WRONG


def check_eligibility():
    refusing = raising(ingot.UnsupportedError("refused"))
    assert result_of("add", refusing).exclusion is None
    assert "random" in result_of("randn", refusing).exclusion
    assert "depend on data" in result_of("masked_select", refusing).exclusion


def check_lost_workers():
    answers = dict(in_workers(lambda task: task or os._exit(3), [1, 0, 2], jobs=1, patience=600))
    assert isinstance(answers.pop(0), LostError)
    assert answers == {1: 1, 2: 2}


if __name__ == "__main__":
    check_lost_workers()
    check_verdicts()
    check_eligibility()
