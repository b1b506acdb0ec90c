"""The replay check sees a change to generated code, and nothing else."""

from unittest import mock

from ingot.backends.cpu import distribute
from tests.replay import record
from tests.replay.__main__ import differences


def test_only_a_change_to_the_compiler_shows(tmp_path):
    def recorded(folder):
        with mock.patch.object(record, "operators", return_value=()):
            record.main(tmp_path / folder, "box_iou", 0, 0)
        return tmp_path / folder

    first = recorded("first")
    assert not list(differences(first, recorded("again")))
    with mock.patch.object(distribute, "_UNIT_COST", 1):
        assert any("after/box_iou/" in x for x in differences(first, recorded("changed")))
