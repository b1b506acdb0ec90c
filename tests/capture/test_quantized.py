"""Models that PyTorch or torchao has quantized already."""

import io

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.nn import functional as F

import ingot
from tests.helpers.quantization import CPU_FLAGS, Lowered, error, use_flags
from tests.helpers.support import assert_matches_eager

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.depthwise, self.mix = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 16, 1)
        self.joining, self.head = torch.ao.nn.quantized.FloatFunctional(), nn.Linear(32, 10)
        self.adding, self.activation = torch.ao.nn.quantized.FloatFunctional(), nn.ReLU(True)

    def forward(self, x):
        x = F.max_pool2d(self.stem(self.quant(x)), 2)
        y = self.adding.add_relu(x, self.mix(self.activation(self.depthwise(x))))
        x = F.adaptive_avg_pool2d(F.avg_pool2d(self.joining.cat([x, y], 1), 2), 1)
        return self.dequant(self.head(x.view(x.size(0), -1)))


def image(batch=2):
    return torch.randn(batch, 3, 12, 16)


def observed(module, make=image):
    with torch.no_grad():
        for _ in range(4):
            module(make())
    return module


def converted(module, make=image):
    module.eval().qconfig = quantization.get_default_qconfig("x86")
    return quantization.convert(observed(quantization.prepare(module), make))


def by_eager_mode():
    return converted(quantization.fuse_modules(Residual().eval(), ["stem.0", "stem.1", "stem.2"]))


def by_fx():
    mapping = quantization.get_default_qconfig_mapping("x86")
    prepared = quantize_fx.prepare_fx(Residual().eval(), mapping, (image(),))
    return quantize_fx.convert_fx(observed(prepared))


def by_training(version):
    module = Residual().train()
    module.qconfig = quantization.get_default_qat_qconfig("x86", version)
    module = quantization.fuse_modules_qat(module, ["stem.0", "stem.1", "stem.2"])
    return observed(quantization.prepare_qat(module)).apply(quantization.disable_observer).eval()


def by_pt2e():
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    graph = torch.export.export(Residual().eval(), (image(),)).module()
    module = convert_pt2e(observed(prepare_pt2e(graph, quantizer)))
    if "quantize" not in module.code:
        pytest.skip("this torchao quantizes nothing with this PyTorch")
    return module


def saved(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


STATIC = {
    "eager mode": by_eager_mode,
    "fx": by_fx,
    "training": lambda: by_training(0),
    "fused training": lambda: by_training(1),
    "pt2e": by_pt2e,
    "scripted": lambda: saved(torch.jit.script(by_eager_mode())),
    "traced": lambda: saved(torch.jit.trace(by_eager_mode(), image())),
    "frozen": lambda: saved(torch.jit.freeze(torch.jit.trace(by_fx(), image()).eval())),
}


def assert_same_levels(actual, expected):
    """A value that lies between two levels may round either way."""
    differences = (actual - expected).abs() / expected.abs().max()
    assert differences.max() < 0.04 and (differences > 1e-5).float().mean() <= 0.1


@pytest.mark.parametrize("kind", STATIC)
@torch.no_grad()
def test_its_layers_run_on_the_integer_kernels(kind):
    module = STATIC[kind]()
    lowered = Lowered(module, (image(),))
    head = "Quantized" if "training" in kind else "IntegerConv"  # Training rounds no average.
    assert lowered.kinds == ["IntegerConv", "IntegerDepthwise", "IntegerConv", head]
    model, inputs = lowered.compiled(), [scale * image() for scale in (1, 1, 1, 1, 0.2, 5)]
    if not torch.cpu.get_capabilities().get("avx512_vnni"):
        inputs[-1].clamp_(max=3)  # PyTorch's sums would saturate for bytes above 127.
    assert_same_levels(*(torch.cat(list(map(run, inputs))) for run in (model, module)))


@pytest.mark.slow
@pytest.mark.parametrize("flags", CPU_FLAGS)
def test_products_of_the_largest_bytes_are_exact(flags, monkeypatch):
    use_flags(monkeypatch, flags)
    weight = torch.randint(-128, 128, (1300, 70), dtype=torch.int8)
    weight[:, 0], weight[:, 1] = 127, -128
    x = torch.randint(-128, 128, (29, 1300), dtype=torch.int8)
    x[0], x[1] = 127, -128
    lowered = Lowered(lambda x: torch._int_mm(x, weight), (x,))
    assert set(lowered.kinds) == {"IntegerConv"}
    assert torch.equal(lowered.compiled()(x), x.int() @ weight.int())


class Assorted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = nn.Sequential(quantization.QuantStub(), layer, quantization.DeQuantStub())

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1d(8, 12, 3, 2, 1),
        lambda: nn.Sequential(nn.LayerNorm(20), nn.Hardswish(), nn.GroupNorm(2, 8)),
        lambda: nn.Sequential(nn.LeakyReLU(0.2), nn.Dropout(), nn.Sigmoid()),
        lambda: nn.Sequential(nn.ELU(), nn.Tanh(), nn.Flatten()),
        lambda: nn.Sequential(nn.ReLU6(), nn.MaxPool1d(2), nn.ConstantPad1d(2, 0.0)),
    ],
)
@torch.no_grad()
def test_other_layers_of_torch_ao(make):
    x = torch.randn(3, 8, 20)
    module = converted(Assorted(make()), lambda: torch.randn_like(x))
    assert_same_levels(Lowered(module, (x,)).interpreted()(x), module(x))


