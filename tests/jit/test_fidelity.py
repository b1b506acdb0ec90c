"""Where PyTorch's tracers, or sizes that come later, would lead the JIT away from eager."""

import functools
from unittest import mock

import pytest
import torch
from torch._decomp import decomposition_table
from torch._functorch import aot_autograd
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ingot
from ingot._jit import graphs
from ingot.capture.program import capture
from ingot.lower.policy.policy import Policy
from ingot.lower.policy.user import REGISTERED
from tests.helpers.jit import assert_agrees, through_jit, through_torch_compile
from tests.helpers.support import Interpreted, assert_same


def random_inputs(*shape):
    return lambda: (torch.randn(shape, requires_grad=True),)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("door", "mode", "shape", "factors"),
    [
        (through_torch_compile, "nearest", (5, 7), (2.1, 1.1)),
        (through_jit, "nearest-exact", (3, 5, 4), (1.2, 2.1, 1.3)),
        (through_jit, "bilinear", (5, 7), (1.6, 1.1)),
        (functools.partial(through_jit, dynamic=True), "nearest", (7,), (1.1,)),
    ],
)
def test_a_resize_that_keeps_or_doubles_a_length(door, mode, shape, factors):
    def resize(x):
        return functional.interpolate(x, scale_factor=factors, mode=mode)

    assert_agrees(door(resize), resize, random_inputs(1, 2, *shape))


def test_a_built_gradient_of_such_a_resize():
    def resize(x):
        return functional.interpolate(x, scale_factor=(2.1, 1.1))

    x, vector = torch.randn(1, 2, 5, 7), torch.randn(1, 2, 10, 7)
    model = Interpreted(capture(resize, (x,), None, Policy(), differentiated=["inputs"]))
    found = model["forward_vjp"](x, vector)["inputs"]["x"]
    assert_same(found, torch.func.vjp(resize, x)[1](vector)[0])


def test_a_trace_adds_no_decomposition_that_a_module_loading_meanwhile_could_keep():
    outside, inside = set(decomposition_table), set()

    def note_and_compile(compile_graph, *args, **kwargs):
        inside.update(decomposition_table)
        return compile_graph(*args, **kwargs)

    original = aot_autograd.aot_module_simplified
    with mock.patch.object(
        aot_autograd, "aot_module_simplified", functools.partial(note_and_compile, original)
    ):
        ingot.jit(torch.sin, fallback=False)(torch.ones(3))
    assert inside == outside


@pytest.mark.parametrize("writes", [False, True])
def test_a_backward_pass_whose_tensors_have_only_derived_sizes(writes):
    def halves(x, count):
        if writes:
            count.add_(1)
        first, second = x.chunk(2)
        return first * 2, functional.pad(second, (1, 2)).sin()

    fast = through_jit(halves, dynamic=True)
    for shape in ((7, 5), (12, 3), (9, 8)):
        assert_agrees(fast, halves, lambda s=shape: (*random_inputs(*s)(), torch.zeros(())))
    assert len(fast.specializations) == 1


def test_a_backward_pass_that_is_not_told_a_size_from_data():
    def with_loops(x, edges):
        edges = torch.cat([edges[edges > 1], torch.arange(4)])
        return x.index_select(0, edges).sin().sum(0) * x

    fast = ingot.jit(with_loops)
    assert_agrees(fast, with_loops, lambda: (*random_inputs(4, 3)(), torch.randint(4, (9,))))
    (made,) = fast.specializations
    assert made.graphs == ("forward", "backward")
    assert all("a size depends on the values" in why for why in made.fallbacks)


def test_a_backward_pass_that_fails_to_compile_runs_in_pytorch(monkeypatch):
    fast, strict = ingot.jit(torch.sin), through_jit(torch.sin)
    for function in (fast, strict):
        function(*random_inputs(3)())
    monkeypatch.setattr(graphs, "import_subgraph", lambda *_: 1 / 0)
    assert_agrees(fast, torch.sin, random_inputs(3))
    assert "compiling it failed" in fast.specializations[0].fallbacks[0]
    with pytest.raises(ZeroDivisionError):
        strict(*random_inputs(3)()).sum().backward()


