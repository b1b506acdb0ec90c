"""The energy and the forces of a small learned potential, for any number of atoms, in Fortran.

python examples/forces.py out
gfortran out/potential.f90 examples/forces.f90 out/libpotential.a -pthread -o forces
./forces out/potential.ingot 12
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import ingot

CUTOFF = 4.0


class Potential(nn.Module):
    """Each atom's energy is a network's function of the distances to its neighbours."""

    def __init__(self) -> None:
        super().__init__()
        self.centres = nn.Buffer(torch.linspace(0.5, CUTOFF, 8))
        self.network = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 1))

    def energy(self, positions: Tensor) -> Tensor:
        squares = (positions[:, None] - positions).square().sum(-1)
        # An atom is put out of its own reach, which also keeps the root's slope finite.
        distances = (squares + CUTOFF**2 * torch.eye(positions.shape[0])).sqrt()
        fading = torch.cos(distances.clamp(max=CUTOFF) * (torch.pi / CUTOFF)) + 1
        shells = torch.exp(-(distances[..., None] - self.centres).square()) * fading[..., None]
        total: Tensor = self.network(shells.sum(1)).sum()
        return total

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            energy = self.energy(positions)
            (slope,) = torch.autograd.grad(energy, positions)
        return energy.detach(), -slope


def build(out: Path) -> Potential:
    torch.manual_seed(0)
    potential = Potential().double().eval()
    example = (torch.randn(5, 3, dtype=torch.float64),)
    atoms = ({0: torch.export.Dim("atoms", min=1, max=4096)},)
    ingot.build(potential, example, dynamic_shapes=atoms, out=out, name="potential")
    return potential


if __name__ == "__main__":
    build(Path(sys.argv[1]))
