"""With `gradients`, a model that steers autograd gets eager's gradients."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import ingot
from ingot.capture.program import capture
from ingot.errors import UnsupportedError
from ingot.lower.policy import user
from ingot.lower.policy.policy import Policy
from tests.helpers.support import Interpreted, assert_same

X = torch.tensor([1.0, -2.0, 3.5])


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Scaled(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.weight, self.seen, self.combine = nn.Parameter(X + 1), nn.Buffer(X * 0), combine

    def forward(self, x):
        with torch.no_grad():
            self.seen.add_(self.weight)
        y = x * self.weight
        with torch.no_grad():
            scale = x.abs()
        return self.combine(y, scale)


def through_a_view(y, scale):
    y[0].mul_(scale[0])
    return y


def rounded_unseen(y, scale):
    y.data[1:].round_()
    return y * 2


def with_slices_assigned(y, scale):
    y[0] = 2
    y[1:] = y[2] * 3
    return y


def hooked(y, scale=None):
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


def hooked_under_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return hooked(x * 2) + 1


def hooked_node(x):
    y = x * 2
    if y.grad_fn:
        y.grad_fn.register_prehook(lambda gradients: (-gradients[0],))
    return y + 1


def saved_roughly(x):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.round(), lambda x: x):
        return x.sin()


def layer_with(register):
    layer = nn.Linear(3, 3)
    getattr(layer, register)(lambda module, gradients, *_: tuple(-x for x in gradients))
    return layer


class Rounding(Reversal):
    @staticmethod
    def forward(context, x):
        return x.round()


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.head = function, nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.function.apply(x))


def differentiated(source, *wanted):
    return Interpreted(capture(source, (X,), None, Policy(), differentiated=wanted))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Scaled(torch.mul),
        lambda: Scaled(through_a_view),
        lambda: Scaled(rounded_unseen),
        lambda: Scaled(with_slices_assigned),
        lambda: Scaled(lambda y, scale: y * Reversal.apply(scale)),
        lambda: Scaled(lambda y, scale: checkpoint(torch.sin, y, use_reentrant=False)),
        lambda: Applying(Rounding),
        lambda: lambda x: torch.inference_mode()(torch.abs)(x) + x,
        lambda: lambda x: Reversal.apply(x) * 2,
        lambda: lambda x: hooked(x * 2).mul_(2) + 1,
        lambda: lambda x: hooked(x) * 2,
        lambda: hooked_under_autocast,
        lambda: hooked_node,
        lambda: saved_roughly,
        lambda: layer_with("register_full_backward_hook"),
        lambda: layer_with("register_full_backward_pre_hook"),
    ],
)
def test_the_gradients_are_eager_s(make):
    source, x = make(), X.clone().requires_grad_()
    parameters = dict(source.named_parameters()) if isinstance(source, nn.Module) else {}
    found = differentiated(source, "inputs", "parameters")["forward_vjp"](X, X)
    expected = torch.autograd.grad(source(x), [x, *parameters.values()], X)
    assert_same([*found["inputs"].values(), *found["parameters"].values()], list(expected))


def test_an_exported_program_keeps_its_no_grad_block():
    module, x = Scaled(torch.mul), X.clone().requires_grad_()
    model = differentiated(torch.export.export(module, (X,)), "inputs")
    assert_same(model["forward_vjp"](X, X)["inputs"]["x"], torch.autograd.grad(module(x), x, X)[0])


@pytest.mark.parametrize("function", [Reversal, Rounding])
def test_a_function_that_export_has_dropped_is_refused(function):
    with pytest.raises(UnsupportedError, match=r"autograd.Function at .*pass the module"):
        differentiated(torch.export.export(Applying(function), (X,)), "inputs")


def test_a_hook_on_a_parameter_bars_only_its_gradient():
    layer = nn.Linear(3, 3)
    layer.weight.register_hook(torch.neg)
    differentiated(layer, "inputs", "bias")
    with pytest.raises(UnsupportedError, match="by weight, which has a hook"):
        differentiated(layer, "parameters")


def test_an_exported_function_does_not_bar_the_layers_after_it():
    differentiated(torch.export.export(Applying(Rounding), (X,)), "head")


def test_just_the_chosen_inputs_require_gradients():
    def scaled(x, y):
        return x * (2 if x.sin().requires_grad else 3) + y * (5 if y.requires_grad else 7)

    model = Interpreted(capture(scaled, (X, X + 1), None, Policy(), differentiated=["x"]))
    assert_same(model["forward_vjp"](X, X, X)["inputs"]["x"], 2 * X)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, torch.autograd.detect_anomaly]
)
def test_the_caller_s_mode_does_not_matter(mode):
    with mode():
        model = differentiated(lambda x: x * x, "inputs")
    assert_same(model["forward_vjp"](X, X)["inputs"]["x"], 2 * X * X)


def test_verify_compares_the_gradients(monkeypatch):
    monkeypatch.setattr(user, "REGISTERED", {})
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).eval()
    request = {"dynamic_shapes": ({0: Dim("rows", max=9)},), "gradients": True}
    report = ingot.verify(net, (torch.randn(4, 3),), **request)
    assert report.passed
    assert {x.output for x in report.comparisons} >= {"grad_input", "grad_0_weight"}

    @ingot.decomposition(torch.ops.aten.tanh_backward.default, category="faulty")
    def faulty(gradient, y):
        return gradient * (1 - y)

    policy = ingot.Decompositions(enable=["faulty"])
    report = ingot.verify(net, (torch.randn(4, 3),), decompositions=policy, **request)
    assert report.divergence.cause == "the compiled gradient is wrong"
