"""The operators that autograd emits, against eager, with the forward passes that they go with."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

from ingot.ir.hot import Conv, Depthwise, Matmul
from tests.helpers.support import assert_matches_eager

aten = torch.ops.aten
SPATIAL = {2: (6, 7), 3: (4, 5, 4)}
BOUNDS = [-7, -3, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 3, 6, 21]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def traced(cases, inputs):
    """A graph that gives the result of each case, and its gradient by each input that it uses."""

    def differentiate(tensors):
        results = []
        for case in cases:
            leaves = [x.detach().requires_grad_() for x in tensors]
            y = case(*leaves)
            seed = (torch.arange(y.numel()) * 5 % 7 - 2.5).to(y.dtype).reshape(y.shape)
            gradients = torch.autograd.grad(y, leaves, seed, allow_unused=True)
            results.append([y.detach(), *(x for x in gradients if x is not None)])
        return results

    graph = make_fx(differentiate)(list(inputs))
    return lambda tensors: graph(tensors)


def assert_gradients(cases, *inputs, atol=2e-5):
    return assert_matches_eager(traced(cases, inputs), (list(inputs),), rtol=2e-5, atol=atol)


def image(rank, channels=4):
    return torch.randn(2, channels, *SPATIAL[rank])


@pytest.mark.slow
def test_activations_at_their_bounds():
    names = "relu relu6 hardtanh hardsigmoid hardswish hardshrink softshrink leaky_relu elu"
    names += " gelu silu mish softplus logsigmoid sigmoid tanh glu rrelu"
    cases = [getattr(F, name) for name in names.split()]
    cases += [partial(F.gelu, approximate="tanh"), partial(F.threshold, threshold=1, value=2)]
    cases += [partial(F.softmax, dim=0), partial(F.log_softmax, dim=0)]
    cases += [lambda x: x.logit(0.25), lambda x: F.prelu(x, x[:1]), lambda x: F.elu_(x + 0)]
    assert_gradients(cases, torch.tensor(BOUNDS))


@pytest.mark.slow
def test_losses():
    classes, labels = torch.tensor([2, 0, 1]), torch.tensor([[3, 0, -1, 1], [0, 1, 2, 3], [-1] * 4])
    weight = torch.rand(4)
    losses = [
        *(
            lambda x, loss=loss, **k: loss(x, torch.zeros_like(x), **k)
            for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss)
        ),
        lambda x, **k: F.soft_margin_loss(x, x.detach().sign(), **k),
        lambda x, **k: F.binary_cross_entropy(x.clamp(0, 1), torch.full_like(x, 0.25), **k),
        lambda x, **k: F.cross_entropy(x, classes, weight, ignore_index=1, **k),
        lambda x, **k: F.nll_loss(x.T[None, ..., None].contiguous(), classes[None, :, None], **k),
        lambda x, **k: F.multi_margin_loss(x, classes, 2, weight=weight, **k),
        lambda x, **k: F.multilabel_margin_loss(x, labels, **k),
    ]
    cases = [partial(loss, reduction=("none", "mean")[n % 2]) for n, loss in enumerate(losses)]
    assert_gradients(cases, torch.tensor(BOUNDS).reshape(3, 4))


@pytest.mark.slow
def test_norms():
    mean, variance = torch.randn(4), torch.rand(4) + 0.5
    cases = [
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        lambda x, w, b: F.batch_norm(x, mean, variance, w),
        lambda x, w, b: F.group_norm(x, 2, w, b),
        lambda x, w, b: F.layer_norm(x.movedim(1, -1), (4,), w, b),
        lambda x, w, b: torch._weight_norm(x.transpose(0, 1).contiguous(), w[:, None, None, None]),
    ]
    assert_gradients(cases, image(2), torch.randn(4), torch.randn(4), atol=1e-4)


@pytest.mark.slow
def test_views_and_lookups():
    index, offsets = torch.tensor([2, 1, 1, 0, 2, 4, 3]), torch.tensor([0, 2, 2, 3])
    mask, lengths = torch.rand(5, 6) > 0.5, torch.tensor([2, 0, 3])
    cases = [
        lambda x: x[1:, ::2][2],
        lambda x: x.diagonal(1),
        lambda x: x.unfold(1, 3, 2),
        lambda x: F.fold(F.unfold(x[None], 2, 2, 1, (1, 2)), (5, 6), 2, 2, 1, (1, 2)),
        lambda x: x.masked_scatter(mask, x.T),
        lambda x: F.embedding(index, x, padding_idx=0, scale_grad_by_freq=True),
        lambda x: F.embedding_bag(index, x, offsets, mode="max"),
        lambda x: F.embedding_bag(index, x, offsets, mode="sum", per_sample_weights=x.view(-1)[:7]),
        partial(torch.segment_reduce, reduce="max", lengths=lengths, initial=0.5),
        lambda x: F.pdist(x, 3),
    ]
    assert_gradients(cases, torch.randn(5, 6).round())


@pytest.mark.slow
def test_pooling_and_padding():
    samples = torch.rand(2, 4, 2)
    cases = [
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.fractional_max_pool2d(x, 2, 3, _random_samples=samples),
        lambda x: F.avg_pool2d(x, 2),
        lambda x: F.avg_pool3d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 2, 3, 1, count_include_pad=False),
        lambda x: F.adaptive_avg_pool2d(x, (2, 9)),
        lambda x: F.pad(x, (2, 1, -1, 3), "reflect"),
        lambda x: F.pad(x, (2, 1, -1, 3, 1, 0), "replicate"),
    ]
    assert_gradients(cases, image(2).round())


def test_interpolation():
    """A factor of 1.15 leaves the height as it is, which eager's kernels treat in several ways."""
    ways = [("nearest", False), ("bicubic", False), ("bicubic", True)]
    cases = [partial(F.interpolate, scale_factor=1.15, mode=m, antialias=a) for m, a in ways]
    assert_gradients(cases, image(2, channels=2))


