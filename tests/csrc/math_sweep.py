"""Checks the bounds that vmath.h states on every float32: `python -m tests.csrc.math_sweep`."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from tests.csrc.math_targets import TARGETS, largest_error, unary_bounds


def main():
    bounds = unary_bounds()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", nargs="+", choices=bounds, default=list(bounds))
    parser.add_argument("--target", choices=TARGETS, default="gcc-native")
    parser.add_argument("--step", type=int, default=1, help="take only every STEPth float32")
    parser.add_argument("--sizes", nargs=2, type=float, default=(0, math.inf), help="range of |x|")
    options = parser.parse_args()
    target, exceeded = TARGETS[options.target], False
    if problem := "--step must be 1 or more" if options.step < 1 else target.missing():
        parser.error(problem)
    with tempfile.TemporaryDirectory() as folder:
        driver = target.build("math_driver.c", Path(folder))
        for name in options.functions:
            error, where = largest_error(driver, name, options.step, options.sizes)
            print(
                f"{name:8} {error:.2f} ULP at {where:<16.9g} (stated: {bounds[name]})", flush=True
            )
            exceeded |= error > bounds[name]
    return int(exceeded)


if __name__ == "__main__":
    sys.exit(main())
