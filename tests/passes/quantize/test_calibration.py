"""Calibrated int8: the kernels on bytes, what calibration chooses, and bad samples."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import ingot
from ingot.passes.quantize import lower_precision
from ingot.pipeline import MICROCONTROLLER
from tests.helpers.quantization import CPU_FLAGS, Lowered, error, use_flags
from tests.helpers.support import assert_same

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def noise(*shape, count=8):
    return [torch.randn(shape) for _ in range(count)]


def calibrated(module, samples, dynamic_shapes=None, **options):
    example = samples[0] if isinstance(samples[0], tuple) else (samples[0],)
    return Lowered(
        module, example, dynamic_shapes, precision="int8", calibration=samples, **options
    )


def assert_nearly_same(actual, expected):
    """Sums are exact, but a result may lie between two levels and round either way."""
    for ours, theirs in zip(actual, expected, strict=True):
        differences = (ours - theirs).abs() / theirs.abs().max()
        assert differences.max() < 0.01 and (differences > 1e-5).float().mean() < 0.02


class Shapes(nn.Module):
    """Each layer alone, with a result of floats and with one of bytes."""

    def __init__(self):
        super().__init__()
        self.images = nn.ModuleList(
            [
                nn.Conv2d(72, 100, 1),
                nn.Conv2d(72, 64, 3, 2, 1),
                nn.Conv2d(72, 24, 7, padding=3),
                nn.Conv2d(72, 48, (1, 2), dilation=2, groups=3),
                nn.Conv2d(72, 72, 3, padding=1, groups=72),
                nn.Conv2d(72, 72, 5, 2, 2, groups=72),
                nn.Conv2d(72, 144, (2, 3), (1, 3), (4, 0), (2, 1), groups=72),
            ]
        )
        self.stems = nn.ModuleList(nn.Conv2d(n, 20, (3, 4), 2, 2) for n in (1, 3, 6))
        self.wide = nn.Conv1d(300, 300, 4, padding=3, groups=300)
        self.cubes = nn.ModuleList(nn.Conv3d(8, 8, 3, padding=1, groups=n) for n in (1, 8))
        self.deep = nn.Linear(4500, 33)
        self.images_again = copy.deepcopy(self.images)
        self.after = nn.ModuleList(nn.Conv2d(x.out_channels, 16, 1) for x in self.images)

    def forward(self, image, line, cube, rows):
        results = [layer(image) for layer in self.images]
        twice = [y(x(-image).relu()) for x, y in zip(self.images_again, self.after, strict=True)]
        stems = [layer(image[:, : layer.in_channels].tanh()) for layer in self.stems]
        cubes = [layer(cube) for layer in self.cubes]
        return *results, *twice, *stems, self.wide(line), *cubes, self.deep(rows)


def shapes_inputs(batch, height):
    image = torch.randn(batch, 72, height, 11) + 0.5
    return image, torch.randn(1, 300, 21), torch.randn(1, 8, 3, 4, 5), torch.randn(13, 4500)


@pytest.fixture(scope="module")
def shapes():
    torch.manual_seed(0)
    module = Shapes()
    sizes = {0: Dim("batch", max=9), 2: Dim("height", min=4, max=40)}
    with torch.no_grad():
        samples = [shapes_inputs(2, 9) for _ in range(4)]
        return module, calibrated(module, samples, (sizes, None, None, None))


@pytest.mark.slow
@pytest.mark.parametrize("flags", CPU_FLAGS)
def test_the_kernels_compute_what_the_interpreter_does(shapes, flags, monkeypatch):
    use_flags(monkeypatch, flags)
    module, lowered = shapes
    assert set(lowered.kinds) == {"IntegerConv", "IntegerDepthwise"}
    models, reference = [lowered.compiled(n) for n in (1, 3)], lowered.interpreted()
    for sizes in ((1, 4), (3, 7), (2, 18)):
        inputs = shapes_inputs(*sizes)
        results = models[0](*inputs)
        assert_same(models[1](*inputs), results, rtol=0, atol=0)
        assert_nearly_same(results, reference(*inputs))
        assert all(1e-4 < x < 0.05 for x in map(error, results, module(*inputs)))
    if not flags:
        assert_nearly_same(lowered.executed()(*inputs), results)


class Network(nn.Module):
    """A stem, pooling, two kinds of residual, a join of halves, and a classifier."""

    def __init__(self):
        super().__init__()

        def normed(inputs, outputs, taps, **settings):
            convolution = nn.Conv2d(inputs, outputs, taps, padding=taps // 2, **settings)
            norm = nn.BatchNorm2d(outputs)
            nn.init.uniform_(norm.weight, 1, 3)
            return nn.Sequential(convolution, norm)

        self.stem, self.main, self.side = normed(3, 32, 3), normed(32, 64, 3), normed(32, 64, 1)
        self.spread, self.gather = normed(64, 64, 3, groups=64), normed(64, 64, 1)
        self.half_, self.join, self.head = normed(32, 32, 3), normed(96, 40, 1), nn.Linear(40, 10)

    def forward(self, image):
        x = F.max_pool2d(self.stem(image).relu(), 3, 2, 1)
        x = (self.main(x) + self.side(x)).relu()
        x = x + self.gather(F.relu6(self.spread(x)))
        kept, passed = x.chunk(2, 1)
        x = self.join(torch.cat([kept, passed, F.silu(self.half_(passed))], 1)).relu()
        return self.head(x.mean((2, 3)))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    with torch.no_grad():
        module = Network().eval()
        return module, calibrated(module, noise(1, 3, 40, 24))


def test_activations_stay_bytes_between_layers(network):
    module, lowered = network
    assert {x.arithmetic for x in lowered.choices} == {"int8, calibrated"}
    assert len(lowered.choices) == 8 and lowered.stored_dtypes == {"uint8"}
    x = torch.randn(1, 3, 40, 24)
    assert 1e-5 < error(lowered.compiled()(x), module(x)) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("flags", CPU_FLAGS)
def test_a_filter_of_three_by_three_slides_over_any_image(flags, monkeypatch):
    class Slides(nn.Module):
        def __init__(self):
            super().__init__()
            settings = [(1, 1), (2, 1), (1, 0), (2, (0, 4)), ((2, 1), 3)]
            self.layers = nn.ModuleList(nn.Conv2d(368, 368, 3, *x, groups=368) for x in settings)
            self.after = nn.ModuleList(nn.Conv2d(368, 16, 1) for _ in settings)
            self.line = nn.Conv1d(48, 48, 3, padding=1, groups=48)

        def forward(self, image):
            ends = (F.relu6, F.relu, F.hardswish, lambda x: x, lambda x: x.clamp(-0.2, 0.7))
            triples = zip(self.layers, ends, self.after, strict=True)
            results = [after(end(layer(image))) for layer, end, after in triples]
            return *results, self.line(image[:, :48, 0].sin())

    use_flags(monkeypatch, flags)
    sizes = {2: Dim("height", min=5, max=40), 3: Dim("width", min=5, max=400)}
    lowered = calibrated(module := Slides(), noise(2, 368, 7, 9), (sizes,))
    assert lowered.kinds.count("IntegerDepthwise") == 6
    model, reference = lowered.compiled(2), lowered.interpreted()
    for shape in ((5, 5), (6, 8), (5, 301)):
        image = torch.randn(2, 368, *shape)
        assert_nearly_same(model(image), reference(image))
        assert all(x < 0.05 for x in map(error, model(image), module(image)))


@pytest.mark.parametrize(
    ("activation", "is_fitted"),
    [
        (F.silu, True),
        (F.gelu, True),
        (lambda x: F.gelu(x, approximate="tanh"), True),
        (lambda x: x * torch.sigmoid(1.702 * x), True),
        (F.mish, False),
        (lambda x: F.silu(x) * 1.01, False),
        (lambda x: F.silu(x / 1000), False),
    ],
)
def test_a_rectifier_that_is_only_rounded_is_fitted_within_an_eighth_of_a_step(
    activation, is_fitted, monkeypatch
):
    class Rounded(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 16, bias=False)
            nn.init.eye_(self.layer.weight)

        def forward(self, x):
            return self.layer(activation(x))

    x = torch.linspace(-14, 6, 16000)[torch.randperm(16000)].reshape(-1, 16)
    fitted = calibrated(Rounded(), [x])
    monkeypatch.setattr(lower_precision, "fit_rectifiers", lambda graph: graph)
    exact = calibrated(Rounded(), [x]).interpreted()(x)
    assert fitted.kinds == ["IntegerConv"] and ("fma" in fitted.functions) == is_fitted
    step = (exact.max() - exact.min()) / 255
    for run in (fitted.compiled(), fitted.executed()):
        steps = (run(x) - exact).abs() / step
        assert steps.max() < 1.05 and (steps > 0.5).float().mean() < 1 / 8


def test_what_lies_beyond_the_calibrated_range_saturates():
    first, second = nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False)
    for layer in (first, second):
        nn.init.eye_(layer.weight)
    first.weight[0] = 1 / 32
    samples = [torch.rand(50, 32) * 2 - 1 for _ in range(4)]
    model = calibrated(nn.Sequential(first, second), samples).compiled()
    levels = torch.tensor([-torch.inf, -1e30, -1e6, -300, -3, 3, 300, 1e6, 1e30, torch.inf])
    rows = levels.repeat(5)[:, None].expand(50, 32)
    assert_same(model(rows)[:, 1:], rows[:, 1:].sign(), rtol=0, atol=0.02)
    assert (model(rows)[:, 0].sign() == rows[:, 0].sign()).all()


def test_outlying_channels_do_not_drown_the_others():
    module, scales = nn.Linear(128, 64), torch.ones(128)
    scales[[3, 77]] = 200
    module.weight /= scales
    x, *samples = (x * scales for x in noise(32, 128))
    lowered = calibrated(module, samples)
    assert lowered.kinds == ["IntegerConv"] and error(lowered.interpreted()(x), module(x)) < 0.04


def test_a_layer_that_would_lose_too_much_gets_more_and_verify_says_so():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.spiky, self.hopeless = (nn.Linear(n, 16) for n in (64, 64, 8))

        def forward(self, x, y, z):
            return self.plain(x), self.spiky(y), self.hopeless(z)

    def sample():
        heights = torch.tensor([1000.0, *[1] * 31])[:, None]
        return torch.randn(32, 64), torch.randn(32, 64) * heights, torch.randn(32, 8) * heights

    samples = [sample() for _ in range(4)]
    report = ingot.verify(Mixed(), sample(), precision="int8", calibration=samples)
    assert report.passed and {x.layer: x.arithmetic for x in report.choices} == {
        "plain": "int8, calibrated",
        "spiky": "int8, scaled on each call",
        "hopeless": "float32",
    }
    assert "hopeless" in str(report) and report.data()["choices"][0]["error"] > 0


def test_a_kept_layer_reads_an_input_that_is_not_rounded():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.left, self.right = (nn.Conv2d(16, 16, 1) for _ in range(3))

        def forward(self, x):
            x = self.first(x).relu()
            return self.left(x), self.right(x)

    lowered = calibrated(Forked(), noise(1, 16, 5, 5), keep_float32="right")
    assert lowered.kinds == ["IntegerConv", "IntegerConv", "Conv"]
    assert "float32" in lowered.stored_dtypes


def test_entry_points_share_weights_and_state_carries_on():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64)
            self.register_buffer("total", torch.zeros(1, 64))

        def step(self, x):
            self.total += x
            return self.layer(self.total)

        def peek(self, x):
            return self.layer(self.total + x)

    module, x = Summing(), torch.rand(1, 64)
    source, examples = {"step": module.step, "peek": module.peek}, {"step": (x,), "peek": (x,)}
    lowered = Lowered(source, examples, precision="int8", calibration=[{"step": (x,)}] * 9)
    assert lowered.kinds == ["IntegerConv"] * 2 and lowered.plan().weights.size < 2 * 64 * 64
    model = lowered.compiled()
    for _ in range(8):
        found, expected = model["step"](x), module.step(x)
    assert error(found, expected) < 0.02 and error(model["peek"](x), module.peek(x)) < 0.02


@pytest.mark.slow
def test_a_microcontroller_runs_band_by_band_where_that_saves_memory(monkeypatch):
    use_flags(monkeypatch, "-DIG_L2_BYTES=4096 " + next(x for x in CPU_FLAGS if "NO_VECTORS" in x))
    widths = (3, 32, 1), (32, 32, 1), (32, 16, 2), (16, 16, 2)
    layers = (x for a, b, step in widths for x in (nn.Conv2d(a, b, 3, step, 1), nn.ReLU()))
    lowered = calibrated(nn.Sequential(*layers), samples := noise(2, 3, 48, 30))
    whole, in_bands = (x.arenas[0].size for x in (lowered.plan(), lowered.plan(MICROCONTROLLER)))
    assert in_bands < whole / 7
    expected = lowered.compiled()(samples[0])
    assert_same(lowered.compiled(machine=MICROCONTROLLER)(samples[0]), expected, rtol=0, atol=0)


GOOD = torch.ones(2, 32)


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "calibration is empty"),
        (iter(()), "calibration is empty"),
        ([GOOD, torch.ones(2, 31)], r"sample 1 does not fit: .*\[2, 31\], expected \[2, 32\]"),
        ([GOOD.double()], "sample 0 does not fit: .*float64"),
        ([(GOOD, torch.tensor([1, 0]))], "sample 0 does not fit: .*without labels"),
        ([GOOD, GOOD, GOOD / 0], "sample 2 has a NaN or an infinity in 'input'"),
        (["a.png"], "sample 0 does not fit: an input is a str"),
        (GOOD, "calibration is a Tensor; give a list of samples"),
    ],
)
def test_bad_samples_get_a_clear_error(precision, samples, message):
    module = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 64))
    with pytest.raises(ingot.IngotError, match=message):
        ingot.compile(module, (GOOD,), precision=precision, calibration=samples)


def test_calibration_needs_integers():
    with pytest.raises(ingot.IngotError, match="not for float32; add precision 'int8'"):
        ingot.compile(nn.Linear(32, 8), (GOOD,), calibration=[GOOD])


def test_samples_may_be_arrays_or_come_from_a_loader():
    module, data = nn.Linear(32, 8), torch.randn(20, 32)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data), batch_size=2)
    found = [
        Lowered(module, (GOOD,), precision="int8", calibration=x).interpreted()(GOOD)
        for x in (loader, (x for x in data.split(2)), np.split(data.numpy(), 10))
    ]
    assert_same(found[1:], found[:1] * 2, rtol=0, atol=0)