def test_bytes_are_interpolated_exactly():
    def f(x):
        plain = F.interpolate(x, (11, 30), mode="bicubic")
        return plain, F.interpolate(x, (4, 9), mode="bilinear", antialias=True)

    assert_matches_eager(f, (torch.randint(256, (1, 3, 11, 23), dtype=torch.uint8),))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "mode", "padding"), [(2, "bicubic", "zeros"), (3, "bilinear", "reflection")]
)
def test_grid_sampling_on_and_between_pixels(rank, mode, padding):
    case = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=False)
    grid = torch.randint(-20, 21, (2, *(3,) * rank, rank)) / 8
    assert_gradients([case], image(rank, channels=2), grid, atol=1e-4)


@pytest.mark.slow
def test_convolutions():
    cases = [
        lambda x, w, b: F.conv2d(x, w[:, :2], None, 2, 3, 2, groups=2),
        lambda x, w, b: F.conv2d(x, w[:, :1], b, 3, 1, groups=4),
        lambda x, w, b: F.conv_transpose2d(x, w[:, :2], b, 2, 1, 1, groups=2),
        lambda x, w, b: F.conv3d(x[:, None], w[:, None], b, (1, 2, 2), 1),
    ]
    assert_gradients(cases, image(2), torch.randn(4, 4, 3, 3) / 8, torch.randn(4), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "expected"), [(1, [Conv, Matmul]), (8, [Depthwise])])
def test_convolution_gradients_use_hot_kernels(groups, expected):
    def f(gradient, x, w):
        settings = [1, 1], [1, 1], [1, 1], False, [0, 0], groups
        return aten.convolution_backward(gradient, x, w, [8], *settings, [True] * 3)

    inputs = image(2, 8), image(2, 8), torch.randn(8, 8 // groups, 3, 3)
    (entry,) = assert_matches_eager(f, inputs, rtol=1e-4, atol=1e-4).entries
    kinds = [type(node.op) for node in entry.graph.nodes]
    assert [kind for kind in kinds if kind in (Conv, Depthwise, Matmul)] == expected


@pytest.mark.slow
def test_a_strided_convolution_has_gradients_at_any_size():
    def f(x, w):
        settings = [2, 2], [1, 1], [1, 1], False, [0, 0], 1
        gradient = aten.convolution(x, w, None, *settings)
        return aten.convolution_backward(gradient, x, w, [6], *settings, [True] * 3)

    weight = torch.randn(6, 3, 3, 3) / 8
    shapes = [(7, 3, 11, 13), (1, 3, 8, 5), (17, 3, 5, 6)]
    first, *others = ((torch.randn(shape), weight) for shape in shapes)
    dims = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, None)
    assert_matches_eager(f, first, dynamic_shapes=dims, other_inputs=others, rtol=1e-4, atol=1e-4)
