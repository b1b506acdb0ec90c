"""torch.compile with backend="ingot", and the partitioning that both doors share."""

import copy
import os
import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import ingot
from tests.helpers.jit import DOORS, assert_agrees, kernel_counts, through_torch_compile
from tests.helpers.support import assert_same

doors = pytest.mark.parametrize("door", DOORS)


@torch.library.custom_op("jit_test::twist", mutates_args=())
def twist(x: torch.Tensor) -> torch.Tensor:
    """Its strides are not those that its fake implementation promises."""
    return (x.T * 3).contiguous().T


twist.register_fake(lambda x: x.new_empty(x.shape))
twist.register_autograd(lambda context, grad: twist(grad))


def around_twist(x):
    return x * twist(x.sin() + 1).cos()


def inputs(*shapes):
    return lambda: [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.slow
def test_found_without_an_import_and_no_compiler_runs_with_a_warm_cache(tmp_path):
    log, compiler = tmp_path / "log", tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\necho run >> "{log}"\nexec cc "$@"\n')
    compiler.chmod(0o755)
    program = (
        "import torch; x = torch.arange(3.0);"
        "f = torch.compile(lambda x: x * 2 + 1, backend='ingot', options={'fallback': False});"
        "assert f(x).tolist() == [1, 3, 5]"
    )
    environment = {**os.environ, "CC": str(compiler), "INGOT_CACHE_DIR": str(tmp_path / "cache")}
    both = [subprocess.Popen([sys.executable, "-c", program], env=environment) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0] and log.read_text()
    log.write_text("")
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert log.read_text() == ""


def test_one_graph_serves_all_sizes(tmp_path):
    module = nn.Sequential(nn.Linear(6, 10), nn.LayerNorm(10), nn.GELU(), nn.Flatten(0, 1))
    fast = through_torch_compile(module, dynamic=True, dump=tmp_path)
    for shape in [(2, 3, 6), (7, 19, 6), (33, 2, 6)]:
        assert_agrees(fast, module, inputs(shape), rtol=1e-4, atol=1e-5)
    assert {role: len(x) for role, x in kernel_counts(tmp_path).items()} == {
        "forward": 1,
        "backward": 1,
    }


def test_numbers_as_arguments_and_results():
    def scaled(x, count, factor):
        return x[:count] * factor + count, x.shape[0] * 2

    fast = through_torch_compile(scaled, dynamic=True)
    for count, factor in [(2, 0.5), (4, 1.5), (-2, 3.0), (-3, 3.0)]:
        assert_agrees(fast, scaled, lambda: (torch.randn(9), count, factor))  # noqa: B023


@pytest.mark.slow
@doors
def test_autocast_to_bfloat16(door):
    module = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4), nn.Softmax(-1))
    fast = DOORS[door](module)
    with torch.autocast("cpu", torch.bfloat16):
        assert_agrees(fast, module, inputs((5, 16)), rtol=1.6e-2, atol=1e-3)
    assert_agrees(fast, module, inputs((5, 16)))


@doors
def test_mutated_inputs_and_buffers(door):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)

        def forward(self, x, log):
            log[1:, ::2] += x.detach()[:2, :2]
            return self.norm(x)

    eager = Counting()
    source = copy.deepcopy(eager)
    fast, logs = DOORS[door](source), [torch.zeros(3, 4), torch.zeros(3, 4)]
    for _ in range(3):
        x = torch.randn(6, 4)
        assert_same(fast(x, logs[0]), eager(x, logs[1]))
    assert_same((logs[0], source.state_dict()), (logs[1], eager.state_dict()))


@doors
def test_results_have_eagers_strides_and_aliases(door):
    def views(x, image):
        doubled = x * 2
        return doubled.T, doubled[1:, ::2], x[0], x.T + 1, image.relu(), doubled[0].expand(3, -1)

    def make():
        return torch.randn(4, 12)[:, ::2], torch.randn(2, 3, 4, 5).to(
            memory_format=torch.channels_last
        )

    fast = DOORS[door](views)
    assert_agrees(fast, views, make)
    x, image = make()
    turned, part, row, *_ = fast(x, image)
    turned.zero_(), row.fill_(7)
    assert not part.any() and (x[0] == 7).all()


