"""Models that differentiate, and whole training steps, in `compile`."""

import copy
import itertools

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad, grad
from torch.export import Dim
from torch.nn import functional

import ingot
from ingot.errors import UnsupportedError
from tests.helpers.support import Interpreted, assert_same, import_source

ROWS = ({0: Dim("rows", min=1, max=64)},)
MASK = torch.tensor([0, -torch.inf, 0])


def mlp(*widths):
    layers = [x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).eval()


def agrees(source, rows=(4, 1, 9), needs_gradient=False):
    def points(count):
        return torch.randn(count, 3, requires_grad=needs_gradient)

    model = ingot.compile(source, (points(5),), dynamic_shapes=ROWS)
    for x in map(points, rows):
        assert_same(model(x.detach().clone()), source(x), rtol=1e-4, atol=1e-5)


class Potential(nn.Module):
    """Only the pairs within a cutoff count, so their number depends on data."""

    def __init__(self):
        super().__init__()
        self.pair = mlp(1, 6, 1)

    def forward(self, positions):
        positions.requires_grad_()
        near = torch.cdist(positions, positions).detach() < 2
        first, second = near.triu(1).nonzero().unbind(1)
        distances = (positions[first] - positions[second]).norm(dim=1, keepdim=True)
        energy = self.pair(distances).sum()
        return energy, -grad(energy, positions)[0]


def test_forces_with_a_neighbour_list():
    agrees(Potential().eval(), rows=(2, 1, 30))


def test_an_input_needs_a_gradient_if_its_example_does():
    agrees(lambda x: grad(x.sin().prod(), x)[0], needs_gradient=True)


def test_attention_of_any_length():
    def attended(x):
        tokens = x[None, None]
        return functional.scaled_dot_product_attention(tokens, tokens * 2, tokens).square().sum()

    agrees(func.grad(attended))


def third_derivative(net, x):
    y = net(x := x.clone().requires_grad_())
    for _ in range(3):
        (y,) = grad(y.sum(), x, create_graph=True)
    return y


def by_backward(net, x):
    x = x.detach().requires_grad_()
    net(x).square().sum().backward(inputs=[x])
    return x.grad


def dual(net, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net(forward_ad.make_dual(x, x.cos()))).tangent


def for_each_sample(net, x):
    def loss(weights, row):
        return func.functional_call(net, weights, (row,)).square().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(net.named_parameters()), x)


@pytest.mark.parametrize(
    "derivative",
    [
        third_derivative,
        by_backward,
        dual,
        for_each_sample,
        lambda net, x: func.grad_and_value(lambda x: net(x).sum())(x),
        lambda net, x: func.vjp(net, x)[1](x[:, :2]),
        lambda net, x: func.jvp(net, (x,), (x.cos(),)),
        lambda net, x: func.vmap(func.jacrev(net))(x),
        lambda net, x: func.vmap(func.jacfwd(net))(x),
        lambda net, x: func.vmap(func.hessian(lambda x: net(x).square().sum()))(x),
        lambda net, x: func.jacrev(net)(x),
        lambda net, x: func.jvp(lambda x: ((x + MASK) * 2).softmax(1), (x,), (x,)),
        lambda net, x: torch.autograd.functional.jacobian(net, x[0]),
    ],
)
def test_derivatives_of_a_module(derivative):
    net = mlp(3, 6, 2)
    agrees(lambda x: derivative(net, x))


