import gc
import os
import shutil

import pytest

# Tests run side by side, so PyTorch's idle threads would spin on a core that another needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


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
