"""Interatomic potentials with random weights, as their packages ship them: `make packages`.

Each takes species and positions, and gives the energy and the forces.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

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
        features = nn.functional.one_hot(species, 4).to(positions.dtype)
        return with_forces(self.model({"pos": positions, "x": features}), positions)


POTENTIALS = {"torchani": Ani, "e3nn": Equivariant}
