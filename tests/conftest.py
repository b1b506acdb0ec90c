import os
import shutil

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache_and_strict_compiler(tmp_path_factory):
    """Tests leave the user's cache alone, and a warning in generated C fails them."""
    compiler = os.environ.get("CC") or shutil.which("cc") or "gcc"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INGOT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "ingot-cache"))
        patch.setenv("CC", f"{compiler} -Wall -Wextra -Werror")
        yield