@torch.library.custom_op("fidelity::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


@torch.library.custom_op("fidelity::count_up", mutates_args=("counts",))
def count_up(counts: torch.Tensor) -> None:
    counts += 1


def test_what_autograd_saved_outlasts_the_trial_of_an_operator_that_writes():
    def function(x, counts):
        count_up(counts)
        return (x * counts).sin()

    def inputs():
        return torch.randn(3, requires_grad=True), torch.randn(3)

    assert_agrees(ingot.jit(function), function, inputs)


def test_a_write_to_a_slice_that_needs_a_gradient_happens_once_in_a_call():
    calls = torch.zeros(1)

    def function(x):
        calls.add_(1)
        x[1:] *= 2
        return x.sin()

    fast = through_jit(function)
    for count in (1, 2):
        leaf = torch.arange(3.0).requires_grad_()
        (slope,) = torch.autograd.grad(fast(leaf.clone()).sum(), leaf)
        assert_same(slope, torch.tensor([0.0, 2, 4]).cos() * torch.tensor([1, 2, 2]))
        assert calls == count


def test_compiling_undoes_a_write_to_a_slice_of_a_parameter():
    class Decaying(torch.nn.Linear):
        @torch.no_grad()
        def forward(self, x):
            self.calls += 1
            self.weight[0] *= 0.5
            return super().forward(x) + self.calls

    module, x = Decaying(3, 2), torch.randn(3)
    module.register_buffer("calls", torch.zeros(1))
    before = {name: x.clone() for name, x in module.state_dict().items()}
    compiled = ingot.compile(module, (x,))
    assert_same(dict(module.state_dict()), before)
    assert_same(compiled(x), module(x))


@pytest.fixture
def rule_for_short_inputs():
    with mock.patch.dict(REGISTERED):

        @ingot.decomposition(torch.ops.fidelity.doubled.default)
        def doubled_if_short(x):
            return x + x if x.shape[0] < 5 else NotImplemented

        yield


@pytest.mark.usefixtures("rule_for_short_inputs")
def test_sizes_that_a_rule_declines_run_in_pytorch(caplog):
    def function(x):
        return (doubled(x.T.sin()) + x.shape[1]).view(x.shape[1], 1, -1)

    fast, strict = ingot.jit(function, strategy=[("dynamic", 1)]), through_jit(function, True)
    for each in (fast, strict):
        assert_agrees(each, function, lambda: (torch.randn(2, 3),))
    assert "leaves" not in caplog.text
    assert_agrees(fast, function, lambda: (torch.randn(2, 7),))
    assert "fidelity.doubled" in caplog.text
    with pytest.raises(ingot.UnsupportedError, match="doubled"):
        strict(torch.randn(2, 7))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("is_inside", [True, False])
def test_checkpointing_draws_the_first_mask_again(reentrant, is_inside):
    def noisy(x):
        return functional.dropout(x, 0.5) * torch.rand_like(x)

    if is_inside:
        saving = lambda x: checkpoint(noisy, x, use_reentrant=reentrant)  # noqa: E731
        fast = through_torch_compile(saving)
    else:
        fast = functools.partial(checkpoint, through_torch_compile(noisy), use_reentrant=reentrant)
    for _ in range(2):
        x = torch.ones(64, requires_grad=True)
        (y := fast(x)).sum().backward()
        assert_same(x.grad, y.detach())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_dropout_between_recurrent_layers_is_applied(kind):
    """With all of the first layer's output dropped, the result is determined."""
    layer = kind(3, 4, num_layers=2, dropout=1.0, bidirectional=True, batch_first=True)
    assert_agrees(through_jit(layer), layer, random_inputs(2, 2, 3))
