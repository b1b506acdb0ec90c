"""What is known to lose to PyTorch's kernel is left to it, unless that is forbidden."""

import logging

import pytest
import torch

import ingot
from ingot import torch_compat
from tests.helpers.jit import assert_agrees


def wave(x):
    return torch.special.bessel_j0(x * 2) + 1


def left_by(function, *inputs, **options):
    fast = ingot.jit(function, **options)
    assert_agrees(fast, function, lambda: inputs)
    return list(fast.specializations[0].fallbacks)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_a_large_one_is_left_and_listed_without_a_warning(kind, caplog):
    with caplog.at_level(logging.WARNING, "ingot"):
        (left,) = left_by(wave, torch.rand(300, 300), strategy=[(kind, 1)])
    assert "special_bessel_j0" in left and "faster" in left
    assert not caplog.records


def test_a_small_one_is_compiled():
    assert left_by(wave, torch.rand(30, 30)) == []


def test_without_fallback_it_is_compiled():
    assert left_by(wave, torch.rand(300, 300), fallback=False) == []


@pytest.mark.parametrize(("rows", "has_dots"), [(64, True), (64, False), (2, True)])
def test_bfloat16_products_of_many_rows_go_to_a_cpus_dot_products(rows, has_dots, monkeypatch):
    monkeypatch.setattr(torch_compat, "multiplies_bfloat16", lambda: has_dots)
    x, weight = (torch.randint(-1, 2, (n, 256)).bfloat16() for n in (rows, 256))
    left = left_by(lambda x, weight: (x @ weight).relu(), x, weight)
    assert len(left) == (rows == 64 and has_dots)
