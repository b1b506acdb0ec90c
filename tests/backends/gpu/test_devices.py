"""Graphs as PyTorch traces them for CUDA, on tensors without data; and devices that Ingot lacks."""

import logging
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import ingot
from ingot._jit.graphs import GraphCompiler
from ingot._jit.vendor import BY_PYTORCH
from ingot.backends.gpu.drivers.cuda import Cuda
from ingot.backends.gpu.drivers.driver import UnavailableError
from ingot.capture.program import tracing_alone
from ingot.dump import Dump
from ingot.ir.program import Program
from ingot.lower import devices
from ingot.options import JitOptions
from ingot.pipeline import GPU, make_plan
from tests.backends.gpu import test_graphs as graphs
from tests.helpers.jit import DOORS

aten, CUDA, HALF, ALL = torch.ops.aten, torch.device("cuda", 0), torch.float16, [True] * 3
NO_GPU = mock.Mock()


def cut_for_cuda(function, inputs, monkeypatch, on_host=0):
    """The last `on_host` inputs stay on the CPU."""
    monkeypatch.setitem(devices._OPENED, CUDA, devices._OPENED.get(CUDA, NO_GPU))
    places = [CUDA] * (len(inputs) - on_host) + ["cpu"] * on_host
    with FakeTensorMode():
        pairs = zip(inputs, places, strict=True)
        module = make_fx(function)(
            *(torch.empty(x.shape, dtype=x.dtype, device=d) for x, d in pairs)
        )
    with tracing_alone():
        return GraphCompiler(JitOptions()).cut(module)


def batch_norm(training):
    def both_ways(x, weight, mean, variance):
        given = x, weight, weight, mean, variance
        y, *saved = (
            aten._native_batch_norm_legit_functional(*given, True, 0.1, 1e-5)
            if training
            else aten._native_batch_norm_legit_no_training(*given, 0.1, 1e-5)
        )
        statistics = mean, variance, *saved[:2]
        return y, *aten.native_batch_norm_backward(x, x, weight, *statistics, training, 1e-5, ALL)

    return both_ways


def rms_norm(x, weight, *_):
    scale = (x.float().square().mean(2, keepdim=True) + 1e-5).rsqrt()
    return aten._fused_rms_norm_backward(x + 1, x, [3], scale, weight.to(x.dtype), ALL[:2])


def rms_norm_on_the_cpu(x, weight, *_):
    return torch.func.vjp(lambda x, w: torch.rms_norm(x, [3], w, 1e-5), x, weight)[1](x + 1)


def group_norm(x, weight, *_):
    weight = weight.to(x.dtype)
    y, mean, scale = aten.native_group_norm(x, weight, weight, 4, 3, 3, 1, 1e-5)
    return y, *aten.native_group_norm_backward(x, x, mean, scale, weight, 4, 3, 3, 1, ALL)


def softmax(x, *_):
    widens = x.dtype is HALF
    y, z = aten._softmax(x, 1, widens), aten._log_softmax(x, 1, widens)
    backward = aten._softmax_backward_data, aten._log_softmax_backward_data
    return y, z, backward[0](z, y, 1, x.dtype), backward[1](y, z, 1, x.dtype)


def log_sigmoid(x, *_):
    y, buffer = aten.log_sigmoid_forward(x)
    return y, aten.log_sigmoid_backward(x, x, buffer)


@pytest.mark.parametrize(
    "function", [batch_norm(True), batch_norm(False), rms_norm, group_norm, softmax, log_sigmoid]
)
def test_operators_whose_results_have_other_types_on_cuda(function, one_gpu, monkeypatch):
    x, *others = inputs = [torch.randn(4, 3, 3).half(), *(torch.rand(3) + 0.5 for _ in range(3))]
    cut = cut_for_cuda(function, inputs, monkeypatch)
    assert not cut.left
    ((level, imported),), order = cut.imports.items(), list(cut.partition._module.graph.nodes)
    part = cut.partition.parts[level]
    arrays = [inputs[order.index(node)].numpy() for node in part.inputs]
    plan = make_plan(Program((imported.entry,)), Dump(), GPU)
    found = dict(zip(part.outputs, graphs.run(one_gpu, plan, arrays, {}, True), strict=True))
    reference = rms_norm_on_the_cpu if function is rms_norm else function
    for node, expected in zip(order[-1].args[0], reference(x.float(), *others), strict=True):
        np.testing.assert_allclose(found[node], expected.numpy(), rtol=2e-2, atol=2e-2)


def test_scalars_and_copies_of_the_host_are_no_fallback(monkeypatch):
    def function(x, table, scalar):
        return aten.mul(x, aten.exp(scalar)) + aten._to_copy(table.sin(), device=CUDA)

    cut = cut_for_cuda(function, [torch.ones(3), torch.ones(3), torch.ones(())], monkeypatch, 2)
    assert {x.origin.operator: x.reason for x in cut.left} == dict.fromkeys(
        ["aten.exp.default", "aten._to_copy.default"], BY_PYTORCH
    )
    parts = cut.partition.parts.values()
    assert {str(node.target): part.device.type for part in parts for node in part.nodes} == {
        "aten.mul.Tensor": "cuda",
        "aten.sin.default": "cpu",
        "aten.add.Tensor": "cuda",
    }


def test_the_default_device_steers_no_rule_and_is_guarded(monkeypatch):
    x = torch.ones(3)
    fast = ingot.jit(lambda x: (x + 1, torch.ones(3)))
    fast(x), fast(x)
    with torch.device("meta"):
        assert not cut_for_cuda(lambda x: aten.native_dropout(x, 0.5, True), [x], monkeypatch).left
        assert fast(x)[1].is_meta


def test_control_flow_falls_back(one_gpu):
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    with pytest.raises(Exception, match="wait for the GPU"):
        DOORS["torch.compile"](function)(torch.ones(3, device=one_gpu.device))


@pytest.mark.parametrize("door", DOORS)
def test_a_device_that_ingot_lacks_gets_one_warning(door, caplog):
    def function(x):
        return (x.sin() * 2).sum(0)

    x = torch.ones(3, 2, device="meta", requires_grad=True)
    fast = DOORS[door](function, fallback=True)
    with caplog.at_level(logging.WARNING, "ingot"):
        for _ in range(2):
            fast(x).sum().backward()
    (said,) = [record.getMessage() for record in caplog.records if record.name == "ingot"]
    assert "not for the device meta" in said and x.grad.shape == x.shape
    torch.compiler.reset()
    with pytest.raises(Exception, match="not for the device meta"):
        DOORS[door](function)(x)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(UnavailableError, match="install the cuda extra"):
        Cuda(0)
    monkeypatch.delitem(devices._OPENED, CUDA, raising=False)
    with FakeTensorMode():
        module = make_fx(lambda x: x.sin() + 1)(torch.empty(3, device=CUDA))
    with pytest.raises(ingot.UnsupportedError, match="install the cuda extra"):
        GraphCompiler(JitOptions(fallback=False)).compile(module, "inference")


@pytest.mark.slow
def test_importing_leaves_cuda_alone():
    program = """
import sys, ingot
ingot.synchronize()
assert "torch" not in sys.modules and "cuda" not in sys.modules
import torch, ingot._jit.backend
from ingot.lower import devices
assert not torch.cuda.is_initialized() and not devices._OPENED
"""
    subprocess.run([sys.executable, "-c", program], check=True)
