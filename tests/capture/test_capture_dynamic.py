"""Dynamic sizes: their names, ranges, bindings and conditions."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from ingot import IngotError, InputError
from ingot.capture.sizes.dynamic import AxisRanges
from ingot.ir.control import Loop
from ingot.ir.sizes import LARGEST_SIZE
from tests.helpers.support import (
    Interpreted,
    assert_matches_eager,
    assert_rejects,
    assert_same,
    import_source,
)

N = Dim("n", min=1, max=64)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


def ranges(program):
    bindings = program.entries[0].signature.bindings
    return {b.symbol.name: (b.symbol.low, b.symbol.high) for b in bindings}


def vectors(*lengths):
    return tuple(torch.randn(length) for length in lengths)


def through_file(function, inputs, shapes, folder):
    program = torch.export.export(Function(function), inputs, dynamic_shapes=(shapes,))
    torch.export.save(program, folder / "model.pt2")
    return folder / "model.pt2"


@pytest.mark.parametrize("size", [0, 1, 5])
def test_small_examples_are_widened(size):
    batch = Dim("batch", max=9)
    program = assert_matches_eager(
        lambda x, y: x * y,
        vectors(size, size),
        dynamic_shapes=({0: batch}, [batch]),
        other_inputs=[vectors(n, n) for n in (0, 1, 9)],
    )
    assert ranges(program) == {"batch": (0, 9)}


@pytest.mark.parametrize(
    ("dim", "expected"),
    [
        (Dim.DYNAMIC, {"x_dim0": (1, LARGEST_SIZE)}),
        (Dim.AUTO, {"x_dim0": (1, LARGEST_SIZE)}),
        (Dim.DYNAMIC(min=2, max=8), {"x_dim0": (2, 8)}),
        (Dim.DYNAMIC(max=8), {"x_dim0": (1, 8)}),
        (Dim("n", min=2), {"n": (2, LARGEST_SIZE)}),
        (Dim("i0", min=3, max=5), {"i0_": (3, 5)}),
        (Dim("int", min=1, max=5), {"int_": (1, 5)}),
        (Dim.STATIC, {}),
    ],
)
def test_names_and_ranges(dim, expected):
    assert ranges(import_source(lambda x: x + 1, vectors(4), {"x": {-1: dim}}).program) == expected


@pytest.mark.parametrize("rows", [2, 4])
def test_auto_leaves_an_axis_that_broadcasts(rows):
    assert_matches_eager(
        lambda x, y: x + y,
        vectors(rows, 1),
        dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO}),
        other_inputs=[vectors(7, 1)],
    )


def test_auto_widens_a_batch():
    shapes = {0: Dim.AUTO}, {0: Dim.AUTO}
    assert_matches_eager(
        torch.add, vectors(1, 1), dynamic_shapes=shapes, other_inputs=[vectors(3, 3)]
    )


def test_derived_sizes():
    def f(even, odd):
        return even + odd[1:]

    shapes = {0: 2 * N}, {0: 2 * N + 1}
    program = assert_matches_eager(
        f, vectors(2, 3), dynamic_shapes=shapes, other_inputs=[vectors(10, 11)]
    )
    assert ranges(program) == {"n": (1, 64)}
    assert_rejects(f, vectors(2, 3), vectors(5, 6), dynamic_shapes=shapes)


def test_nested_and_variadic_shapes():
    def f(batch, *rest, **named):
        return batch["x"][0] + rest[0] + rest[1] + named["z"]

    def g(*xs):
        return xs[0] + xs[1]

    inputs = {"x": vectors(3)}, *vectors(3, 1)
    shapes = {"batch": {"x": [{0: N}]}, "rest": ({0: N}, None)}
    assert ranges(import_source(lambda batch, *rest: f(batch, *rest, z=1), inputs, shapes).program)
    for spec in (({0: N}, {0: N}), (({0: N}, {0: N}),), {"xs_0": {0: N}, "xs_1": {0: N}}):
        assert_matches_eager(g, vectors(2, 2), dynamic_shapes=spec, other_inputs=[vectors(5, 5)])


def test_a_shapes_collection():
    inputs, shapes = vectors(1), torch.export.ShapesCollection()
    shapes[inputs[0]] = {0: N}
    assert ranges(import_source(lambda x: -x, inputs, shapes).program) == {"n": (1, 64)}


def test_arithmetic_on_sizes():
    def f(x):
        n = x.shape[0]
        numbers = n, n * n - 1, n / 4, n > 3, -n // 3, n % 4, math.ceil(n / 3), x.shape
        scaled = x / n**0.5 + n, x * (1 / n), torch.arange(math.floor(n * 1.7) + 2)
        return numbers, scaled

    others = [vectors(n) for n in (1, 3, 10, 64)]
    assert_matches_eager(f, vectors(6), dynamic_shapes=({0: N},), other_inputs=others)


def test_a_check_on_a_ratio_of_sizes():
    def f(x, y):
        torch._check(x.shape[0] / y.shape[0] <= 2)
        return x + y.sum()

    shapes = ({0: Dim.DYNAMIC},) * 2
    assert_matches_eager(f, vectors(7, 4), dynamic_shapes=shapes, other_inputs=[vectors(10, 5)])
    assert_rejects(f, vectors(7, 4), vectors(11, 5), dynamic_shapes=shapes)


def branch_on_sizes(x, y):
    if x.shape[0] + 2 * y.shape[0] > 10 and x.shape[0] % 3 != 0:
        return x + y.sum()
    return x


def test_a_branch_on_sizes_takes_either_arm():
    model = Interpreted(import_source(branch_on_sizes, vectors(4, 5), ({0: Dim.DYNAMIC},) * 2))
    for given in vectors(7, 2), vectors(2, 8), vectors(4, 3), vectors(6, 8), vectors(1, 1):
        assert_same(model(*given), branch_on_sizes(*given))


def test_an_exported_branch_on_sizes_is_a_condition(tmp_path):
    shapes = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}
    captured = import_source(through_file(branch_on_sizes, vectors(4, 5), shapes, tmp_path))
    model = Interpreted(captured)
    for good in vectors(7, 2), vectors(2, 8):
        assert_same(model(*good), branch_on_sizes(*good))
    for bad in vectors(4, 3), vectors(6, 8):
        with pytest.raises(InputError):
            model(*bad)


def test_a_reshape_demands_a_size_that_divides():
    def f(x):
        return x.reshape(-1, 4).sum(1)

    shapes = ({0: Dim.DYNAMIC},)
    assert_matches_eager(f, vectors(12), dynamic_shapes=shapes, other_inputs=[vectors(20)])
    assert_rejects(f, vectors(12), vectors(13), dynamic_shapes=shapes)


@pytest.mark.parametrize("function", [lambda x: x[1], lambda x: x[-2], lambda x: x.narrow(0, 0, 2)])
def test_what_export_assumed_of_size_one_is_checked(function):
    assert_rejects(function, vectors(4), vectors(1), dynamic_shapes=({0: N},))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        nn.GRU(3, 4, 2, batch_first=True),
        nn.LSTM(3, 4, bidirectional=True, proj_size=2),
        nn.RNN(3, 4, nonlinearity="relu"),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_recurrent_layers_stay_loops_of_any_length(layer):
    others = [(torch.randn(*shape, 3),) for shape in ((1, 1), (7, 2), (3, 5))]
    shapes = ({0: N, 1: Dim("m", min=1, max=9)},)
    program = assert_matches_eager(layer, others[0], dynamic_shapes=shapes, other_inputs=others)
    assert any(isinstance(node.op, Loop) for node in program.entries[0].graph.nodes)


def test_a_file_can_be_narrowed_but_not_made_dynamic(tmp_path):
    file = through_file(torch.neg, (torch.ones(4, 3),), ({0: N},), tmp_path)
    assert ranges(import_source(file).program) == {"xs_0_dim0": (1, 64)}
    narrow = AxisRanges({("xs_0", 0): (2, 8)})
    assert ranges(import_source(file, None, narrow).program) == {"xs_0_dim0": (2, 8)}
    assert ranges(import_source(file, None, ({0: Dim("b", min=1, max=5)},)).program) == {
        "b": (1, 5)
    }
    with pytest.raises(IngotError, match="axis 1 of 'xs_0' is fixed at 3"):
        import_source(file, None, AxisRanges({("xs_0", 1): (1, 8)}))
    with pytest.raises(IngotError, match=r"only narrow.*1\.\.64"):
        import_source(file, None, AxisRanges({("xs_0", 0): (1, 100)}))


@pytest.mark.parametrize(
    ("shapes", "text"),
    [
        ({"y": {0: N}}, "names 'y'"),
        (({0: N}, None), "2 entries for 1"),
        (({2: N},), "axis 2 of a tensor of rank 2"),
        (({0: "n"},), "in place of a torch.export.Dim"),
        (({0: Dim("n", min=8)},), "has size 4"),
        (({0: N, 1: N},), "has size 3"),
        (({1: N},), r"does not allow.* at test_capture_dynamic.py:\d+ .*\bn\b"),
        (({1: Dim.DYNAMIC},), r"does not allow.* x"),
        (N, "must be a dict"),
    ],
)
def test_wrong_dynamic_shapes(shapes, text):
    with pytest.raises(IngotError, match=text):
        import_source(lambda x: x @ torch.ones(3), torch.ones(4, 3), shapes)


@pytest.mark.parametrize(
    "count", [lambda x: len(range(math.ceil(x))), lambda x: sum(map(int, [x]))]
)
def test_a_rounded_ratio_of_sizes_that_became_a_plain_number_is_checked(count):
    def scaled(x):
        return x.sum() * count(x.shape[0] / 4)

    model = ingot.compile(scaled, (torch.ones(8),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert model(torch.ones(8)) == 16
    with pytest.raises(ingot.InputError, match="must satisfy"):
        model(torch.ones(20))


@pytest.mark.parametrize("is_from_data", [False, True])
@pytest.mark.parametrize("rounded", [math.ceil, math.trunc])
def test_a_check_that_rounds_a_ratio_of_sizes_is_kept(rounded, is_from_data):
    def checked(x):
        kept = x[x > 0] if is_from_data else x
        torch._check(rounded(kept.shape[0] / 4) == 2)
        return kept.sum()

    model = ingot.compile(checked, (torch.ones(8),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert model(torch.ones(8)) == 8
    with pytest.raises(ingot.InputError):
        model(torch.ones(20))
