"""Runtimes and libraries that users have deployed hold digests, so these must not change."""

from dataclasses import replace

import numpy as np

from ingot.ir import custom, hot, plan, primitives, quantization, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.functions import COMBINERS, FUNCTIONS
from ingot.ir.graph import Origin, TensorType, Weight
from ingot.ir.identity import digest
from ingot.ir.program import Binding, Condition, Signature

ROWS = sizes.Symbol("rows", 1, 64)
TYPE = TensorType(DType.float32, (ROWS,))
WINDOWS = (hot.Window(3, 2, 2, 1, ROWS),)
SUM = COMBINERS["add"]
FORMULA = sizes.maximum(ROWS // 3, 2) * ROWS + sizes.scaled(ROWS, 1.5)
ARGUMENTS = custom.Tensors((0,)), custom.Element(1), custom.Numbers(DType.int64, (2,)), "a", None

PINNED = [
    (primitives.Full(TYPE, -0.0), "95e7035a"),
    (primitives.Iota(TYPE, FORMULA), "fef92a93"),
    (primitives.Pointwise(FUNCTIONS["add"]), "929eb29b"),
    (primitives.Cast(DType.int8), "7241b2ca"),
    (primitives.Bitcast(DType.int32), "1370def4"),
    (primitives.Check("no"), "8240f40a"),
    (primitives.View((2,), (sizes.counter("i0", 2),)), "8d364dbf"),
    (primitives.Insert((2,), (1,)), "4105f67a"),
    (primitives.Concat(1), "dbf0e5ea"),
    (primitives.Gather((0,), True), "295d1148"),
    (primitives.Scatter((0,), False, SUM), "1dd4f8ca"),
    (primitives.Reduce(SUM, (0,)), "f43ea132"),
    (primitives.Scan(SUM, 0), "1b22511f"),
    (primitives.Argsort(0, 3), "49782dd0"),
    (primitives.Argselect(0, 3), "0a8d5710"),
    (hot.Matmul(packed_columns=4), "9c35451b"),
    (hot.Conv(WINDOWS), "feddd815"),
    (hot.Depthwise(WINDOWS, 2), "321bb5e5"),
    (hot.Planar(WINDOWS), "e29dabe5"),
    (hot.Attention(0.5, True), "86142049"),
    (hot.Quantized(WINDOWS, 8, hot.Rounding.HALVES), "45dec831"),
    (hot.IntegerConv(WINDOWS, 8, False, 2), "9bf143f7"),
    (hot.IntegerDepthwise(WINDOWS, 8, True), "5c9e3ee3"),
    (quantization.Quantize(DType.int8, -9, 9), "b7e5b2d3"),
    (quantization.Dequantize(), "46ad810b"),
    (hot.Fourier(hot.Transform.FROM_REAL, ROWS), "2e4d8b89"),
    (hot.Cholesky(), "6177fd7e"),
    (hot.LU(), "08a9bc5b"),
    (hot.LDL(), "37af2ad4"),
    (hot.Substitute(True), "d001a283"),
    (hot.QR(), "ba69914a"),
    (hot.Reflect(True), "50dc4b58"),
    (hot.Spectrum(True), "880fe3f3"),
    (hot.Distances(), "5ee05ec2"),
    (hot.Diagonalize(True), "8f245d8d"),
    (
        custom.Custom(custom.Export("a::b", "", "", ""), ARGUMENTS, (TYPE,), ((0, 0),), True),
        "e50069c9",
    ),
]


def make_kernel(swapped=False):
    builder = Builder()
    x, y = builder.param(TYPE), builder.param(TYPE)
    result = builder.pointwise("sub", *((y, x) if swapped else (x, y)))
    orders = dict.fromkeys((x, y, result), (0,))
    position = (sizes.counter("i0", ROWS),)
    return plan.Kernel(builder.finish([result]), TYPE.shape, (0,), (position,), orders)


def make_plan(contents=0.0, line="a.py:1", offset=0):
    weight = Weight(f"w{contents}", DType.float32, np.full(64, contents, np.float32))
    given, result, flag = (plan.Buffer(TYPE, plan.Space.PORT) for _ in range(3))
    held = plan.Buffer(weight.type, plan.Space.WEIGHTS, weight)
    call = plan.Call(make_kernel(), (given, held), (result,), (Origin("aten.sub", line),))
    branch = plan.Choose(flag, (call,), (plan.Copy(given, result, 4),))
    steps = (plan.Repeat(sizes.counter("step", 2), (plan.Leave(flag), branch)),)
    demands = {"bindings": (Binding(ROWS, 0, 0),), "conditions": (Condition(ROWS - 2, line),)}
    signature = Signature("forward", ("x", "flag"), ("y",), **demands)
    procedure, empty = plan.Procedure(signature, (given, flag, result), steps), plan.Region({}, 0)
    return plan.Plan((procedure,), (empty,), plan.Region({held: offset}, 512), empty)


def leaves(kind):
    return {leaf for each in kind.__subclasses__() for leaf in leaves(each)} or {kind}


def test_every_primitive_of_a_kernel_has_its_digest():
    assert {type(op) for op, _ in PINNED} >= leaves(primitives.Primitive) - {primitives.Constant}
    assert [digest(op).hex()[:8] for op, _ in PINNED] == [pinned for _, pinned in PINNED]


def test_a_kernel_and_a_plan_have_theirs():
    assert digest(make_kernel()).hex()[:8] == "0c1bffcc"
    assert digest(make_plan()).hex()[:8] == "644a644d"


def test_what_changes_the_code_changes_the_digest():
    kernel = make_kernel()
    staged = replace(kernel, staged={kernel.body.results[0]: (0,)})
    kernels = kernel, make_kernel(swapped=True), replace(kernel, overwrites=True), staged
    zeros = primitives.Full(TYPE, 0.0), primitives.Full(TYPE, -0.0)
    wider = TensorType(DType.float32, (sizes.Symbol("rows", 1, 65),))
    different = *kernels, *zeros, TYPE, wider, make_plan(), make_plan(offset=64)
    assert len(set(map(digest, different))) == len(different)


def test_retraining_and_moving_a_line_do_not():
    assert digest(make_plan(contents=1.0, line="b.py:9")) == digest(make_plan())
