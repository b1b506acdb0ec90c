"""Each way in which a GPU shares out work, at sizes that call for it."""

import pytest
import torch
from torch.nn import functional

import ingot
from ingot.backends.gpu import program, schedule
from ingot.backends.gpu.drivers.cuda import Nvrtc
from ingot.backends.gpu.drivers.device import headers_for
from tests.backends.gpu import test_graphs as graphs
from tests.backends.gpu.emulator import nvrtc_report
from tests.backends.gpu.test_fusion import assert_compiles_without_spills
from tests.helpers.jit import DOORS, assert_agrees, through_jit
from tests.helpers.support import assert_same

ROWS, COLUMNS, STAGES = r"ig_in_team<\d+, 1>", r"ig_in_team<\d+, \d\d>", "partial0"


def norm_gelu(x, residual, weight):
    return functional.gelu(functional.layer_norm(x + residual, weight.shape, weight))


def scatter_of_each_kind(x):
    rows = torch.arange(len(x), device=x.device) % 5
    spread, small = rows[:, None].expand(x.shape), (x * 20).to(torch.int8)
    return (
        x[:5].index_add(0, rows, x),
        x[:5].detach().scatter_reduce(0, spread, x.detach(), "amax"),
        small[:5].index_add(0, rows, small),
    )


