"""Models that write over temporaries, return objects, or steer by a buffer."""

import copy
import enum
import re

import pytest
import torch
from torch import nn
from torch.export import ExportedProgram

import ingot
from tests.helpers.jit import DOORS, assert_agrees
from tests.helpers.support import Interpreted, assert_matches_eager, assert_same, import_source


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


def test_a_buffer_that_steers_may_change():
    x, twin = torch.randn(3), Steered()
    model = Interpreted(import_source(Steered().widen_and_pad, x))
    for _ in range(3):
        assert_same(model(x), twin.widen_and_pad(x))


def test_a_buffer_that_another_entry_point_changes_is_no_literal():
    module, x = Steered(), torch.randn(3)
    model = ingot.compile({"pad": module, "widen": module.widen}, {"pad": x})
    torch.testing.assert_close(model["pad"](x), module(x))
    model["widen"](), module.widen()
    torch.testing.assert_close(model["pad"](x), module(x))


def test_an_instance_norm_in_training_updates_its_statistics():
    def normalize(x, mean, variance):
        return nn.functional.instance_norm(x, mean, variance, use_input_stats=True)

    assert_matches_eager(normalize, (torch.randn(2, 3, 5), torch.randn(3), torch.rand(3)))


class Stepping(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.weight, self.mean = (
            step,
            nn.Parameter(torch.ones(2)),
            nn.Buffer(torch.ones(2)),
        )

    def forward(self, x):
        self.step(self, x)
        return x * self.weight.data + self.mean


def test_data_is_a_view():
    module = Stepping(lambda self, x: self.mean.data.mul_(0.5).add_(x.data))
    compiled, x = Interpreted(import_source(copy.deepcopy(module), torch.ones(2))), torch.randn(2)
    for _ in range(2):
        assert_same(compiled(x), module(x))


def test_assigning_to_data_is_refused():
    module = Stepping(lambda self, x: setattr(self.mean, "data", x))
    with pytest.raises(ingot.UnsupportedError, match=r"\.data at test_capture_effects.*copy_"):
        import_source(module, torch.ones(2))


@pytest.mark.parametrize("read", [bool, lambda x: x.item(), lambda x: x.numpy()])
@pytest.mark.parametrize("api", ["compile", "jit"])
def test_a_model_cannot_catch_the_failure_of_its_trace(read, api):
    def careful(x):
        try:
            return x * 2 if read(x.sum() > 0) else x
        except Exception:
            return -x

    try:
        if api == "compile":
            model = Interpreted(import_source(careful, torch.ones(2)))
        else:
            (model := ingot.jit(careful, fallback=False))(torch.ones(2))
    except ingot.IngotError as error:
        assert re.search(r"the values? |(?i:numpy)", str(error))
    else:
        for x in torch.ones(2), -torch.ones(2):
            assert_same(model(x), careful(x))


def test_vmap():
    assert_matches_eager(torch.vmap(lambda x: x.outer(x).sum(0).relu_()), (torch.randn(3, 4),))


def test_a_weight_with_operators_of_its_own_is_refused():
    class Scaled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, kinds, args=(), kwargs=None):
            result = super().__torch_function__(function, kinds, args, kwargs)
            return result * 10 if function is nn.functional.linear else result

    layer = nn.Linear(2, 2)
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Scaled))
    with pytest.raises(ingot.UnsupportedError, match="a Scaled has operators of its own"):
        import_source(layer, torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*windows of unfold")
def test_a_write_to_windows_never_loses_what_lies_between_them():
    def stepped(x, step=3):
        y = x * 2
        y.unfold(0, 2, step).add_(1)
        return y

    x = torch.arange(8.0)
    assert_matches_eager(lambda x: stepped(x, 2), (x,))
    with pytest.raises(ingot.UnsupportedError, match="windows of unfold"):
        import_source(stepped, x)
    for fast in (ingot.jit(stepped), torch.compile(stepped, backend="ingot")):
        assert_same([fast(x), fast(x)], [stepped(x)] * 2)


def filling(view):
    def fill(x):
        y = x.clone()
        view(y).fill_(1.0)
        return y

    return fill


EXTREMES = torch.tensor([1, torch.inf, 1e30, 2])


def test_a_write_through_an_expansion_that_repeats_nothing_is_exact():
    fill = filling(lambda y: y.expand(1, -1).expand_as(y[None, None])[..., 1:])
    assert_matches_eager(fill, (EXTREMES,))
    for api in DOORS.values():
        assert_agrees(api(fill), fill, lambda: (EXTREMES.clone(),))


@pytest.mark.filterwarnings("ignore:.*repeats elements")
@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.expand(3, 4),
        lambda y: y.broadcast_to(3, 4).detach().unbind()[1],
        lambda y: y.as_strided((2, 3), (1, 1))[0],
        lambda y: y.unfold(0, 2, 1)[0],
    ],
)
def test_a_write_through_a_view_that_repeats_elements_is_left_to_pytorch(view):
    fill = filling(view)
    with pytest.raises(ingot.UnsupportedError, match=r"repeats elements.*\n.*view\(y\).fill_"):
        import_source(fill, EXTREMES)
    for fast in (ingot.jit(fill), torch.compile(fill, backend="ingot")):
        assert_same([fast(EXTREMES), fast(EXTREMES)], [fill(EXTREMES)] * 2)


@pytest.mark.parametrize(
    "view",
    [
        lambda y: torch.einsum("ii->i", y),
        lambda y: torch.meshgrid(y[0], y[1, :1], indexing="ij")[0],
        lambda y: nn.functional.dropout(y, training=False),
    ],
)
def test_a_write_passes_through_a_view_that_no_schema_declares(view):
    def function(x):
        y = x * 2
        view(y).add_(1)
        return y

    x, fast = torch.randn(3, 3), ingot.jit(function, fallback=False)
    assert_matches_eager(function, (x,))
    assert_same([fast(x), fast(x)], [function(x)] * 2)


@pytest.mark.parametrize("names", [("cut", "widen"), ("widen", "cut")])
def test_a_buffer_that_another_entry_point_changes_steers_at_run_time(names):
    class Shared(nn.Module):
        def cut(self, x):
            return x[: self.count.item()] * (2 if self.count > 2 else 1)

        def widen(self):
            self.count.add_(1)

    (module := Shared().eval()).register_buffer("count", torch.tensor(2))
    x = torch.randn(5)
    model = ingot.compile({name: getattr(module, name) for name in names}, {"cut": (x,)})
    for _ in range(3):
        assert_same(model["cut"](x), module.cut(x))
        model["widen"](), module.widen()


def test_a_counting_buffer_may_be_written_in_one_arm():
    class Counting(nn.Module):
        def forward(self, x):
            if x.sum() > 0:
                self.count.copy_(self.count + (x > 1).sum())
            return x * self.count

    (module := Counting().eval()).register_buffer("count", torch.tensor(2))
    model = ingot.compile(module, (torch.ones(3),))
    for x in torch.tensor([[2.0, 2, 0], [-9, 3, 3], [5, 0, 0]]):
        assert_same(model(x), module(x))
