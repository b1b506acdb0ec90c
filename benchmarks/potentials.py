"""Times energies and forces of two packages' potentials: `make potentials`."""

import argparse
import copy
import functools
import statistics
import time
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.export import Dim

import ingot
from benchmarks import machine, timing
from benchmarks.measure import TOLERANCE
from benchmarks.report import table

ATOMS = Dim("atoms", min=2, max=500)
DYNAMIC_SHAPES = {0: ATOMS}, {0: ATOMS}
_SPACING = 2.15
"""In ångströms, for the density of atoms in water."""


def molecule(atoms: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Four species, near the points of a cubic lattice."""
    side = torch.arange(int(atoms ** (1 / 3)) + 1)
    lattice = torch.cartesian_prod(side, side, side)[:atoms] * _SPACING
    return torch.randint(4, (atoms,)), (lattice + torch.rand(atoms, 3) - 0.5).to(dtype)


def with_forces(energy: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    slope = torch.autograd.grad([energy.sum()], [positions])[0]
    assert slope is not None
    return energy.detach(), -slope


class Ani(nn.Module):
    def __init__(self) -> None:
        from torchani.arch import simple_ani

        super().__init__()
        symbols = ("H", "C", "N", "O")
        self.model = simple_ani(symbols, "wb97x-631gd", repulsion=False, periodic_table_index=False)

    def forward(self, species: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.detach().requires_grad_()
        return with_forces(self.model((species[None], positions[None])).energies, positions)


class Equivariant(nn.Module):
    def __init__(self) -> None:
        from e3nn.nn.models.gate_points_2101 import Network

        super().__init__()
        self.model: Any = Network(
            irreps_in="4x0e",
            irreps_hidden="16x0e + 8x1o + 4x2e",
            irreps_out="0e",
            irreps_node_attr=None,
            irreps_edge_attr="0e + 1o + 2e",
            layers=2,
            max_radius=4.0,
            number_of_basis=8,
            radial_layers=1,
            radial_neurons=32,
            num_neighbors=20,
            num_nodes=20,
        )

    def forward(self, species: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.detach().requires_grad_()
        return with_forces(self.model(_graph(species, positions)), positions)


def _graph(species: Tensor, positions: Tensor) -> dict[str, Tensor]:
    return {"pos": positions, "x": nn.functional.one_hot(species, 4).to(positions.dtype)}


POTENTIALS = {"torchani": Ani, "e3nn": Equivariant}


def potential(name: str, dtype: torch.dtype) -> nn.Module:
    """Its weights are random, and need no gradients."""
    torch.manual_seed(0)
    return POTENTIALS[name]().to(dtype).eval().requires_grad_(False)


def force_error(compiled: Any, module: nn.Module, inputs: tuple[Tensor, Tensor]) -> float:
    """Above 25 points, eager's `cdist` puts some apart from themselves, which e3nn makes edges."""
    exact = functools.partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist")
    with mock.patch.object(torch, "cdist", exact):
        expected = module(*inputs)
    pairs = zip(compiled(*inputs), expected, strict=True)
    return max(float((x - y).norm() / y.norm()) for x, y in pairs)


def scripted(module: nn.Module, inputs: tuple[Tensor, Tensor]) -> nn.Module:
    """e3nn's network cannot be scripted, so it is traced for these inputs."""
    twin: Any = copy.deepcopy(module)
    if isinstance(twin, Equivariant):
        twin.model = torch.jit.trace(twin.model, (_graph(*inputs),), check_trace=False)
    else:
        twin.model = torch.jit.script(twin.model)
    return twin


def measure(name: str, dtype: torch.dtype, rounds: int) -> list[dict[str, str]]:
    module, start = potential(name, dtype), time.perf_counter()
    compiled = ingot.compile(module, molecule(12, dtype), dynamic_shapes=DYNAMIC_SHAPES)
    seconds, rows = time.perf_counter() - start, []
    for atoms in (20, 500):
        inputs = molecule(atoms, dtype)
        runners = {"eager": module, "TorchScript": scripted(module, inputs), "Ingot": compiled}
        if not (error := force_error(compiled, module, inputs)) < TOLERANCE:
            raise RuntimeError(f"{name} has a relative error of {error:.1e}")
        calls = {k: functools.partial(run, *inputs) for k, run in runners.items()}
        for call in [*calls.values()] * 4:  # TorchScript optimizes after a few calls.
            call()
        times = {k: 1e3 * statistics.median(x) for k, x in timing.interleave(calls, rounds).items()}
        *peers, ours = times.values()
        row = {"Potential": name, "dtype": str(dtype).removeprefix("torch."), "Atoms": str(atoms)}
        row |= {k: f"{x:.3g}" for k, x in times.items()}
        rows.append(row | {"Speed-up": f"{min(peers) / ours:.2f}x", "Build, s": f"{seconds:.0f}"})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.potentials", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=POTENTIALS, default=list(POTENTIALS))
    parser.add_argument("--rounds", type=int, default=5)
    options, dtypes = parser.parse_args(), (torch.float32, torch.float64)
    torch.set_num_threads(machine.cores())
    print(
        table(
            [x for name in options.only for y in dtypes for x in measure(name, y, options.rounds)]
        )
    )


if __name__ == "__main__":
    main()
