"""Custom operators on a GPU."""

import functools

import pytest
import torch

import ingot
from ingot.backends.gpu.drivers.device import headers_for
from tests.backends.gpu.emulator import nvrtc_report
from tests.helpers.jit import DOORS, assert_agrees
from tests.helpers.support import assert_same

C = "int plain(const ingot_tensor *x, ingot_tensor *y, ingot_error *e) { return !x || !y || !e; }"


@functools.cache
def operators():
    library = ingot.Library("on_gpu", sources="kit.cu", code=C)
    library.define(
        "scale(Tensor x, float factor, Tensor? bias=None) -> Tensor",
        cuda="scale",
        backward=lambda gradient, x, factor, bias: (gradient * factor, None),
    )
    library.define(
        "row_sums(Tensor x) -> Tensor",
        cuda="row_sums",
        shape=lambda x: x.shape[:1],
        grid=lambda x: (len(x), 64),
        decomposition=lambda x: x.sum(1),
    )
    library.define("bump(Tensor(a!) x, int step, bool twice) -> ()", cuda="bump")
    library.define("mistyped(Tensor x, float factor) -> Tensor", cuda="mistyped")
    library.define("soft(Tensor x, float limit) -> Tensor", expression="x / (limit + fabs(x))")
    library.define("only_c(Tensor x) -> Tensor", c="plain")
    library.define("either(Tensor x) -> Tensor", c="plain", decomposition=lambda x: x * 3)
    return torch.ops.on_gpu, library


@pytest.mark.slow
@pytest.mark.parametrize("door", ["eager", *DOORS])
def test_kernels_and_expressions(door, one_gpu):
    own = operators()[0]

    def function(x, counts):
        own.bump(counts, 3, True)
        y = own.scale(x.t() * 2, 1.5, counts[0, 0]) + own.scale(x.t(), -1.0)
        return own.row_sums(y).tanh(), own.soft(counts.half(), 2.0) + 1, own.either(x) + 1

    def reference(x, counts):
        counts += 6
        y, half = x.t() * 2 + counts[0, 0], counts.half().float()
        return y.sum(1).tanh(), (half / (2 + half.abs())).half().contiguous() + 1, x * 3 + 1

    def inputs():
        return [torch.randn(70, 5, requires_grad=True), torch.randn(4, 3).t()]

    fast = DOORS.get(door, lambda x: x)(function)
    assert_agrees(fast, reference, lambda: one_gpu.made(inputs), rtol=1e-3, atol=1e-4)
    assert one_gpu.has("void row_sums") and (door == "eager" or one_gpu.has(r"(?s)soft.*IG_KERNEL"))
    pytest.importorskip("cuda.bindings.nvrtc")
    for text in one_gpu.sources if door == "ingot.jit" else ():
        nvrtc_report(text, headers_for("cuda.h"), 90)


def test_an_empty_tensor_launches_nothing(one_gpu):
    empty = torch.ones(0, 3, device=one_gpu.device)
    assert_same(operators()[0].scale(empty, 2.0), empty)
    assert not one_gpu.launches


def test_what_is_wrong_is_named(one_gpu):
    (own, library), x = operators(), torch.ones(3, device=one_gpu.device)
    with pytest.raises(ingot.InputError, match=r"no implementation for a GPU.*`cuda`"):
        own.only_c(x)
    with pytest.raises(ingot.ToolchainError, match=r"test_custom\.py[:(]\d+"):
        own.mistyped(x, 2.0)
    with pytest.raises(ingot.InputError, match=r"float32, not torch\.float64"):
        own.scale(x.double(), 2.0)
    with pytest.raises(ingot.IngotError, match="no CUDA function absent"):
        library.define("absent(Tensor x) -> Tensor", cuda="absent")
    with pytest.raises(ingot.IngotError, match="takes tensors and numbers"):
        library.define("listed(Tensor[] x) -> ()", cuda="bump")


def test_a_kernel_alone_does_not_serve_the_cpu():
    with pytest.raises(ingot.InputError, match=r"no implementation for the CPU.*`c`"):
        operators()[0].scale(torch.ones(3), 2.0)
    assert_same(operators()[0].row_sums(torch.ones(2, 3)), torch.full((2,), 3.0))
