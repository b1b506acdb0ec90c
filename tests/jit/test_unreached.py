"""What eager's backward pass does not reach or read, a compiled one must not either."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim

import ingot
from ingot.errors import UnsupportedError
from ingot.torch_compat import backward_passes
from tests.capture.test_autograd import mlp
from tests.helpers.support import Interpreted, assert_same, import_source
from tests.jit.test_derivatives import gradients, like_eager, training_state

SIGNED = [torch.tensor(x) for x in ([1.0, 2, 3], [-1.0, -2, 0], [3.0, -1, 2], [-1.0, 0, 9])]


def two_heads(with_norm):
    norm = nn.BatchNorm1d(3) if with_norm else nn.Identity()
    net = nn.ModuleList([mlp(3, 3), norm, mlp(3, 2), mlp(3, 2)])

    def heads(x):
        shared = net[1](net[0](x))
        distances = (shared[:, None] - shared).square().sum(-1).sqrt()
        return net[2](shared), net[3](shared), distances

    return net, heads


def unused_results(wrap, with_norm):
    net, heads = two_heads(with_norm)
    fast = wrap(heads)
    for step, rows in enumerate((4, 4, 4)):
        net.zero_grad()
        fast(torch.randn(rows, 3))[step % 2].sin().sum().backward()
        yield gradients(net)


@pytest.mark.parametrize("with_norm", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_unused_result_gives_no_gradient(with_norm):
    like_eager(lambda wrap: unused_results(wrap, with_norm))


@pytest.mark.slow
def test_nor_does_it_with_dynamic_sizes_or_under_torch_compile():
    like_eager(lambda wrap: unused_results(wrap, False), strategy=[("dynamic", 1)])
    found = []
    for wrap in (lambda f: torch.compile(f, backend="ingot", options={"fallback": False})), None:
        torch.manual_seed(0)
        found.append(list(unused_results(wrap or (lambda f: f), True)))
    assert_same(*found, rtol=1e-3, atol=1e-5)


def routed(net, x):
    root = (net[0](x).relu() * 0 + x.relu()).sqrt()
    if (x > 0).all():
        return net[1](root)
    return net[2](x) if x[0] > 0 else x * net[0].bias


def repeated(net, x):
    y = net[0](x)
    for _ in range(int(x[0].clamp(min=0))):
        y = net[1](y).tanh() if x[1] > 0 else net[2](y).tanh()
    return y


def three_layers():
    return nn.ModuleList(nn.Linear(3, 3) for _ in range(3))


@pytest.mark.slow
@pytest.mark.parametrize("model", [routed, repeated])
def test_a_path_that_is_not_taken_gives_no_gradient(model):
    def session(wrap):
        net = three_layers()
        fast = wrap(lambda x: model(net, x))
        for x in SIGNED[:1] + SIGNED:
            net.zero_grad()
            fast(x).square().sum().backward()
            yield gradients(net)

    like_eager(session)


@pytest.mark.slow
def test_nor_does_it_give_one_of_the_second_order():
    def session(wrap):
        net = three_layers()
        fast = wrap(lambda x: net[0](x).sin() if x.sum() > 0 else net[1](x).cos())
        for x in SIGNED[:1] + SIGNED:
            net.zero_grad()
            x = x.clone().requires_grad_()
            torch.autograd.grad(fast(x).sum(), x, create_graph=True)[0].square().sum().backward()
            yield gradients(net)

    like_eager(session)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:]])
def test_an_unused_input_that_is_written_gives_no_gradient(part):
    def session(wrap):
        weights = nn.ParameterList(torch.randn(3) for _ in range(2))

        def scale(*inputs):
            for x, weight in zip(inputs, weights, strict=True):
                x.mul_(weight)

        fast = wrap(scale)
        for step in range(3):
            weights.zero_grad()
            inputs = [part(torch.randn(2, 3, requires_grad=True) * 2) for _ in weights]
            fast(*inputs)
            inputs[step % 2].sum().backward()
            yield gradients(weights)

    like_eager(session)


def test_an_infinite_derivative_before_an_untaken_arm_does_no_harm():
    def slope(x):
        root = (x := x.detach().requires_grad_()).abs().sqrt()
        return torch.autograd.grad((root if (x != 0).all() else x * x).sum(), x)

    model = Interpreted(import_source(slope, SIGNED[0]))
    assert_same(list(map(model, SIGNED)), list(map(slope, SIGNED)))


def test_before_a_taken_arm_zero_times_infinity_is_eager_s_nan():
    def slope(x):
        muted = (x := x.detach().requires_grad_()).sqrt() * 0
        return torch.autograd.grad((muted if x[0] > 1 else x * x).sum(), x)[0].isnan()

    points = torch.tensor([[2.0, 0], [1, 0]])
    model = Interpreted(import_source(slope, (points[0],)))
    assert_same(list(map(model, points)), list(map(slope, points)))


def routed_step(has_gradients):
    net = three_layers()
    optimizer = optim.SGD(net.parameters(), 0.1, weight_decay=0.5)
    for weight in net.parameters() if has_gradients else ():
        weight.grad = torch.zeros_like(weight)

    def step(x):
        optimizer.zero_grad(set_to_none=not has_gradients)
        routed(net, x).square().sum().backward()
        optimizer.step()

    return net, step


@pytest.mark.slow
def test_a_step_whose_gradients_may_be_none_is_refused_with_a_remedy():
    with pytest.raises(UnsupportedError, match=r"grad None on some paths only.*set_to_none"):
        import_source(routed_step(has_gradients=False)[1], SIGNED[0])

    def session(wrap):
        net, step = routed_step(has_gradients=True)
        return ((fast(x), dict(net.state_dict())) for fast in [wrap(step)] for x in SIGNED)

    like_eager(session)


@pytest.mark.slow
def test_a_step_is_skipped_on_a_loss_that_is_not_finite():
    def session(wrap):
        net = mlp(3, 2)
        optimizer = optim.SGD(net.parameters(), np.float64(0.1), momentum=0.5)
        net(SIGNED[0]).sum().backward()
        optimizer.step()

        @wrap
        def step(x):
            optimizer.zero_grad(set_to_none=False)
            if (loss := net(x).square().sum()).isfinite():
                loss.backward()
                optimizer.step()

        for x in SIGNED:
            optimizer.param_groups[0]["lr"] *= np.cos(1)
            yield step(1 / x), training_state(net, optimizer)

    like_eager(session)


def test_what_eager_does_not_save_may_change_before_backward():
    def session(wrap):
        net, center = mlp(3, 3), torch.zeros(3)
        fast = wrap(lambda x: (y := net(x), (y - center).square().mean() + (y + 1).sin().sum()))
        for x in SIGNED:
            y, loss = fast(x)
            center.data.add_(1)
            (y.add_(1).sum() + loss).backward()
            yield gradients(net)

    like_eager(session)


def test_a_norm_runs_twice_before_one_backward_pass():
    def session(wrap):
        net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        fast = wrap(net)
        (fast(torch.randn(5, 3)) * fast(torch.randn(5, 3))).square().sum().backward()
        yield net[0].weight.grad, dict(net.state_dict())

    like_eager(session)


@pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda x: x.register_hook(print)])
def test_a_hook_between_two_results_is_refused(watch):
    net = mlp(3, 3)
    fast = ingot.jit(lambda x: (features := net(x), features.sin()), fallback=False)
    for _ in range(2):
        sum(fast(SIGNED[0])).sum().backward()
    features, result = fast(SIGNED[0])
    watch(features)
    features.sum().backward(retain_graph=True)
    with pytest.raises(UnsupportedError, match="passes it unseen"):
        result.sum().backward()


def test_so_is_a_gradient_by_the_first_of_them():
    def heads(x):
        return (features := x.exp()), features.sin()

    fast, x = ingot.jit(heads, fallback=False), SIGNED[0].clone().requires_grad_()
    for _ in range(2):
        (features, result), grad = fast(x), partial(torch.autograd.grad, retain_graph=True)
        loss = (features * result).sum()
        assert_same(grad(loss, [x, result]), (*grad(torch.mul(*heads(x)).sum(), x), features))
        assert_same(grad(features.square().sum(), features), (2 * features,))
    for wanted in ([features], [x, features]):
        with pytest.raises(UnsupportedError, match="is differentiated by, but"):
            grad(loss, wanted)


def test_a_backward_pass_is_seen_from_another_thread_as_a_gpus_nodes_need():
    x, seen = torch.ones(2, requires_grad=True), []
    with ThreadPoolExecutor() as pool:
        x.register_hook(lambda _: seen.extend(pool.submit(list, backward_passes()).result()))
        torch.autograd.grad(loss := x.exp().sum(), x)
    assert [(id(roots[0]), id(wanted[0])) for roots, wanted in seen] == [(id(loss), id(x))]


def test_a_total_of_losses_must_be_detached():
    net, total = mlp(3, 1), torch.zeros(())

    def step(x, kept):
        (loss := net(x).sum()).backward()
        total.add_(kept(loss))

    with pytest.raises(UnsupportedError, match=r"write `loss.detach\(\)`"):
        ingot.jit(lambda x: step(x, lambda loss: loss), fallback=False)(SIGNED[0])
    total, fast = torch.zeros(()), ingot.jit(lambda x: step(x, torch.detach), fallback=False)
    for x in SIGNED:
        fast(x)
    assert_same(total, sum(net(x).sum() for x in SIGNED).detach())


def test_a_result_that_a_partial_backward_pass_leaves_is_not_detached():
    encoder, head = mlp(3, 3), mlp(3, 1)

    def step(x):
        head(features := encoder(x)).square().sum().backward(inputs=list(head.parameters()))
        return features

    with pytest.raises(UnsupportedError, match="can still be differentiated"):
        ingot.jit(step, fallback=False)(SIGNED[0])


def test_a_jitted_module_has_the_methods_of_its_source():
    class Grid(nn.Sequential):
        grid = torch.ones(3)

        def _apply(self, change):
            self.grid = change(self.grid)
            return super()._apply(change)

    fast, seen = ingot.jit(source := Grid(nn.Linear(3, 2))), []
    assert fast.double().apply(seen.append).eval() is fast
    assert seen == [source[0], source] and source.grid.dtype is torch.float64
    assert (len(fast), fast[0], list(fast)) == (1, source[0], [source[0]])
    del fast.grid
    assert "grid" not in vars(source)


class Penalized(torch.autograd.Function):
    @staticmethod
    def forward(context, x, y):
        return x * 2, y * 3

    @staticmethod
    def backward(context, first, second):
        return first * 2, second * 3 + 1


@pytest.mark.slow
@pytest.mark.parametrize("used", [0, 2])
def test_a_function_runs_whole_or_not_at_all(used):
    def session(wrap):
        net = three_layers()
        fast = wrap(lambda x: (*Penalized.apply(net[0](x), net[1](x)), net[2](x)))
        for x in SIGNED:
            net.zero_grad()
            fast(x)[used].sum().backward()
            yield gradients(net)

    like_eager(session)


@pytest.mark.slow
def test_a_view_of_an_input_keeps_its_offset():
    def session(wrap):
        weight, data = torch.ones((), requires_grad=True), torch.arange(30.0)
        fast = wrap(lambda x: (x[x.shape[0] // 2 :], (x - weight).square().sum()))
        return ([x.detach() for x in fast(data[10:end])] for end in (20, 20, 24))

    like_eager(session, strategy=[("dynamic", 1)])


@pytest.mark.slow
def test_a_step_fails_if_its_loop_has_no_rounds():
    net = three_layers()

    def step(x):
        net.zero_grad()
        y = net[0](x)
        for _ in range(int(x[0].clamp(min=0))):
            y = net[1](y)
        y.sum().backward()
        return net[1].bias.grad.clone()

    model = Interpreted(import_source(step, SIGNED[0]))
    assert_same(model(SIGNED[2]), step(SIGNED[2]))
    with pytest.raises(ingot.InputError, match="has no rounds"):
        model(SIGNED[1])
