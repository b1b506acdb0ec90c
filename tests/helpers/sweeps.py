"""Of a long list of like cases `make test` runs a part, and `make sweeps` the rest.

The part rotates with the commit. INGOT_TEST_ROTATION=N runs that of another, as a log names it.
"""

import functools
import os
import subprocess

import pytest

from tests.helpers.paths import ROOT


@functools.cache
def rotation():
    """It comes from the commit's content, so a rebase or a squash runs the same tests."""
    if chosen := os.environ.get("INGOT_TEST_ROTATION"):
        return int(chosen)
    if not (ROOT / ".git").exists():
        return 0
    tree = subprocess.check_output(["git", "rev-parse", "HEAD^{tree}"], cwd=ROOT, text=True)
    return int(tree[:6], 16)


def sampled(cases, every):
    """Parameters of which all but one in `every` are marked as sweeps."""
    return [
        pytest.param(case, marks=() if at % every == rotation() % every else pytest.mark.sweep)
        for at, case in enumerate(cases)
    ]
