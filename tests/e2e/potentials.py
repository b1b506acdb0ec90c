"""Energies and forces of potentials as their packages ship them: `make potentials`."""

import pytest
import torch

import ingot
from benchmarks.potentials import DYNAMIC_SHAPES, POTENTIALS, force_error, molecule, potential


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
@pytest.mark.parametrize("name", POTENTIALS)
def test_a_library_takes_any_number_of_atoms(name, dtype, limit, tmp_path):
    module = potential(name, dtype)
    ingot.build(module, molecule(12, dtype), dynamic_shapes=DYNAMIC_SHAPES, out=tmp_path / "out")
    model = ingot.load(tmp_path / "out")
    for atoms in (2, 3, 20, 500):
        assert force_error(model, module, molecule(atoms, dtype)) < limit
