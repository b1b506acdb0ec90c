"""Training steps as people write them, under the JIT and as builds."""

import functools
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import ingot
from tests.capture.test_autograd import mlp
from tests.helpers.support import assert_same


def stock(optimizer, loss_of):
    def step(x):
        optimizer.zero_grad()
        (loss := loss_of(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return step


def with_a_schedule():
    optimizer = optim.SGD((net := mlp(3, 4, 1)).parameters(), 0.1)
    schedule, step = optim.lr_scheduler.ExponentialLR(optimizer, 0.8), stock(optimizer, net)
    return net, lambda x: (step(x), schedule.step())[0]


def with_a_rate_from_data():
    step = stock(optimizer := optim.AdamW((net := mlp(3, 4, 1)).parameters()), net)

    def adapted(x):
        optimizer.param_groups[0]["lr"] = x.abs().mean() / 100
        return step(x)

    return net, adapted


def adversarial():
    maker, critic = nets = nn.ModuleList([mlp(3, 4, 3), mlp(3, 4, 1)])
    first, second = (optim.Adam(x.parameters(), 0.01) for x in (critic, maker))

    def step(x):
        made = maker(x.cos())
        loss = stock(first, lambda x: critic(made.detach()) + critic(x).exp())(x)
        return loss, stock(second, critic)(made)

    return nets, step


def sometimes():
    optimizer = optim.SGD((net := mlp(3, 4, 1)).parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        (loss := net(x).square().mean()).backward()
        if x.mean() > 0:
            optimizer.step()
        return loss.detach()

    return net, step


def accumulating():
    """It follows the remedies that a build gives for a step that is not always taken."""
    optimizer, counts = optim.Adam((net := mlp(3, 4, 1)).parameters(), 0.1), {"calls": 0}

    def step(x):
        (loss := net(x).square().mean()).backward()
        counts["calls"] += 1
        if counts["calls"] % 3 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return loss.detach()

    for x in torch.randn(3, 5, 3):
        step(x)
    return net, step


def by_hand():
    net = mlp(3, 4, 1)

    def step(x):
        (loss := net(x[x[:, 0] > -0.5]).square().sum()).backward()
        with torch.no_grad():
            for weight in net.parameters():
                weight -= 0.1 * weight.grad
                weight.grad.zero_()
        return loss.detach()

    return net, step


def tied_and_unused():
    first, second, _ = nets = nn.ModuleList([nn.Linear(3, 3) for _ in range(3)])
    second.weight = first.weight
    optimizer = optim.AdamW(nets.parameters(), 0.01, fused=True)
    return nets, stock(optimizer, lambda x: second(first(x).tanh()))


def checkpointed():
    optimizer = optim.SGD((net := mlp(3, 4, 1)).parameters(), 0.1, foreach=True)
    return net, stock(optimizer, lambda x: checkpoint(net, x, use_reentrant=False))


def recurrent():
    optimizer = optim.Adam((net := nn.LSTM(3, 4)).parameters(), 0.01)
    return net, stock(optimizer, lambda x: net(x[:, None])[0])


@pytest.mark.slow
@pytest.mark.parametrize("is_jitted", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        with_a_schedule,
        with_a_rate_from_data,
        adversarial,
        sometimes,
        by_hand,
        tied_and_unused,
        checkpointed,
        recurrent,
    ],
)
def test_a_step_is_eager_s(make, is_jitted):
    (net, step), (twin, twin_step) = (torch.manual_seed(0) and make() for _ in range(2))
    batches = torch.randn(7, 5, 3)
    fast = ingot.jit(step, fallback=False) if is_jitted else ingot.compile(step, (batches[0],))
    for x in batches:
        assert_same(fast(x), twin_step(x), rtol=1e-3, atol=1e-5)
    if is_jitted:
        assert [x.hits for x in fast.specializations] == [6]
        states = ([(x.detach(), x.grad) for x in each.parameters()] for each in (net, twin))
        assert_same(*states, rtol=1e-3, atol=1e-5)


def test_a_step_that_clears_the_gradients_last_leaves_the_model_as_it_was():
    def make():
        optimizer = optim.SGD((net := mlp(3, 4, 1)).parameters(), 0.1, momentum=0.5)

        def step(x):
            (loss := net(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return net, step

    (net, step), (_, twin_step) = (torch.manual_seed(0) and make() for _ in range(2))
    trainer = ingot.compile(step, (torch.randn(5, 3),))
    assert all(x.grad is None for x in net.parameters())
    for x in torch.randn(4, 5, 3):
        assert_same(trainer(x), twin_step(x), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_build_accumulates_gradients_over_several_calls():
    (_, step), (_, twin_step) = (torch.manual_seed(0) and accumulating() for _ in range(2))
    trainer = ingot.compile(step, (torch.randn(5, 3),))
    for x in torch.randn(8, 5, 3):
        assert_same(trainer(x), twin_step(x), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_build_follows_an_optimizer_that_branches_on_its_own_state():
    def make():
        step = stock(optim.ASGD((net := mlp(3, 4, 1)).parameters(), 0.1, t0=2), net)
        step(torch.ones(5, 3))
        return step

    step, twin_step = (torch.manual_seed(0) and make() for _ in range(2))
    trainer = ingot.compile(step, (torch.randn(5, 3),))
    for x in torch.randn(6, 5, 3):
        assert_same(trainer(x), twin_step(x), rtol=1e-3, atol=1e-5)


def test_a_jitted_step_may_keep_its_gradients_as_zeros():
    def make():
        optimizer = optim.SGD((net := mlp(3, 4, 1)).parameters(), 0.1)
        optimizer.zero_grad = functools.partial(optimizer.zero_grad, set_to_none=False)
        return stock(optimizer, net)

    step, twin_step = (torch.manual_seed(0) and make() for _ in range(2))
    fast = ingot.jit(step, fallback=False)
    for x in torch.randn(4, 5, 3):
        assert_same(fast(x), twin_step(x))
    assert [x.hits for x in fast.specializations] == [3]


def test_a_step_gets_no_warning_about_training_mode():
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    with warnings.catch_warnings(action="error"):
        ingot.compile(stock(optim.SGD(net.parameters(), 0.1), net), (torch.randn(5, 3),))


def test_a_c_program_trains_and_goes_on_from_saved_state(tmp_path):
    def make():
        return stock(optim.AdamW((net := mlp(3, 4, 1)).parameters(), 0.05), net)

    step, twin_step = (torch.manual_seed(0) and make() for _ in range(2))
    batches, source = torch.randn(20, 5, 3), Path(__file__).with_name("training.c")
    ingot.build(step, (batches[0],), out=tmp_path)
    command = ["cc", "-I.", source, "libmodel.a", "-lm", "-pthread", "-o", "train"]
    subprocess.run(command, cwd=tmp_path, check=True)
    printed = subprocess.check_output("./train", cwd=tmp_path, input=batches.numpy().tobytes())
    losses = torch.tensor([float(x) for x in printed.split()])
    assert_same(losses, torch.stack([twin_step(x) for x in batches]), rtol=1e-3, atol=1e-6)