@doors
def test_what_ingot_lacks_runs_between_segments_and_is_logged_once(door, tmp_path, caplog):
    fast = DOORS[door](around_twist, fallback=True, dump=tmp_path)
    assert_agrees(fast, around_twist, inputs((3, 5)))
    assert kernel_counts(tmp_path) == {"forward": [1, 1], "backward": [1, 1]}
    (message,) = (x.getMessage() for x in caplog.records if x.name == "ingot")
    assert "jit_test.twist" in message and "no lowering" in message


@doors
@pytest.mark.parametrize(
    ("function", "options", "text"),
    [
        (around_twist, {}, "twist"),
        (lambda x: x.sin() + 1, {"torch_executed_ops": {"aten::sin"}}, "sin.*torch_executed_ops"),
        (lambda x: x.sin() + 1, {"min_block_size": 3}, "min_block_size=3"),
    ],
)
def test_without_fallback_that_is_an_error(door, function, options, text):
    with pytest.raises(Exception, match=f"fallback=False(.|\n)*{text}"):
        DOORS[door](function, **options)(torch.randn(3, 5))


def test_chosen_operators_and_small_segments_stay_in_pytorch():
    def chain(x):
        return (x + 1).tanh().sin().mul(2).exp()

    fast = ingot.jit(chain, torch_executed_ops=[torch.ops.aten.tanh], min_block_size=2)
    assert_agrees(fast, chain, lambda: [torch.randn(8)])
    left = [text.partition(" ")[0].rstrip(":") for text in fast.specializations[0].fallbacks]
    assert left == ["aten.add.Tensor", "aten.tanh.default"]


@pytest.mark.parametrize(("left", "segments"), [((), 1), ("aten.nonzero", 2)])
def test_sizes_from_data_stay_in_one_segment_if_nothing_is_left(left, segments, tmp_path):
    def kept(x):
        return (x[(x.sin() > 0).nonzero()[:, 0]] * 2).cumsum(0)

    fast = ingot.jit(kept, dump=tmp_path, torch_executed_ops=left)
    assert_agrees(fast, kept, lambda: [torch.randn(50)])
    assert_agrees(fast, kept, lambda: [-torch.ones(50)])
    assert len(kernel_counts(tmp_path)["inference"]) == segments


def test_a_composite_cannot_be_kept_whole_in_training():
    module = nn.Linear(3, 3)
    fast = ingot.jit(module, torch_executed_ops="aten.linear")
    with torch.no_grad():
        fast(torch.randn(2, 3))
    assert "aten.linear" in fast.specializations[0].fallbacks[0]
    with pytest.warns(UserWarning, match="decomposes aten.linear.default before"):
        fast(torch.randn(2, 3))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"options": {"fallbak": 1}}, "did you mean 'fallback'"),
        ({"mode": "max-autotune"}, "no mode"),
    ],
)
def test_wrong_options(arguments, text):
    with pytest.raises(Exception, match=text):
        torch.compile(lambda x: x + 1, backend="ingot", **arguments)(torch.ones(2))


def test_an_assignment_to_data_is_left_to_pytorch():
    total = torch.zeros(3)

    def accumulate(x):
        total.add_(1)
        total.data = total + x
        return total * 2

    fast = torch.compile(accumulate, backend="ingot")
    for step in range(1, 4):
        assert_same(fast(torch.ones(3)), torch.full((3,), 4.0 * step))


def test_a_random_float_of_pythons_is_left_to_pytorch():
    source = random.Random(1)
    fast = torch.compile(lambda x: x * source.random(), backend="ingot")
    for _ in range(3):
        found = fast(torch.ones(3))
        assert found.dtype is torch.float32 and 0 < found[0] < 1 and len(found.unique()) == 1
