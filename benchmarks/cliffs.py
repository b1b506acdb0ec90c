"""Times single layers against eager PyTorch, on one thread, to find where compiling loses."""

import argparse
import statistics
from typing import Any

import torch
from torch.utils import _pytree as pytree

import ingot
from benchmarks import timing
from benchmarks.layers import LAYERS
from benchmarks.report import table

ROUNDS, TURN_SECONDS = 3, 0.05


def error_of(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative L2 error, in units of what the dtype allows."""
    allowed = 1e-2 if expected.element_size() <= 2 else 1e-4
    actual, expected = (x.to(torch.complex128) for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30)) / allowed


def is_right(source: Any, inputs: list[torch.Tensor], actual: Any) -> bool:
    """Whether it agrees with eager or, since eager's own long sums drift, with eager in float64."""

    def agrees(expected: Any) -> bool:
        pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True)
        return all(error_of(*pair) <= 1 for pair in pairs)

    if agrees(source(*inputs)):
        return True
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    return not isinstance(source, torch.nn.Module) and agrees(source(*wide))


def measure(name: str) -> tuple[float, float]:
    """The seconds that eager and Ingot take."""
    torch.manual_seed(0)
    source: Any
    source, *inputs = LAYERS[name]()
    model = ingot.compile(source, tuple(inputs), threads=1)
    if not name.startswith("rand_") and not is_right(source, inputs, model(*inputs)):
        raise RuntimeError(f"{name} does not agree with eager")
    calls = {"eager": lambda: source(*inputs), "ingot": lambda: model(*inputs)}
    eager, ours = map(statistics.median, timing.interleave(calls, ROUNDS, TURN_SECONDS).values())
    return eager, ours


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="LAYER", help="default: all of layers.py")
    names = parser.parse_args().names or list(LAYERS)
    if unknown := [name for name in names if name not in LAYERS]:
        parser.error(f"no layer is called {unknown[0]}; choose from {', '.join(LAYERS)}")
    torch.set_num_threads(1)
    with torch.no_grad():
        times = {name: measure(name) for name in names}
    rows = [
        {
            "Layer": name,
            "Eager, ms": f"{eager * 1e3:.3g}",
            "Ingot, ms": f"{ours * 1e3:.3g}",
            "Ingot over eager": f"{ours / eager:.2f}",
        }
        for name, (eager, ours) in times.items()
    ]
    mean = statistics.geometric_mean(ours / eager for eager, ours in times.values())
    print(table(rows), f"Geometric mean: {mean:.2f}", sep="\n\n")


if __name__ == "__main__":
    main()
