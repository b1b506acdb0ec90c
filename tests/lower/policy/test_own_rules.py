"""No rule of Ingot's goes without a comparison with eager."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_each_own_rule_is_exercised_and_agrees_with_eager():
    script = Path(__file__).with_name("own_rules.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout or done.stderr
