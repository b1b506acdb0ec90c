"""What users stored in each format version still opens. The fixtures are never made again.

version1.ingot is models.everything for 2 to 50 tokens, and version1.npz has eager's results for two
calls. version1.tar.xz has build folders of that model and of kit.Stacking, without their
libraries; the state of each after its first call; and eager's two results for the latter.

version1_int8.ingot and version1_bfloat16.ingot are an embedding, a linear layer and a convolution
for 2 to 50 tokens. version1_precisions.npz has the answers that they gave at the time.

version2.ingot has sizes from data, with a bound and without. For `x` of 1 to 1,000 rows it is

    kept = x[x[:, 0] > 0]
    return nn.Linear(4, 3)(kept).amax(0), kept[:, 1].repeat_interleave((kept[:, 0] * 3).long())

version2.npz has eager's results for three calls. The last outgrows the first limit of each size.
"""

import pickle
import subprocess

import numpy as np
import pytest

import ingot
from ingot.artifacts.file.layout import read_file
from tests.helpers.paths import FIXTURES


@pytest.fixture
def stored(tmp_path):
    subprocess.run(["tar", "-xf", FIXTURES / "version1.tar.xz"], cwd=tmp_path, check=True)
    return tmp_path


def rebuilt(folder):
    subprocess.run(["make", "libmodel.so", "ARCH_FLAGS=", "CFLAGS=-O0"], cwd=folder, check=True)
    return ingot.load(folder)


def assert_is_call(call, model):
    with np.load(FIXTURES / "version1.npz") as arrays:
        for at, output in enumerate(model(arrays[f"tokens{call}"])):
            np.testing.assert_allclose(output, arrays[f"output{call}_{at}"], 1e-4, 1e-5)


@pytest.mark.parametrize("form", ["file", "folder"])
def test_a_model_and_its_saved_state(form, stored, runtime):
    if form == "file":
        model = ingot.load(
            FIXTURES / "version1.ingot", runtime=runtime("--all", "--dtype", "float32")
        )
    else:
        model = rebuilt(stored / "everything")
    assert_is_call(0, model)
    assert_is_call(1, model)
    model.restore_state((stored / "everything.state").read_bytes())
    assert_is_call(1, model)


def test_a_folder_is_checked_and_may_then_be_overwritten(stored):
    folder = stored / "everything"
    model = rebuilt(folder)
    content = (folder / "model.ingot").read_bytes()
    (folder / "model.ingot").write_bytes(content[:-1] + bytes([content[-1] ^ 0x40]))
    for mapped in (False, True):
        with pytest.raises(ingot.FormatError, match="the weights do not match their checksum"):
            ingot.load(folder, mapped=mapped)
    for name in ("model.ingot", "libmodel.so"):
        (folder / name).write_bytes(b"")
    assert_is_call(0, model)
    assert_is_call(1, pickle.loads(pickle.dumps(model)))


def test_a_folder_and_the_saved_state_of_an_object(stored):
    model, x = rebuilt(stored / "stacking"), np.arange(3, dtype=np.float32)
    first, second = np.load(stored / "stacking.npy")
    np.testing.assert_array_equal(model(x), first)
    model.reset()
    model.restore_state((stored / "stacking.state").read_bytes())
    np.testing.assert_array_equal(model(x), second)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_narrow_weights_give_the_answers_that_they_gave(precision, runtime):
    path = FIXTURES / f"version1_{precision}.ingot"
    assert read_file(path).version == 1
    model = ingot.load(path, runtime=runtime("--all", "--dtype", "float32"))
    with np.load(FIXTURES / "version1_precisions.npz") as arrays:
        for count in (2, 7, 50):
            found = model(arrays[f"tokens{count}"])
            np.testing.assert_allclose(found, arrays[f"{precision}{count}"], 1e-5, 1e-5)


def test_a_model_with_sizes_from_data(runtime):
    path = FIXTURES / "version2.ingot"
    assert read_file(path).version == 2
    model = ingot.load(path, runtime=runtime("--all", "--dtype", "float32"))
    with np.load(FIXTURES / "version2.npz") as arrays:
        for call in range(3):
            for at, output in enumerate(model(arrays[f"x{call}"])):
                np.testing.assert_allclose(output, arrays[f"output{call}_{at}"], 1e-4, 1e-5)
    with pytest.raises(ingot.InputError):  # No row is left to take the maximum of.
        model(-np.ones((2, 4), np.float32))
