"""A seeded part of the conformance run, and proof that it can fail.

op_db freezes the flags of `torch.backends`, so it is imported only in other processes.
"""

import subprocess
import sys

import pytest

from tests.helpers.paths import ROOT


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_seeded_part_has_no_fault_and_no_new_refusal():
    summary = run("-m", "tests.conformance", "--part", "9", "--max-samples", "4", "--quiet")
    assert summary.count(", 0 wrong, 0 crashed") == 7


@pytest.mark.sweep
def test_the_harness_catches_faults():
    run("-m", "tests.conformance.self_check")
