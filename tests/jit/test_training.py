"""Whole training runs follow eager's loss curve, and builds give gradients."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import ingot
from tests.helpers.jit import DOORS, assert_agrees, through_jit
from tests.helpers.support import assert_same
from tests.jit import training


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "door"),
    [("Transformer", "ingot.jit"), pytest.param("Cnn", "torch.compile", marks=pytest.mark.sweep)],
)
def test_two_hundred_steps(kind, door):
    training.assert_follows_eager(getattr(training, kind), DOORS[door])


@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
def test_an_output_whose_windows_overlap_gets_all_of_its_gradient(door):
    def windows(x):
        return (2 - x).unfold(0, 3, 1)

    assert_agrees(door(windows), windows, lambda: (torch.randn(11, 7, requires_grad=True),))


@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
def test_the_cotangents_of_sums_and_others_come_in_any_order(door):
    def three(x):
        return (x * x).view(-1), x + 1, x.sin()[:, None].exp()

    fast = door(three)
    for rows, summed in ((3, "yyy"), (3, "yyy"), (3, "nyn"), (5, "nnn"), (6, "yyy"), (3, "yyy")):
        x = torch.randn(rows, 4, requires_grad=True)
        losses = (
            sum(3 * (y if how == "y" else y.cos()).sum() for y, how in zip(ys, summed, strict=True))
            for ys in (fast(x), three(x))
        )
        assert_same(*(torch.autograd.grad(loss, x) for loss in losses))


@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
def test_backward_does_not_compute_again_from_an_input_that_was_changed(door):
    def count(x, counter):
        scale = counter + torch.ones(9, 1)
        counter.mul_(-2)
        return x * scale

    assert_agrees(
        door(count), count, lambda: (torch.randn(9, 5, requires_grad=True), torch.rand(5))
    )


@pytest.mark.sweep
def test_two_ranks_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    where = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [*launcher, *where, training.__file__],
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0 and done.stdout.count("followed") == 2, done.stderr[-3000:]


@pytest.mark.parametrize("arguments", [{"is_causal": True, "enable_gqa": True}, {"masked": True}])
def test_attention(arguments):
    visible = torch.arange(7) < torch.tensor([[2], [0], [7], [3], [1]])
    keywords = {"attn_mask": visible} if "masked" in arguments else arguments
    heads = 4 if "masked" in arguments else 2

    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, **keywords)

    shapes = [(2, 4, 5, 8), (2, heads, 7, 8), (2, heads, 7, 8)]
    assert_agrees(
        through_jit(attend), attend, lambda: [torch.randn(x, requires_grad=True) for x in shapes]
    )


def test_forces_from_a_build_at_any_size(tmp_path):
    def energy(positions, kinds):
        squares = (positions[:, None] - positions).square().sum(-1)
        return ((squares + 1).rsqrt() * kinds).sum(), kinds.argmax()

    atoms = {0: Dim("atoms", min=2, max=99)}
    example = torch.randn(4, 3), torch.ones(4, dtype=torch.long)
    ingot.build(energy, example, out=tmp_path, dynamic_shapes=(atoms, atoms), gradients=True)
    model = ingot.load(tmp_path)
    for count in (2, 31):
        positions, kinds = torch.randn(count, 3, requires_grad=True), torch.randint(3, (count,))
        (forces,) = torch.autograd.grad(-energy(positions, kinds)[0], positions)
        found = model["forward_vjp"](positions.detach(), kinds, torch.tensor(-1.0))
        assert_same(
            found, {"inputs": {"positions": forces}, "parameters": {}}, rtol=1e-4, atol=1e-5
        )


def test_fine_tuning_a_head_without_autograd():
    module = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 2))
    x, target = torch.randn(6, 5), torch.randn(6, 2)
    model = ingot.compile(module, (x,), gradients=["2"])
    first, optimizer = model(x), torch.optim.SGD(module[2].parameters(), 0.05)
    for _ in range(5):
        model["update"](model["forward_vjp"](x, 2 * (model(x) - target))["parameters"], 0.05)
        optimizer.zero_grad()
        (module(x) - target).square().sum().backward()
        optimizer.step()
    assert_same(
        model["parameters"](), {f"2.{k}": x.detach() for k, x in module[2].named_parameters()}
    )
    model.reset()
    assert_same(model(x), first)


@pytest.mark.parametrize(
    ("source", "wanted", "text"),
    [
        (nn.Linear(2, 2), "wieght", "did you mean 'weight'"),
        (torch.sin, "parameters", "no floating-point parameters"),
        (nn.Dropout(), True, "other random numbers"),
    ],
)
def test_gradients_that_cannot_be_had(source, wanted, text):
    with pytest.raises(ingot.IngotError, match=text):
        ingot.compile(source, (torch.ones(2),), gradients=wanted)


def test_the_gradients_of_a_convolution_without_channels():
    def inputs():
        return tuple(torch.randn(x, requires_grad=True) for x in [(2, 0, 9), (5, 0, 3), (5,)])

    def convolve(x, weight, bias):
        return functional.conv1d(x, weight, bias)

    assert_agrees(through_jit(convolve), convolve, inputs)
