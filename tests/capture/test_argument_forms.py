"""What a model sees of its arguments besides their elements: order, strides, attributes, writes."""

import dataclasses
import pickle
import typing

import numpy as np
import pytest
import torch

import ingot
from tests.helpers.support import assert_same, import_source

ONE, TWO = torch.ones(1), torch.full((1,), 2.0)


def test_the_order_of_keys_is_checked_where_it_matters():
    def joined(table, **more):
        return torch.cat([*table.values(), *more.values()])

    table = {"a": ONE, "b": TWO}
    entries = {"joined": joined, "named": lambda table: table["a"] - table["b"]}
    examples = {"joined": {"table": table, "c": ONE, "d": TWO}, "named": (table,)}
    model = pickle.loads(pickle.dumps(ingot.compile(entries, examples)))
    assert_same(model["joined"](table, c=TWO, d=ONE), joined(table, c=TWO, d=ONE))
    assert_same(model["named"]({"b": TWO, "a": ONE}), -ONE)
    with pytest.raises(ingot.InputError, match=r"order of the keys of 'table'.*\['a', 'b'\]"):
        model["joined"]({"b": TWO, "a": ONE}, c=TWO, d=ONE)
    with pytest.raises(ingot.InputError, match="order of the keywords"):
        model["joined"](table, d=ONE, c=TWO)


def test_a_list_is_told_from_a_tuple_where_it_matters():
    entries = {"picked": lambda x, at: x[at], "summed": lambda x, at: x + at[0] + at[1]}
    square = torch.arange(4.0).view(2, 2)
    model = ingot.compile(entries, dict.fromkeys(entries, (square, [0, 1])))
    model = pickle.loads(pickle.dumps(model))
    assert_same(model["picked"](square, [0, 1]), square)
    assert_same(model["summed"](square, (0, 1)), square + 1)
    with pytest.raises(ingot.InputError, match="'at' is a tuple of 2, expected a list"):
        model["picked"](square, (0, 1))


def test_a_model_that_cannot_be_rehearsed_keeps_the_forms_of_its_example():
    def bagged(table, x):
        x.reshape(-1).mul_(2)
        bags = torch.nn.functional.embedding_bag(torch.tensor([[0, 1]]), x)
        return torch.cat(list(table.values())) + bags

    table, square = {"a": ONE, "b": TWO}, torch.arange(4.0).view(2, 2)
    model = ingot.compile(bagged, (table, square.clone()))
    assert_same(model(table, square.clone()), bagged(table, square.clone()))
    with pytest.raises(ingot.InputError, match="order of the keys of 'table'"):
        model({"b": TWO, "a": ONE}, square)
    with pytest.raises(ingot.InputError, match="strides of 'x'"):
        model(table, square.T)


def test_strides_are_free_if_no_write_of_such_a_model_may_reach_them():
    def bagged(x):
        return torch.nn.functional.embedding_bag(torch.tensor([[0, 1]]), x).relu_()

    table = torch.arange(8.0).view(2, 4)
    model = ingot.compile(bagged, (table[:, ::2],))
    assert_same(model(table[:, :2].T), bagged(table[:, :2].T))


@pytest.mark.parametrize("context", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_a_write_to_a_reshape_is_seen_within_a_context(context):
    def doubled(x):
        with context():
            x.flatten()[1:].mul_(2)
        return x + 0

    with pytest.raises(ingot.InputError, match="strides of 'x'"):
        ingot.compile(doubled, (torch.ones(2, 3).T,))(torch.ones(3, 2))


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_strides_are_checked_where_a_write_depends_on_them(axes):
    def doubled(x, y):
        x.reshape(-1).mul_(2)
        return x + y.add_(1)

    def square(axes):
        return torch.arange(4.0).view(2, 2).permute(axes)

    model = pickle.loads(pickle.dumps(ingot.compile(doubled, (square(axes), square((0, 1))))))
    ours, theirs = ([square(axes), square((1, 0))] for _ in range(2))
    assert_same([model(*ours), ours], [doubled(*theirs), theirs])
    for other in (square(axes[::-1]), square(axes[::-1]).numpy()):
        with pytest.raises(ingot.InputError, match="strides of 'x'"):
            model(other, square(axes))


def test_a_tensor_that_is_stored_in_an_argument_must_be_returned():
    def step(x, cache):
        cache[0] = cache[0] + x
        return x * 2

    with pytest.raises(ingot.UnsupportedError, match=r"in its argument cache\[0\]"):
        import_source(step, (ONE, [TWO]))
    model = ingot.compile(lambda x, cache: (step(x, cache), cache), (ONE, [TWO]))
    assert_same(model(ONE, [TWO]), (TWO, [ONE + TWO]))


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    mask = None

    def __post_init__(self):
        self.half = self.x / 2


def test_a_dataclass_has_its_other_attributes_too():
    def scaled(batch, gain):
        return Batch(batch.half * int(gain + gain) if batch.mask is None else batch.x)

    gain = np.uint8(200)
    with np.errstate(over="ignore"):
        model, expected = ingot.compile(scaled, (Batch(ONE), gain)), scaled(Batch(TWO), gain)
    assert_same(vars(model(batch := Batch(TWO), gain)), vars(expected))
    batch.mask = ONE
    with pytest.raises(ingot.InputError, match="has 'mask', which the example did not have"):
        model(batch, gain)


def test_a_dataclass_must_have_the_class_whose_methods_were_traced():
    @dataclasses.dataclass
    class Level:
        x: torch.Tensor

        def scaled(self):
            return self.x * 2

    class Louder(Level):
        def scaled(self):
            return self.x * 3

    model = pickle.loads(pickle.dumps(ingot.compile(lambda level: level.scaled(), (Level(TWO),))))
    assert_same([model(Level(ONE)), model({"x": ONE})], [TWO, TWO])
    with pytest.raises(ingot.InputError, match="a Louder, but the model was compiled with a Level"):
        model(Louder(ONE))


def test_a_named_tuple_must_have_that_class_too_or_be_a_result():
    class Level(typing.NamedTuple):
        x: torch.Tensor

        def scaled(self):
            return Level(self.x * 2)

    class Louder(Level):
        def scaled(self):
            return Level(self.x * 3)

    model = pickle.loads(pickle.dumps(ingot.compile(lambda level: level.scaled(), (Level(TWO),))))
    assert_same([model(model(Level(ONE))).x, model((ONE,)).x], [TWO * 2, TWO])
    with pytest.raises(ingot.InputError, match="a Louder, but the model was compiled with a Level"):
        model(Louder(ONE))
