"""Where things are in the checkout."""

from pathlib import Path

from ingot.toolchain.sources import CSRC

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
C_INCLUDES = tuple(f"-I{CSRC / folder}" for folder in ("core", "simd", "math", "kernels"))