def trainer(optimize, extra=False):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1, bias=False))
    net[0].bias.requires_grad_(False)
    gain = torch.ones(1, requires_grad=extra)
    optimizer = optimize([*net.parameters(), *[gain] * extra])

    def step(x, y):
        optimizer.zero_grad()
        loss = functional.mse_loss(net(x) * gain, y)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        return loss

    return net, optimizer, step


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the model is in training mode")
@pytest.mark.parametrize(
    ("optimize", "extra", "warm"),
    [
        (lambda x: torch.optim.SGD(x, 0.1), False, False),
        (lambda x: torch.optim.SGD(x, 0.1, momentum=0.9, nesterov=True), True, False),
        (lambda x: torch.optim.AdamW(x, 0.01), False, False),
        (lambda x: torch.optim.Adam(x, 0.01, amsgrad=True), True, True),
    ],
)
def test_a_training_step_is_built(optimize, extra, warm):
    (net, _, step), (twin, _, twin_step) = trainer(optimize, extra), trainer(optimize, extra)
    batches = [(torch.randn(6, 3), torch.randn(6, 1)) for _ in range(12)]
    for each in (step, twin_step) if warm else ():
        each(*batches[0])
    before = copy.deepcopy(net.state_dict())
    model = ingot.compile(
        {"step": step, "weight": lambda: net[0].weight.clone()}, {"step": batches[0], "weight": ()}
    )
    assert_same(dict(net.state_dict()), dict(before), rtol=0, atol=0)
    assert warm or all(x.grad is None for x in net.parameters())
    for batch in batches:
        assert_same(model["step"](*batch), twin_step(*batch), rtol=1e-4, atol=1e-5)
    assert_same(model["weight"](), twin[0].weight, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("door", ["compile", "jit"])
def test_a_step_with_a_grad_scaler_skips_overflows(door):
    def scaled():
        torch.manual_seed(0)
        net, scaler = mlp(3, 4, 1), torch.amp.GradScaler("cpu", 4.0, growth_interval=2)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            scaler.scale(loss := net(x).square().mean() * x[0, 0]).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach(), scaler.scale(torch.ones(()))

        return step

    batches, step, twin = torch.rand(9, 2, 3), scaled(), scaled()
    batches[5, 0, 0] = torch.inf
    model = ingot.jit(step, fallback=False) if door == "jit" else ingot.compile(step, (batches[0],))
    assert_same([model(x) for x in batches], [twin(x) for x in batches])


def freezing(net, at_start):
    def gradient(x):
        net[0].requires_grad_(True) if at_start else None
        net.zero_grad()
        net(x).sum().backward()
        net[0].requires_grad_(False)
        return sum(x.grad.sum() for x in net.parameters() if x.grad is not None)

    return gradient


def test_a_weight_is_not_frozen_for_later_calls():
    net, x = mlp(3, 2, 1), torch.randn(2, 3)
    with pytest.raises(UnsupportedError, match=r"requires_grad at test_autograd.*every call"):
        import_source(freezing(net, at_start=False), x)
    model = Interpreted(import_source(freezing(net, at_start=True), x))
    assert_same([model(x), model(x)], [freezing(net, at_start=True)(x) for _ in range(2)])


def test_gradients_accumulate_over_calls():
    net = mlp(3, 1)
    twin = copy.deepcopy(net)

    def accumulate(x, net=net):
        net(x).square().sum().backward()
        return net[0].weight.grad.clone()

    model = ingot.compile(lambda x: accumulate(x, net), (torch.randn(2, 3),))
    for x in torch.randn(3, 2, 3):
        assert_same(model(x), accumulate(x, twin))


def test_a_hook_on_a_weight_is_refused():
    net, _, step = trainer(lambda x: torch.optim.SGD(x, 0.1))
    net[0].weight.register_hook(torch.neg)
    with pytest.raises(UnsupportedError, match=r"0\.weight, which has a hook at test_autograd"):
        ingot.compile(step, (torch.randn(6, 3), torch.randn(6, 1)))


def bent(x):
    return x.sin() * x.sum() if x.sum() > 0 else x.cumsum(0).square()


@pytest.mark.slow
def test_batched_gradients_take_dynamic_sizes_and_branches():
    def source(x):
        x, unused = x.detach().requires_grad_(), torch.ones(2, requires_grad=True)
        vectors, y = torch.stack([x, x.cos()]).detach(), bent(x)
        options = {"is_grads_batched": True, "retain_graph": True}
        return (
            grad(y, (unused, x), vectors, allow_unused=True, **options),
            grad(y, (unused, x), vectors, materialize_grads=True, **options),
        )

    torch.manual_seed(0)
    agrees(source, rows=(4, 1, 9, 2, 3))


@pytest.mark.slow
def test_a_vectorized_hessian_through_a_branch():
    hessian = torch.autograd.functional.hessian
    torch.manual_seed(0)
    agrees(lambda x: hessian(lambda x: bent(x).sum(), x, vectorize=True), rows=(4, 1, 9, 2, 3))


@pytest.mark.slow
def test_gradients_through_a_mesh_whose_size_is_from_data():
    def source(x, counts):
        x = x.detach().requires_grad_()
        rows, columns = (torch.arange(int(n)) for n in counts)
        mesh = (x[0] * rows[:, None] + x[1] * columns + x[2]).sin()
        spectrum = torch.fft.rfft2(mesh, norm="ortho") * (1 + 0.5j)
        smooth = torch.fft.irfft2(spectrum, mesh.shape, norm="forward")
        return smooth, grad((smooth * mesh).sum(), x)

    x = torch.tensor([0.3, 0.7, 0.2], dtype=torch.float64)
    model = ingot.compile(source, (x, torch.tensor([4, 4])))
    for counts in map(torch.tensor, ([4, 4], [3, 7], [1, 2], [2, 1], [5, 70])):
        assert_same(model(x, counts), source(x, counts))
