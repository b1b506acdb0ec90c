"""Whole training steps, and derivatives of any order, through `ingot.jit`."""

import copy

import pytest
import torch
from torch import func, nn, optim
from torch.autograd import grad
from torch.nn import functional
from torch.optim import lr_scheduler

import ingot
from ingot.errors import UnsupportedError
from tests.capture.test_autograd import mlp
from tests.capture.test_products import Reversal
from tests.helpers.support import assert_same


def like_eager(session, specializations=1, **options):
    """`session(wrap)` yields what to compare. Returns the jitted function."""
    jitted = []

    def jit(source):
        jitted.append(ingot.jit(source, fallback=False, **options))
        return jitted[-1]

    def results(wrap):
        torch.manual_seed(0)
        return [copy.deepcopy(x) for x in session(wrap)]

    for step, pair in enumerate(zip(results(jit), results(lambda x: x), strict=True)):
        assert_same(*pair, f"step {step}", rtol=1e-3, atol=1e-5)
    (fast,) = jitted
    assert len(fast.specializations) == specializations
    assert fast.specializations[-1].hits
    return fast


def gradients(net):
    return [x.grad for x in net.parameters()]


def training_state(net, optimizer):
    return dict(net.state_dict()), gradients(net), list(optimizer.state_dict()["state"].values())


def cosine(optimizer):
    return lr_scheduler.CosineAnnealingLR(optimizer, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimize", "schedule", "specializations"),
    [
        (lambda x: optim.SGD(x, 0.1), cosine, 1),
        (lambda x: optim.SGD(x, 0.1, momentum=0.9, weight_decay=0.1), cosine, 1),
        (lambda x: optim.Adam(x, torch.tensor(0.01)), cosine, 1),
        (lambda x: optim.AdamW([{"params": x[:2], "lr": 0.1}, {"params": x[2:]}]), cosine, 1),
        (optim.AdamW, lambda x: lr_scheduler.OneCycleLR(x, 0.05, 10), 2),
        (optim.RMSprop, cosine, 1),
    ],
)
def test_a_step_leaves_all_as_eager_does(optimize, schedule, specializations):
    def session(wrap):
        net = nn.Sequential(nn.Linear(3, 8, False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
        scheduler = schedule(optimizer := optimize(list(net.parameters())))

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            loss = functional.mse_loss(net(x), y)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
            return loss, norm

        for _ in range(8):
            yield [x.detach() for x in step(torch.randn(6, 3), torch.randn(6, 2))]
            scheduler.step()
            yield training_state(net, optimizer)

    compiled = like_eager(session, specializations).specializations[-1]._compiled
    assert compiled.checks_overlap, "the updates are made in place"


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_between_steps(set_to_none):
    def session(wrap):
        optimizer = optim.SGD((net := mlp(3, 4, 1)).parameters(), 0.1)
        accumulate = wrap(lambda x: net(x).square().mean().backward())
        for call in range(12):
            accumulate(torch.randn(5, 3))
            yield gradients(net)
            if call % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none)

    like_eager(session, 1 + set_to_none)


@pytest.mark.slow
def test_a_step_takes_any_batch_and_spares_a_gradient_that_was_kept():
    def session(wrap):
        optimizer, kept = optim.Adam((net := mlp(3, 4, 1)).parameters()), []

        @wrap
        def step(x):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()

        for rows in (2, 3, 4, 5, 6, 2):
            step(torch.randn(rows, 3))
            kept.append(net[0].weight.grad)
        yield kept, training_state(net, optimizer)

    like_eager(session, strategy=[("dynamic", 1)])


def test_an_optimizer_alone():
    def session(wrap):
        optimizer = optim.AdamW((net := mlp(3, 4, 1)).parameters())
        step = wrap(lambda: optimizer.step())
        for _ in range(4):
            optimizer.zero_grad()
            stale = net(torch.randn(5, 3)).sum()
            stale.backward(retain_graph=True)
            step()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                grad(stale, net[0].weight)
            yield training_state(net, optimizer)

    like_eager(session)


def residual(net, x):
    if not x.requires_grad:
        x.requires_grad_()
    (slope,) = grad(net(x).sum(), x, create_graph=True)
    return (grad(slope.sum(), x, create_graph=True)[0] + slope).square().mean()


@pytest.mark.parametrize("is_whole", [True, False])
def test_an_argument_is_made_to_need_a_gradient(is_whole):
    def session(wrap):
        net = mlp(1, 4, 1)

        @wrap
        def loss(x):
            found = residual(net, x)
            return found.backward() if is_whole else found

        for _ in range(4):
            found = loss(x := torch.randn(5, 1))
            if not is_whole:
                found.backward()
            yield x.requires_grad, x.grad, gradients(net)

    like_eager(session)


def test_a_result_that_needs_another_backward_is_refused():
    net = mlp(3, 1)

    def twice(x):
        net(x).sum().backward()
        return net(x)

    with pytest.raises(UnsupportedError, match="can still be differentiated"):
        ingot.jit(twice, fallback=False)(torch.randn(2, 3))


@pytest.mark.parametrize("kind", ["on the weight", "register_hook", "register_prehook"])
def test_a_hook_that_is_added_later_runs(kind):
    net, seen = mlp(3, 1), []
    fast = ingot.jit(lambda x: net(x).sum().backward())
    for _ in range(2):
        fast(torch.randn(2, 3))
    if kind == "on the weight":
        net[0].weight.register_post_accumulate_grad_hook(seen.append)
    else:
        accumulator = torch.autograd.graph.get_gradient_edge(net[0].weight).node
        getattr(accumulator, kind)(lambda *given: seen.append(given))
    with pytest.warns(UserWarning, match="history or a hook"):
        fast(torch.randn(2, 3))
    assert len(seen) == 1


def test_a_hook_on_an_accumulator_is_refused():
    net = mlp(3, 1)
    node = torch.autograd.graph.get_gradient_edge(net[0].weight).node
    node.register_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="which has a hook"):
        ingot.jit(lambda x: net(x).sum().backward(), fallback=False)(torch.randn(2, 3))