@torch.no_grad()
def test_dynamic_quantization_and_the_module_is_left_as_it_was():
    module, x = quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 48))), torch.randn(5, 64)
    lowered = Lowered(module, (x,))
    assert lowered.kinds == ["Quantized"]
    assert isinstance(module[0]._packed_params._packed_params, torch.ScriptObject)
    assert error(lowered.compiled()(x), module(x)) < 1e-4


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(16, 24, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layers(x)


def largest_error(actual, expected):
    pairs = list(zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True))
    assert all(ours.shape == eager.shape for ours, eager in pairs)
    return max(error(*pair) for pair in pairs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "form"),
    [
        (nn.LSTM, torch.qint8, lambda x: x),
        (nn.GRU, torch.qint8, lambda x: saved(torch.jit.trace(x, torch.randn(2, 5, 16)))),
        (nn.LSTM, torch.float16, lambda x: x),
    ],
)
@torch.no_grad()
def test_recurrent_layers_of_any_length(kind, dtype, form):
    module = form(quantization.quantize_dynamic(Recurrent(kind).eval(), dtype=dtype))
    shapes = ({1: torch.export.Dim("steps", min=1, max=50)},)
    lowered = Lowered(module, (torch.randn(2, 5, 16),), dynamic_shapes=shapes)
    assert set(lowered.kinds) == {"Quantized" if dtype is torch.qint8 else "Matmul"}
    model = lowered.compiled()
    for steps in (1, 3, 6):
        errors = [largest_error(model(x), module(x)) for x in torch.randn(20, 2, steps, 16)]
        # A hidden value that rounds the other way moves all later steps. Another grid moves all.
        assert min(errors) < 1e-4 and max(errors) < 0.02


@pytest.mark.parametrize(
    "make", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, lambda *x: nn.RNNCell(*x, nonlinearity="relu")]
)
@torch.no_grad()
def test_recurrent_cells(make):
    (cell,), x = quantization.quantize_dynamic(nn.Sequential(make(16, 24))), torch.randn(3, 16)
    inputs = x, cell(x * 2)
    assert largest_error(Lowered(cell, inputs).interpreted()(*inputs), cell(*inputs)) < 1e-4


@pytest.mark.parametrize(
    ("make", "suffix", "shapes"),
    [
        (lambda: nn.Embedding(500, 64), "", [(7,)]),
        (lambda: nn.Embedding(500, 64), "", [(2, 7)]),
        (lambda: nn.EmbeddingBag(500, 64, mode="sum"), "", [(2, 7)]),
        (lambda: nn.EmbeddingBag(500, 64, mode="sum", include_last_offset=True), "", [(7,), 3]),
        (lambda: nn.EmbeddingBag(500, 64, mode="sum"), "_4bit", [(7,), 3, 7]),
    ],
)
@torch.no_grad()
def test_embeddings_stay_small(make, suffix, shapes):
    module = nn.Sequential(make())
    module.qconfig = getattr(quantization, f"float_qparams_weight_only_qconfig{suffix}")
    (table,) = quantization.convert(quantization.prepare(module))
    inputs = torch.randint(500, shapes[0]), torch.tensor([0, 2, 7]), torch.rand(7)
    lowered = Lowered(table, inputs := inputs[: len(shapes)])
    assert lowered.plan().weights.size < 500 * ((32 if suffix else 64) + 10)
    assert error(lowered.interpreted()(*inputs), table(*inputs)) < 1e-6


class WithNumber(nn.Module):
    def __init__(self, name, number):
        super().__init__()
        self.functions, self.name, self.number = (
            torch.ao.nn.quantized.FloatFunctional(),
            name,
            number,
        )

    def forward(self, x):
        return getattr(self.functions, self.name)(x, self.number)