# Each has its function, the shapes of its inputs, and a sign of the way that it is meant to take.
PROGRAMS = {
    "pointwise with a remainder": (lambda x: (x * 2).tanh(), [(2051,)], r"block < 2\b"),
    "rows in registers": (norm_gelu, [(9, 768), (9, 768), (768,)], r"row\d+\[trip"),
    "odd rows": (norm_gelu, [(3, 333), (3, 333), (333,)], ROWS),
    "short rows": (lambda x: x.softmax(1), [(70, 12)], ROWS),
    "long rows": (lambda x: x.log_softmax(1), [(2, 70_000)], STAGES),
    "columns": (lambda x: x.softmax(0), [(100, 132)], COLUMNS),
    "tall columns": (lambda x: (x.sum(0), x.amax(0)), [(1100, 128)], STAGES),
    "everything": (lambda x: (x.square().mean(), (x > 5).any()), [(301, 201)], STAGES),
    "channels": (
        lambda x: functional.batch_norm(x, None, None, training=True).relu(),
        [(8, 2, 64, 80)],
        STAGES,
    ),
    "a transpose": (lambda x, y: x + y.t(), [(16, 24), (24, 16)], r"t\d+_3_3"),
    "scans": (lambda x: (x.cumsum(1), x.cumsum(0)), [(40, 300)], r"\.own"),
    "scatters": (scatter_of_each_kind, [(90, 8)], "ig_update"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_way_to_share_work(name, gpu):
    function, shapes, sign = PROGRAMS[name]

    def inputs():
        return [torch.randn(shape, device=gpu.device, requires_grad=True) for shape in shapes]

    assert_agrees(through_jit(function), function, inputs, rtol=1e-4, atol=1e-4)
    assert gpu.has(sign)
    assert_compiles_without_spills(gpu)


@pytest.mark.parametrize("name", ["pointwise with a remainder", "odd rows", "tall columns"])
def test_a_grid_that_is_too_long_for_one_axis_takes_two(name, one_gpu, monkeypatch):
    monkeypatch.setattr(program, "_MAX_GRID_AXIS", 2)
    function, shapes, _ = PROGRAMS[name]

    def inputs():
        return [torch.randn(shape, device=one_gpu.device) for shape in shapes]

    assert_agrees(through_jit(function), function, inputs, rtol=1e-4, atol=1e-4)
    assert one_gpu.has(r"blockIdx\.y")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_accesses_have_16_bytes_unless_a_tensor_starts_elsewhere(dtype, one_gpu):
    def function(x, y):
        return (x * y).sigmoid().softmax(1)

    fast, flat = through_jit(function), torch.randn(6 * 256 + 1, device=one_gpu.device).to(dtype)
    aligned, shifted = flat[:-1].view(6, 256), flat[1:].view(6, 256)
    assert_agrees(fast, function, lambda: [aligned, aligned + 1])
    assert_agrees(fast, function, lambda: [shifted, aligned + 1])
    pytest.importorskip("cuda.bindings.nvrtc")
    wide, narrow = (nvrtc_report(text, headers_for("cuda.h"), 90) for text in one_gpu.sources)
    for verb in ("ld.global.nc", "st.global"):
        count = wide.count(f"{verb}.v4.") + wide.count(f"{verb}.v2.") * (dtype is torch.float64)
        assert count == wide.count(verb) > 0 and f"{verb}.v" not in narrow


@pytest.mark.parametrize("door", DOORS)
def test_symbolic_sizes_share_their_kernels(door, one_gpu):
    def function(x, y):
        return (x * y + 1).softmax(1), x.exp() * x.shape[0]

    fast = DOORS[door](function, dynamic=True)

    def check(*shapes):
        for rows, columns in shapes:
            inputs = [torch.randn(x, device=one_gpu.device) for x in ((rows, columns), columns)]
            assert_agrees(fast, function, lambda: inputs)  # noqa: B023

    check((5, 200), (3, 7), (4, 1030))
    count = len(one_gpu.sources)
    check((9, 204), (2, 5), (7, 1034))
    assert len(one_gpu.sources) == count and one_gpu.has("int dim_size")


def test_indices_have_64_bits_only_where_they_need_them(one_gpu, monkeypatch):
    def function(x, rows):
        return x[rows].softmax(1), x.sum(0)

    inputs = torch.randn(50, 40, device=one_gpu.device), torch.arange(7, device=one_gpu.device)
    assert_agrees(through_jit(function), function, lambda: inputs)
    assert not one_gpu.has("int64_t block")
    monkeypatch.setattr(schedule, "_INT32_LIMIT", 1000)
    assert_agrees(through_jit(function), function, lambda: inputs)
    assert one_gpu.has("int64_t block")
    assert_compiles_without_spills(one_gpu)


def test_a_view_that_spans_more_than_2_to_the_31_elements(one_gpu):
    # The pages that nothing touches are never made.
    vast = torch.empty(2**31 + 2**20, dtype=torch.uint8, device=one_gpu.device)
    rows = vast.as_strided((5, 64), (2**29, 1)).copy_(torch.arange(320).view(5, 64) % 251)
    assert_agrees(through_jit(lambda x: x + 1), lambda x: x + 1, lambda: [rows])
    assert one_gpu.has("int64_t block")


def test_a_bad_index_touches_no_memory(one_gpu):
    def function(table, rows):
        return table[rows] + 1, table.index_add(0, rows, table[:3]), table.index_fill(0, rows, 9)

    fast, table = through_jit(function), torch.randn(4, 8, device=one_gpu.device)
    assert_agrees(fast, function, lambda: [table, torch.tensor([0, 3, 1], device=table.device)])
    _, added, filled = fast(table, torch.tensor([2**40, 1, -(2**40)], device=table.device))
    message = r"index -?1099511627776 is out of bounds for an axis of size 4, in aten\.index"
    with pytest.raises(ingot.InputError, match=message):
        ingot.synchronize()
    assert_same([added[2:], filled[2:], filled[0]], [table[2:], table[2:], table[0]])


@pytest.mark.parametrize(
    "function",
    [lambda t, i: t[i], lambda t, i: t.expand(4, 3)[i], lambda t, i: t.index_add(0, i, t)],
)
def test_a_bad_index_is_found_where_no_address_depends_on_it(function, one_gpu):
    fast, table = through_jit(function), torch.randn(1, 3, device=one_gpu.device)
    assert_agrees(fast, function, lambda: [table, torch.tensor([0], device=table.device)])
    fast(table, torch.tensor([5], device=table.device))
    with pytest.raises(ingot.InputError, match="index 5 is out of bounds"):
        ingot.synchronize()


@pytest.mark.parametrize("door", DOORS)
def test_dropout_has_one_mask_for_both_passes_and_follows_the_seed(door, one_gpu):
    fast = DOORS[door](lambda x: functional.dropout(x, 0.25))
    x = torch.ones(200, 50, device=one_gpu.device, requires_grad=True)
    fast(x)
    torch.manual_seed(5)
    first, second = fast(x), fast(x)
    torch.manual_seed(5)
    assert torch.equal(fast(x), first) and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert abs(float((first == 0).float().mean()) - 0.25) < 0.02
    assert one_gpu.launches


def test_every_pointwise_function_compiles():
    pytest.importorskip("cuda.bindings.nvrtc")
    nvrtc = Nvrtc(80)
    nvrtc.options += ["--gpu-architecture=compute_80", "--Ofast-compile=max"]
    del nvrtc.options[0]
    assert (
        b"cvt.rn.f16.f32" in nvrtc.outputs(graphs.every_function(), headers_for("cuda.h"), "PTX")[0]
    )


def test_libraries_keep_their_work_and_are_no_fallback(one_gpu):
    def function(x, weight):
        image = functional.conv2d(x.tanh(), weight).flatten(2) * 2
        seen = functional.scaled_dot_product_attention(image, image, image)
        return (seen @ image.mT).sort().values + 1

    def inputs():
        return [torch.randn(x, requires_grad=True) for x in ((2, 3, 6, 6), (4, 3, 3, 3))]

    fast = through_jit(function)
    assert_agrees(fast, function, lambda: one_gpu.made(inputs), rtol=1e-3, atol=1e-3)
    assert one_gpu.has("tanhf") and not fast.specializations[0].fallbacks


def test_deterministic_mode_has_no_atomics(one_gpu):
    def function(x):
        return x[:2].index_add(0, torch.arange(len(x), device=x.device) % 2, x) * 2

    fast, x = through_jit(function), torch.randn(40, 3, device=one_gpu.device)
    torch.use_deterministic_algorithms(True)
    try:
        assert_agrees(fast, function, lambda: [x])
    finally:
        torch.use_deterministic_algorithms(False)
    assert not one_gpu.has("ig_add")
    assert_agrees(fast, function, lambda: [x])
    assert one_gpu.has("ig_add")