def test_transforms_at_many_sizes():
    def session(wrap):
        layer = nn.Linear(3, 2)
        fast = wrap(lambda x: func.vmap(func.jacrev(layer))(x))
        for rows in (2, 3, 4, 5, 6):
            yield fast(torch.randn(rows, 3)).detach()

    like_eager(session, 3)


POINT = torch.tensor([1.0, 2.0])


def test_a_transform_finds_a_global():
    def session(wrap):
        fast = wrap(lambda x: func.grad(lambda p: (p * x).sin().sum())(POINT))
        yield from map(fast, torch.randn(3, 2))

    like_eager(session)


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(result := x.exp())
        return result

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


class Steering(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(3, 4, 2)

    def forward(self, x):
        with torch.no_grad():
            scale = x.norm()
        y = self.net(Reversal.apply(x.sin()))
        y = Exponential.apply(y) * scale
        return y[:, 0], y[:, 1]


def normalized():
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4, False))
    return nn.Sequential(first, nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1, False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "order", "kind"),
    [(lambda: mlp(3, 4, 1), 3, "dynamic"), (Steering, 2, "static"), (normalized, 2, "static")],
)
def test_a_backward_pass_is_differentiated(make, order, kind):
    def session(wrap):
        fast = wrap(net := make())
        for call in range(4):
            net.zero_grad()
            x = torch.randn(5 + call * (kind == "dynamic"), 3, requires_grad=True)
            loss = fast(x)[0].square().sum()
            for _ in range(order - 1 if call != 2 else 0):
                loss = grad(loss, x, create_graph=True)[0].square().sum() + loss
            loss.backward()
            yield x.grad, gradients(net), dict(net.state_dict())

    like_eager(session, strategy=[(kind, 1)])


def test_a_second_derivative_has_the_draws_of_the_first():
    fast = ingot.jit(lambda x: functional.dropout(x**3 + 0 * torch.rand(99), 0.5), fallback=False)
    for _ in range(3):
        y = fast(x := (torch.rand(99) + 1).requires_grad_())
        (slope,) = grad(y.sum(), x, create_graph=True)
        assert_same(grad(slope.sum(), x)[0], (12 * x * (y != 0)).detach())
    assert fast.specializations[0].hits == 2


def test_a_change_between_the_passes_is_refused():
    fast = ingot.jit(net := mlp(3, 4, 1))
    for _ in range(2):
        y = fast(x := torch.randn(2, 3, requires_grad=True))
    net[1] = nn.Sigmoid()
    (slope,) = grad(y.sum(), x, create_graph=True)
    with pytest.raises(UnsupportedError, match="has changed since the forward pass"):
        slope.sum().backward()


def test_torch_compile_names_the_remedy():
    x = torch.randn(3, requires_grad=True)
    y = torch.compile(lambda x: x.exp() * 2, backend="ingot")(x)
    (slope,) = grad(y.sum(), x, create_graph=True)
    assert_same(slope.detach(), y.detach())
    with pytest.raises(UnsupportedError, match=r"use ingot\.jit"):
        slope.sum().backward()


@pytest.mark.parametrize("wrap", [ingot.jit, lambda x: torch.compile(x, backend="ingot")])
def test_a_refused_second_derivative_is_not_left_out_of_a_sum(wrap):
    fast = wrap(lambda x: x.sin() * x)
    x = torch.rand(3, requires_grad=True)
    for _ in range(2):
        y = fast(source := x * 1)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True, retain_graph=True)
    if wrap is ingot.jit:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            y = fast(source)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(ingot.UnsupportedError, match="cannot be differentiated"):
        torch.autograd.grad((slope + x).sum(), x)
