"""Calls that reach operators or branches which neither op_db nor the invented samples do."""

import itertools

import torch
import torch.ao.quantization.fx._decomposed  # It defines the operators of PT2E.
import torchao.quantization  # noqa: F401  # And this its own.
import transformers.integrations.moe  # noqa: F401  # It defines an operator that Ingot lowers.
from torch import nn

from tests.helpers.vision import vision

aten, prims = torch.ops.aten, torch.ops.prims


def plumbing():
    prims.broadcast_in_dim(torch.ones(3), [2, 3], [1])
    prims.squeeze(torch.ones(1, 3), [0])
    prims.transpose(torch.ones(2, 3), [1, 0])
    prims.iota(3, start=0, step=1, dtype=torch.int64, device="cpu", requires_grad=False)
    z = torch.ones(3, dtype=torch.complex64)
    for operator in (aten._conj, aten._conj_physical, aten._neg_view):
        operator(z)


def long_permutation():
    torch.randperm(20_000)


def loss_scaling():
    one = torch.ones(())
    aten._amp_foreach_non_finite_check_and_unscale([torch.ones(3), torch.ones(3).half()], one, one)
    aten._amp_update_scale(one, one.int(), one, 2.0, 0.5, 9)


def experts():
    rows, matrices = torch.ones(16, 8), torch.ones(2, 8, 8)
    ends = torch.tensor([8, 16], dtype=torch.int32)
    torch.ops.transformers.grouped_mm_fallback(rows, matrices, ends)
    aten._grouped_mm(rows.bfloat16(), matrices.bfloat16(), ends)


def detection():
    images, boxes = torch.ones(1, 4, 3, 3), torch.zeros(2, 5)
    vision.nms(torch.ones(3, 4), torch.ones(3), 0.5)
    for ratio, is_aligned in itertools.product((2, -1), (False, True)):
        vision.roi_align(images, boxes, 0.5, 2, 2, ratio, is_aligned)
        vision.ps_roi_align(images, boxes, 0.5, 2, 2, ratio)
    vision.roi_pool(images, boxes, 0.5, 2, 2)
    vision.ps_roi_pool(images, boxes, 0.5, 2, 2)
    for groups in (1, 4):
        filters, bias = torch.ones(4, 4 // groups, 2, 2), torch.ones(4)
        maps = torch.ones(1, 8, 2, 2), torch.ones(1, 4, 2, 2)
        vision.deform_conv2d(images, filters, *maps, bias, 1, 1, 0, 0, 1, 1, groups, 1, True)


def quantization():
    ops, x, scales = torch.ops.quantized_decomposed, torch.ones(2, 32), torch.ones(2, 1)
    for limits in ((-128, 127, torch.int8), (0, 255, torch.uint8), (-9, 9, torch.int32)):
        zeros = torch.zeros(2, 1, dtype=torch.int64)
        for choose in (ops.choose_qparams, ops.choose_qparams_symmetric):
            scale, zero = choose.tensor(x, *limits[:2], 1e-7, limits[2])
        for kind, grid in {
            "tensor": (0.5, 0),
            "channel": (scales[:, 0], zeros[:, 0], 0),
            "token": (scales, zeros),
            "channel_group": (scales, zeros),
        }.items():
            group = (32,) if "group" in kind else ()
            result = (torch.float32,) if grid[0] is scales else ()
            steps = getattr(ops, f"quantize_per_{kind}")(x, *grid, *limits, *group)
            getattr(ops, f"dequantize_per_{kind}")(steps, *grid, *limits, *group, *result)
        whole = ops.quantize_per_tensor(x, scale, zero, *limits)
        ops.dequantize_per_tensor(whole, scale, zero, *limits)
        torch.ops.torchao.dequantize_affine(steps, [1, 32], scales, zeros, limits[2])
        torch.fake_quantize_per_channel_affine(x, scales[:, 0], zeros[:, 0].int(), 0, *limits[:2])
    packed = aten._convert_weight_to_int4pack_for_cpu(torch.ones(16, 32, dtype=torch.int32), 1)
    aten._weight_int4pack_mm_for_cpu(x, packed, 32, torch.ones(1, 16, 2))
    aten._weight_int8pack_mm(x, x.char(), scales[:, 0])


def recurrent():
    for cell in (nn.LSTMCell(3, 4), nn.GRUCell(3, 4), nn.RNNCell(3, 4)):
        cell(torch.ones(2, 3))
    options = {"num_layers": 2, "bidirectional": True, "dropout": 0.5}
    packed = nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2, 3), [2, 1])
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        kind(3, 4, **options)(torch.ones(2, 2, 3))
        kind(3, 4, **options).eval()(packed)
    nn.LSTM(3, 4, proj_size=2)(torch.ones(2, 2, 3))
    nn.RNN(3, 4, nonlinearity="relu")(packed)
    weights = [torch.ones(16, 3), torch.ones(16, 4), torch.ones(16), torch.ones(16)]
    state, settings = [torch.ones(2, 4)] * 2, (False, [], 2, 4, 1, True, False, False, False)
    aten.mkldnn_rnn_layer(torch.ones(2, 2, 3), *weights, *state, *settings)
    layers, steps = torch.ops.ingot_layers, torch.ones(2, 2, 4)
    for kind, gates in (("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1)):
        inputs, weight = torch.ones(2, 2, 4 * gates), torch.ones(4 * gates, 4)
        cell = state[0] if kind == "lstm" else torch.ones(2, 0)
        layers.recurrence(kind, inputs, state[0], cell, weight, weight[:, 0], None)
        layers.recurrence_backward(steps, None, None, steps, inputs, weight, None)


def convolutions():
    """Depthwise, pointwise and plain, under each of their names."""
    for rank, (groups, size) in itertools.product((1, 2, 3), ((4, 3), (1, 1), (1, 3))):
        x, weight = torch.ones(1, 4, *[5] * rank), torch.ones(4, 4 // groups, *[size] * rank)
        getattr(torch, f"conv{rank}d")(x, weight, groups=groups)
        getattr(torch, f"conv_transpose{rank}d")(x, weight, groups=groups)
        for is_transposed in (False, True):
            settings = [1] * rank, [0] * rank, [1] * rank, is_transposed, [0] * rank, groups
            aten.convolution(x, weight, None, *settings)
            aten._convolution(x, weight, None, *settings, False, False, False, False)


def masked_writes():
    for operator in (aten.index_put, aten._unsafe_index_put):
        operator(torch.ones(3), [torch.ones(3, dtype=torch.bool)], torch.ones(3))


def special_arguments():
    torch.polygamma(0, torch.ones(3))
    torch.ldexp(torch.ones(3), torch.ones(3, dtype=torch.int64))
    torch.linalg.matrix_exp(torch.ones(1, 1))
    for operator in (torch.gcd, torch.lcm):
        operator(*[torch.ones(3, dtype=torch.int16)] * 2)
    scores, targets = torch.ones(4, 2, 3), torch.ones(3, dtype=torch.int64)
    torch.ctc_loss(scores, targets, [4, 4], [1, 2])
    torch.ctc_loss(scores, targets, torch.tensor([4, 4]), torch.tensor([1, 2]))
    given = scores, targets, torch.tensor([4, 4]), torch.tensor([1, 2]), 0, True
    torch.ops.ingot_ctc.loss_backward(torch.ops.ingot_ctc.loss(*given), *given)


EXTRAS = {
    x.__name__: x
    for x in (
        plumbing,
        long_permutation,
        loss_scaling,
        experts,
        detection,
        quantization,
        recurrent,
        convolutions,
        masked_writes,
        special_arguments,
    )
}
