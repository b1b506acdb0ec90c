"""Models that write over temporaries, return objects, or steer by a buffer."""

import enum

import pytest
import torch
from support import Interpreted, assert_matches_eager, import_source
from torch import nn
from torch.export import ExportedProgram

import ingot


def test_writing_over_a_temporary_needs_no_second_trace(monkeypatch):
    def f(x, mask):
        y = (x * 2).T
        y += x.T
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            z, w = y.relu_().sin(), y.cos()
        return z.masked_fill_(mask, 3), w, y

    monkeypatch.delattr(ExportedProgram, "run_decompositions")
    assert_matches_eager(f, (torch.randn(2, 3), torch.tensor([True, False])))


def _through_a_view(x):
    y = x * 2
    y[0].add_(1)
    return y


def _beneath_a_view(x):
    y = x * 2
    row = y.split(1)[1]
    return y.mul_(3), row + 1


def _through_an_idle_operator(x):
    y = x * 2
    row = y[0]
    torch.dropout(y, 0.5, False).add_(1)
    return row


def _inside_a_wrapper(x):
    y = x * 2
    with torch.autocast("cpu", enabled=False):
        y.T.relu_()
    return y


@pytest.mark.parametrize(
    "f",
    [
        _through_a_view,
        _beneath_a_view,
        _through_an_idle_operator,
        _inside_a_wrapper,
        lambda x: x.T.relu_() + 1,
        lambda x: x.half().add_(x / 3),
    ],
)
def test_a_write_shows_in_all_that_share_the_memory(f):
    x = torch.randn(2, 3)
    ours, theirs = x.clone(), x.clone()
    torch.testing.assert_close(Interpreted(import_source(f, x))(ours), f(theirs))
    torch.testing.assert_close(ours, theirs)


class Side(enum.Enum):
    LEFT = 0


class Holder:
    def __init__(self, x):
        self.items, self.length, self.dtype, self.side = [x + 1], x.shape[0], x.dtype, Side.LEFT


def test_a_result_may_be_an_ordinary_object():
    model = ingot.compile(
        lambda x: Holder(x), torch.ones(3), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    result = model(torch.arange(5.0))
    assert type(result) is Holder
    assert (result.length, result.dtype, result.side) == (5, torch.float32, Side.LEFT)
    torch.testing.assert_close(result.items, [torch.arange(5.0) + 1])


def test_objects_that_cannot_be_followed():
    def circular(x):
        holder = Holder(x)
        holder.items = holder
        return holder

    with pytest.raises(ingot.UnsupportedError, match="contains itself"):
        import_source(circular, torch.ones(3))
    with pytest.raises(ingot.UnsupportedError, match="is a Holder"):
        import_source(lambda holder: holder.items, (Holder(torch.ones(3)),))


class Steered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("margin", torch.tensor(2))
        self.register_buffer("negates", torch.tensor([True]))

    def forward(self, x):
        padded = nn.functional.pad(x, (self.margin + 1, 0))
        return -padded if self.negates else padded

    def widen(self):
        return self.margin.add_(1) + 0

    def widen_and_pad(self, x):
        self.margin.add_(1)
        return self(x)


def test_a_buffer_of_one_integer_may_steer_the_model():
    module = Steered()
    assert_matches_eager(module, (torch.randn(3),))
    assert "margin" not in vars(module)


def test_a_buffer_that_steers_may_not_change():
    module, x = Steered(), torch.randn(3)
    with pytest.raises(ingot.UnsupportedError, match="changes the buffer 'margin'"):
        import_source(module.widen_and_pad, x)
    model = ingot.compile({"pad": module, "widen": module.widen}, {"pad": x})
    torch.testing.assert_close(model["pad"](x), module(x))
    model["widen"]()
    with pytest.raises(ingot.InputError, match="'margin' steers the model"):
        model["pad"](x)


def test_an_instance_norm_in_training_updates_its_statistics():
    def normalize(x, mean, variance):
        return nn.functional.instance_norm(x, mean, variance, use_input_stats=True)

    assert_matches_eager(normalize, (torch.randn(2, 3, 5), torch.randn(3), torch.rand(3)))
