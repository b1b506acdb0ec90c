"""Gradients through branches and loops on data."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, grad
from torch.export import Dim
from torch.func import hessian, jacfwd, jacrev

import ingot
from tests.capture.test_products import Reversal
from tests.helpers.support import Interpreted, assert_same, import_source

WEIGHT = torch.tensor([0.5, -1.5, 0.7])
POINTS = [torch.tensor(x) for x in ([1.0, 2, 3], [-1.0, -2, 0.5], [0.1, 0.2, 0.1], [4.0, -3, 0.3])]


def unsafe_arm(x):
    y = x * WEIGHT
    return (x.log() * y if (x > 0).all() else y.sin() * y.detach()).sum()


def early_return(x):
    if x[0] < 0:
        return x.square().sum()
    y = x.exp()
    if y.sum() > 10:
        with torch.no_grad():
            scale = y.sum()
        y = y.sqrt() * scale
    return (y * x).sum()


def written(x):
    total, y = torch.zeros(()), x * 2
    if x[1] > 0:
        total += y.sum() ** 2
        y[0] = x[2] ** 3
    return total + (y + 1).square().sum()


def selected(x):
    kept = x[x > 0.15] if x[0] > 0 else x * x
    return kept.sin().sum()


def iterated(x):
    y, gain = x, x.cos().abs() + 1.2
    while y.norm() < 20:
        y = y * gain + (y.sin() if y[0] > 2 else 0.1 * y)
    return y.square().sum()


def accumulated(x):
    total = x.sum() * 0
    for step in range(int(x[0].abs()) + 3):
        total += (x * step).sin().prod()
        if total > 0.5:
            break
    return total


def collected(x):
    y, seen = x, []
    while y.abs().max() > 0.05:
        y = y.tanh() * 0.5
        seen.append(y)
    return (torch.stack(seen).cumsum(0) ** 2).sum()


def derivative(function, order):
    def differentiated(x):
        y = function(x := x.detach().requires_grad_())
        for left in reversed(range(order)):
            (slope,) = grad(y, x, create_graph=left > 0)
            y = slope.square().sum()
        return slope

    return differentiated


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "function", [unsafe_arm, early_return, written, selected, iterated, accumulated, collected]
)
def test_the_gradient_is_eager_s(function, order):
    source = derivative(function, order)
    model = Interpreted(import_source(source, (POINTS[0],)))
    for x in POINTS:
        assert_same(model(x), source(x), str(x), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("function", [iterated, collected])
def test_in_c_with_a_dynamic_size(function):
    source = derivative(function, 1)
    model = ingot.compile(source, (POINTS[0],), dynamic_shapes=({0: Dim("n", min=1, max=9)},))
    for x in (*POINTS, torch.cat(POINTS[:2]), POINTS[0][:1]):
        assert_same(model(x), source(x), rtol=1e-3, atol=1e-4)


def twice(function):
    return torch.func.grad(lambda x: torch.func.grad(function)(x).square().sum())


@pytest.mark.parametrize(
    "source",
    [
        torch.func.grad(early_return),
        torch.func.grad(written),
        torch.func.grad_and_value(iterated),
        lambda x: torch.func.vjp(collected, x)[1](x[0]),
        twice(unsafe_arm),
        derivative(lambda x: torch.func.grad(lambda y: unsafe_arm(y * x))(WEIGHT).sum(), 1),
    ],
)
def test_torch_func(source):
    model = Interpreted(import_source(source, (POINTS[0],)))
    for x in POINTS:
        assert_same(model(x), source(x), str(x), rtol=1e-3, atol=1e-4)


def with_a_vector(function):
    return lambda x: torch.stack([function(x), function(x.flip(0)) * x[0]])


@pytest.mark.parametrize(
    "source",
    [
        jacrev(with_a_vector(unsafe_arm)),
        jacrev(with_a_vector(iterated), chunk_size=1),
        jacrev(jacrev(written)),
        jacrev(jacrev(early_return)),
        jacrev(torch.func.grad(selected)),
        jacrev(with_a_vector(collected)),
        pytest.param(jacrev(jacrev(iterated)), marks=pytest.mark.slow),
        derivative(lambda x: jacrev(with_a_vector(unsafe_arm))(x).square().sum(), 1),
    ],
)
@pytest.mark.slow
def test_jacobians(source):
    model = Interpreted(import_source(source, (POINTS[0],)))
    for x in POINTS:
        assert_same(model(x), source(x), str(x), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_the_jacobian_of_a_solver_in_c_with_a_dynamic_size():
    def roots(x):
        y = x * 0 + 1
        while (y * y - x).abs().max() > 1e-4:
            y = (y + x / y) / 2
        return y.cumsum(0)

    shapes = ({0: Dim("n", min=2, max=99)},)
    model = ingot.compile(lambda x: jacrev(roots)(x), (POINTS[0],), dynamic_shapes=shapes)
    for x in (POINTS[0], torch.rand(40) + 1):
        assert_same(model(x), jacrev(roots)(x), rtol=1e-3, atol=1e-4)


def pushed(function):
    return lambda x: torch.func.jvp(function, (x,), (x.cos(),))[1]


def with_duals(function):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent

    return tangent


@pytest.mark.parametrize(
    "source",
    [
        pushed(early_return),
        pushed(lambda x: x[x > 0.15].sin().sum()),
        with_duals(written),
        with_duals(lambda x: (1 - x) * (x + 2) - 3),
        torch.no_grad()(pushed(unsafe_arm)),
        lambda x: hessian(unsafe_arm)(x),
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (
                pushed(collected),
                with_duals(selected),
                with_duals(accumulated),
                lambda x: jacfwd(with_a_vector(iterated))(x),
                lambda x: hessian(iterated)(x),
                derivative(pushed(iterated), 1),
            )
        ),
    ],
)
def test_forward_mode(source):
    model = Interpreted(import_source(source, (POINTS[0],)))
    for x in POINTS:
        assert_same(model(x), source(x), str(x), rtol=1e-3, atol=1e-4)


def test_transforms_within_a_region():
    def descended(x):
        while x.norm() > 0.5:
            x = x - 0.2 * torch.func.grad(lambda x: (x * WEIGHT).square().sum() + x @ x)(x)
        return x

    def mapped(x):
        return (torch.vmap(lambda w: (w * x).sin().sum())(WEIGHT * x) if x[0] > 0 else x).sum()

    for source in (descended, derivative(mapped, 1)):
        model = Interpreted(import_source(source, (POINTS[0],)))
        for x in POINTS:
            assert_same(model(x), source(x), rtol=1e-3, atol=1e-4)


class Halting(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell = nn.Linear(3, 3)

    def forward(self, x):
        spent = torch.zeros(())
        while spent < 1:
            x = self.cell(x).tanh()
            spent = spent + x[0].sigmoid() / 2
        return x


def test_the_option():
    model = ingot.compile(net := Halting(), (POINTS[0],), gradients=["parameters"])
    for x in POINTS:
        found = model["forward_vjp"](x, WEIGHT)["parameters"]
        assert_same(tuple(found.values()), grad(net(x), list(net.parameters()), WEIGHT))


@pytest.mark.slow
def test_a_training_step_under_the_jit():
    def trained(wrap):
        optimizer = torch.optim.SGD((net := Halting()).parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := net(x).square().sum()).backward()
            optimizer.step()
            return loss.detach()

        return step, [*map(step, POINTS), net.cell.weight.detach()]

    fast, found = trained(lambda x: ingot.jit(x, fallback=False))
    assert_same(found, trained(lambda x: x)[1])
    assert fast.specializations[0].hits == 3


@pytest.mark.slow
@pytest.mark.parametrize("function", [early_return, written, selected, iterated])
def test_a_jitted_function_is_differentiated_from_outside(function):
    fast = ingot.jit(function, fallback=False)
    for x in (x.clone().requires_grad_() for x in POINTS):
        assert_same(grad(fast(x), x), grad(function(x), x), rtol=1e-3, atol=1e-4)
    assert fast.specializations[0].hits == 3


def custom(x):
    return (Reversal.apply(x) if x[0] > 0 else x * x).sum()


def mapped_arm(x):
    y = x * 2
    return (torch.vmap(lambda w: w * y)(WEIGHT).sum(0) if x[0] > 0 else WEIGHT).sum()


def noisy(x):
    return (x * torch.rand(3) if x[0] > 0 else x * x).sum()


def clipped_unseen(x):
    y = x * 2
    if x[0] > 0:
        y.detach().clamp_(0, 1)
    return y.sum()


def shrinking(x):
    while x.sum() > 1:
        x = x[x < x.max()] * 0.9
    return x.sum()


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (custom, "autograd.Function"),
        (lambda x: jacfwd(jacfwd(unsafe_arm))(x).sum(), "two levels of forward-mode"),
        (pushed(early_return), "through no_grad"),
        (pushed(clipped_unseen), "where autograd does not see it"),
        (
            lambda x: torch.vmap(torch.func.grad(lambda w: w * 2 if x[0] > 0 else w))(x).sum(),
            "vmap",
        ),
        (lambda x: torch.func.grad(mapped_arm)(x).sum(), "uses torch.func"),
        (noisy, "random numbers"),
        (clipped_unseen, "where autograd does not see it"),
        (shrinking, "changes a size"),
    ],
)
def test_what_its_graph_would_get_wrong_is_refused(function, text):
    with pytest.raises(ingot.UnsupportedError, match=rf"{text}.*test_gradients.py:\d+"):
        import_source(derivative(function, 1), (POINTS[0],))