@pytest.mark.parametrize("name", ["add_scalar", "mul_scalar"])
@pytest.mark.parametrize("number", [0.0, 0.3, -0.7, 9.0, -9])
@torch.no_grad()
def test_arithmetic_with_a_number_moves_the_grid(name, number):
    x = torch.randn(3, 8, 20)
    # The padding is rounded on the new grid.
    layers = nn.Sequential(WithNumber(name, number), nn.ConstantPad1d(20, 0.37))
    module = converted(Assorted(layers), lambda: torch.randn_like(x))
    assert_same_levels(Lowered(module, (x,)).interpreted()(x) + 1, module(x) + 1)


def test_what_is_not_emulated_is_refused_with_a_remedy():
    sorting = converted(Assorted(nn.Identity()), image)
    sorting.layers[1].forward = lambda x: x.sort()[0]
    with pytest.raises(ingot.UnsupportedError, match=r"sort to a quantized tensor.*calibration"):
        ingot.compile(sorting, (image(),))
    observing = by_training(1).apply(quantization.enable_observer)
    with pytest.raises(ingot.UnsupportedError, match="disable_observer"):
        ingot.compile(observing, (image(),))


def torchao_config(name):
    from torchao import quantization as ao
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return {
        "int8 weights": ao.Int8WeightOnlyConfig,
        "int8 both": ao.Int8DynamicActivationInt8WeightConfig,
        "int4 weights": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "int4 packed": lambda: PrototypeInt4WeightOnlyConfig(group_size=64),
        "int8 by int4": lambda: ao.Int8DynamicActivationIntxWeightConfig(
            weight_dtype=torch.int4, weight_granularity=ao.PerGroup(64)
        ),
    }[name]()


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("int8 weights", 8),
        ("int8 both", 8),
        ("int4 weights", 6),
        ("int4 packed", 6),
        ("int8 by int4", 6),
    ],
)
@torch.no_grad()
def test_torchaos_weights_stay_small_and_give_its_answers(name, bits):
    from torchao.quantization import quantize_

    module, x = nn.Sequential(nn.Linear(1024, 176), nn.ReLU()).eval(), torch.randn(7, 1024)
    quantize_(module, torchao_config(name))
    lowered = Lowered(module, (x,))
    assert set(lowered.kinds) <= {"Quantized", "IntegerConv"}
    assert lowered.plan().weights.size < 1.1 * bits / 8 * 1024 * 176
    for model in (lowered.compiled(), lowered.interpreted()):
        assert error(model(x), module(x)) < 1e-4


def test_the_operators_of_pt2e():
    import torch.ao.quantization.fx._decomposed

    ops, limits = torch.ops.quantized_decomposed, (-100, 127, torch.int8)

    def function(x, scales, zeros):
        scale, zero = ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        whole = ops.quantize_per_tensor.tensor(x, scale, zero, *limits)
        rows = ops.quantize_per_channel(x, scales[:, 0], zeros[:, 0], 0, *limits)
        tokens = ops.quantize_per_token(x, scales[:, :1], zeros[:, :1], *limits)
        groups = ops.quantize_per_channel_group(x, scales, zeros, *limits, 4)
        return (
            ops.choose_qparams_symmetric.tensor(x, -127, 127, 1e-7, torch.int8),
            ops.dequantize_per_tensor(
                ops.quantize_per_tensor(x, 0.03, -5, *limits), 0.1, 2, *limits
            ),
            ops.dequantize_per_tensor.tensor(whole, scale, zero, *limits),
            ops.dequantize_per_channel(rows, scales[:, 1], None, 0, *limits),
            ops.dequantize_per_token(tokens, scales[:, :1], zeros[:, :1], *limits, torch.float32),
            ops.dequantize_per_channel_group(groups, scales, zeros, *limits, 4, torch.float32),
        )

    inputs = torch.randn(5, 8) * 3, torch.rand(5, 2) / 20 + 0.01, torch.randint(-9, 9, (5, 2))
    assert_matches_eager(function, inputs, rtol=1e-6, atol=1e-6)


@torch.no_grad()
def test_a_product_by_packed_bytes():
    weight, scales = torch.randint(-128, 128, (48, 96), dtype=torch.int8), torch.rand(48)
    function, x = lambda x: torch._weight_int8pack_mm(x, weight, scales), torch.randn(3, 96)
    lowered = Lowered(function, (x,))
    assert lowered.kinds == ["Quantized"]
    assert error(lowered.compiled()(x), function(x)) < 1e-4
