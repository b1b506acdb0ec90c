"""Members of enums among the arguments, as values and as keys."""

import dataclasses
import enum
import pickle

import pytest
import torch
from torch.export import Dim

import ingot
from tests.helpers.support import assert_same

Side = enum.Enum("Side", ["LEFT", "RIGHT"])
Hand = enum.Enum("Hand", ["LEFT", "RIGHT"])
Level = enum.IntEnum("Level", ["LOW", "HIGH"])


@dataclasses.dataclass
class Settings:
    lead: Side
    level: Level = Level.HIGH


def fuse(readings, settings):
    assert settings.lead is not Hand.LEFT
    lead = readings[settings.lead] * settings.lead.value * settings.level.value
    return lead - readings[Hand.LEFT] / readings["LEFT"].sum()


def readings(length, keys=(Side.LEFT, Side.RIGHT, Hand.LEFT, "LEFT")):
    return {key: torch.rand(3 if key == "LEFT" else length) + 1 for key in keys}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, axis = tmp_path_factory.mktemp("enums"), {0: Dim("length", min=2)}
    shapes = dict.fromkeys((Side.LEFT, Side.RIGHT, Hand.LEFT), axis), None
    ingot.build(fuse, (readings(4), Settings(Side.RIGHT)), dynamic_shapes=shapes, out=folder)
    loaded = ingot.load(folder)
    return loaded, pickle.loads(pickle.dumps(loaded))


def test_keys_of_one_name_stay_apart_in_any_order(models):
    given = readings(7, ("LEFT", Hand.LEFT, Side.RIGHT, Side.LEFT)), Settings(Side.RIGHT)
    for model in models:
        assert_same(model(*given), fuse(*given))


@pytest.mark.parametrize(
    "settings",
    [
        Settings(Side.LEFT),
        Settings(Hand.RIGHT),
        Settings(enum.Enum("Side", ["RIGHT"]).RIGHT),
        Settings(2),
        Settings(Side.RIGHT, Level.LOW),
        Settings(Side.RIGHT, True),
    ],
)
def test_another_member_is_an_error(models, settings):
    with pytest.raises(ingot.InputError, match="but the model was compiled with"):
        models[0](readings(4), settings)


def test_other_keys_are_an_error(models):
    with pytest.raises(ingot.InputError, match=r"has the keys .*Hand.RIGHT"):
        models[0](readings(4, (Side.LEFT, Side.RIGHT, Hand.RIGHT, "LEFT")), Settings(Side.RIGHT))


def test_a_result_cannot_hold_one():
    with pytest.raises(ingot.UnsupportedError, match="cannot take or return"):
        ingot.compile(lambda x: (x + 1, Side.LEFT), (torch.ones(2),))
