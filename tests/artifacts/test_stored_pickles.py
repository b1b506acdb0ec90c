"""Pickles that the release of format version 1 wrote still open. They are never made again.

The ring is the delay line of `examples.echo.Echo(delay=4)` after one call on `arange(4.0)`, and the
.pt2 is that model, exported then. The checkpoint is a jitted layer that computes x + 2y + 3.
"""

import pickle
import subprocess
import sys

import pytest
import torch

import ingot
from examples import echo
from tests.helpers.paths import FIXTURES
from tests.helpers.support import assert_same, exports_objects

BLOCK = torch.arange(4.0)


@pytest.fixture
def model():
    made = echo.Echo(delay=4)
    made(BLOCK)
    return made


def test_a_custom_object(model):
    ring = pickle.loads((FIXTURES / "version1_ring.pickle").read_bytes())
    assert_same(ring.read(4, 4), model.line.read(4, 4))


@exports_objects
def test_an_exported_program_with_a_custom_object(model):
    compiled = ingot.compile(FIXTURES / "version1_echo.pt2")
    for _ in range(2):
        assert_same(compiled(BLOCK), model(BLOCK))


def test_a_jitted_module_in_a_process_that_has_not_imported_ingot():
    script = (
        "import sys, torch\n"
        "layer = torch.load(sys.argv[1], weights_only=False)\n"
        "print(layer(torch.tensor([10.0, 100.0])).item(), len(layer.specializations))"
    )
    command = [sys.executable, "-c", script, FIXTURES / "version1_jitted.pt"]
    assert subprocess.check_output(command, text=True).split() == ["213.0", "1"]
