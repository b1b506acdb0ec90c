"""What shipping a shared library costs."""

import re
import subprocess
import tempfile
from pathlib import Path


def stripped_size(library: Path) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        stripped = Path(scratch, library.name)
        subprocess.run(["strip", "-o", stripped, library], check=True)
        return stripped.stat().st_size


def needed_libraries(library: Path) -> list[str]:
    dynamic = subprocess.check_output(["readelf", "--dynamic", library], text=True)
    return re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic)
