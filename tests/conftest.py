import gc
import os
import re
import shutil
import zlib
from unittest import mock

import pytest

from tests.helpers.sweeps import rotation

# Tests run side by side, so PyTorch's idle threads would spin on a core that another needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

SLOW_TURNS = 8
CANNOT_BE_INSTALLED = re.compile(
    "GPU|real driver|x86-64|AVX2|two processors|ELF|/proc|seccomp|[Ss]anitize|PyTorch|git checkout"
)
"""Reasons to skip a test that lie in the hardware, the system or the version of PyTorch."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """In a run of the whole suite the slow tests take turns. Naming a file runs all of its own."""
    if config.args_source is pytest.Config.ArgsSource.ARGS:
        return
    for item in items:
        turn = zlib.crc32(item.nodeid.encode()) % SLOW_TURNS
        if item.get_closest_marker("slow") and turn != rotation() % SLOW_TURNS:
            item.add_marker(pytest.mark.sweep)


def pytest_report_header():
    return f"INGOT_TEST_ROTATION={rotation()}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, a missing tool or a failed download must not pass as a skipped test."""
    report = yield
    if os.environ.get("CI") and report.skipped:
        reason = report.longrepr[-1]
        if not CANNOT_BE_INSTALLED.search(reason):
            report.outcome, report.longrepr = "failed", f"CI may not skip this. {reason}"
    return report


def pytest_collection_finish():
    """The collector would otherwise walk all of PyTorch again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache_and_strict_compiler(tmp_path_factory):
    """Tests leave the user's cache alone, and a warning in generated C fails them."""
    compiler = os.environ.get("CC") or shutil.which("cc") or "gcc"
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INGOT_CACHE_DIR", str(shared / "ingot-cache"))
        patch.setenv("CC", f"{compiler} -Wall -Wextra -Werror")
        yield


@pytest.fixture(autouse=True)
def no_rules_from_other_tests():
    from ingot.lower.policy.user import REGISTERED

    with mock.patch.dict(REGISTERED, clear=True):
        yield
