import pytest

from ingot._jit.dependencies import Watch
from ingot._native import check_watch
from ingot.capture.python.places import ABSENT


@pytest.mark.parametrize(
    "change",
    [
        lambda table, hooks, mode: table.update(fixed=[]),
        lambda table, hooks, mode: table.pop("fixed"),
        lambda table, hooks, mode: table.pop("live"),
        lambda table, hooks, mode: table.update(later=None),
        lambda table, hooks, mode: table.update(live="argument"),
        lambda table, hooks, mode: mode.__setitem__(0, False),
        lambda table, hooks, mode: hooks.append(1),
        lambda table, hooks, mode: mode.append(False),
    ],
)
def test_a_watch_gives_live_items_until_something_changes(change):
    table, hooks, mode = {"live": 1, "fixed": []}, [], [True]
    items = table, "fixed", table["fixed"], table, "later", ABSENT
    made = Watch((table, "live"), items, (hooks, (), mode, (True,)), (), (mode.__len__, 1))
    table["live"] = 2
    assert check_watch(made, ("argument",)) == ("argument", 2)
    change(table, hooks, mode)
    assert check_watch(made, ("argument",)) is None
