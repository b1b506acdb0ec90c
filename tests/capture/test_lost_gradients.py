"""With `gradients`, a model that steers autograd gets eager's gradients or is refused."""

import pytest
import torch
from support import Interpreted, assert_same
from torch import nn

from ingot.capture.program import capture
from ingot.decompose.policy import Policy
from ingot.errors import UnsupportedError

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


def differentiated(source, *wanted):
    return Interpreted(capture(source, (X,), None, Policy(), differentiated=wanted))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Scaled(torch.mul), r"torch.no_grad: .*detach\(\)"),
        (lambda: Scaled(through_a_view), "torch.no_grad"),
        (lambda: torch.export.export(Scaled(torch.mul), (X,)), "torch.no_grad"),
        (lambda: lambda x: torch.inference_mode()(torch.abs)(x) + x, "torch.inference_mode"),
        (lambda: Scaled(rounded_unseen), "a write to a detached tensor"),
        (lambda: lambda x: Reversal.apply(x) * 2, r"autograd.Function: .*\n +at test_lost"),
    ],
)
def test_a_gradient_that_would_differ_is_refused(make, text):
    with pytest.raises(UnsupportedError, match=text):
        differentiated(make(), "inputs")


@pytest.mark.parametrize(
    ("combine", "wanted"),
    [
        (torch.mul, "parameters"),
        (lambda y, scale: y * Reversal.apply(scale), "parameters"),
        (lambda y, scale: y * scale.detach(), "inputs"),
        (lambda y, scale: y * (scale > 1), "inputs"),
        (with_slices_assigned, "inputs"),
    ],
)
def test_other_gradients_are_eager_s(combine, wanted):
    module, x = Scaled(combine), X.clone().requires_grad_()
    (found,) = differentiated(module, wanted)["forward_vjp"](X, X)[wanted].values()
    (expected,) = torch.autograd.grad(module(x), x if wanted == "inputs" else module.weight, X)
    assert_same(found, expected)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, torch.autograd.detect_anomaly]
)
def test_the_caller_s_mode_does_not_matter(mode):
    with mode():
        model = differentiated(lambda x: x * x, "inputs")
    assert_same(model["forward_vjp"](X, X)["inputs"]["x"], 2 * X * X)
