"""A training step's results reuse memory, but never memory that someone still holds."""

import pytest
import torch

from ingot._jit.layouts import TensorLayout
from ingot._jit.recycling import Recycler
from tests.helpers.jit import DOORS
from tests.helpers.support import assert_same

LARGE = TensorLayout((512, 512), (512, 1), torch.float32, torch.device("cpu"))

HOLDERS = {
    "itself": lambda x: x,
    "a view": lambda x: x[3],
    "a detached alias": lambda x: x.detach(),
    "its storage": lambda x: x.untyped_storage(),
    "an array": lambda x: x.numpy(),
    "a capsule": torch.utils.dlpack.to_dlpack,
}


def test_memory_that_was_let_go_is_used_again():
    make = Recycler().maker(0, LARGE)
    address = make().fill_(7).data_ptr()
    other = torch.zeros(512, 512)  # It would take that memory, had it been freed.
    again = make()
    assert again.data_ptr() == address != other.data_ptr()
    assert (again._version, again._base, again[5, 5].item()) == (0, None, 7)


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_that_is_held_is_left_alone(hold):
    make = Recycler().maker(0, LARGE)
    first = make()
    address, _held = first.data_ptr(), hold(first)
    del first
    assert make().data_ptr() != address


def test_memory_that_was_shared_or_resized_is_given_up():
    make = Recycler().maker(0, LARGE)
    make().share_memory_()
    assert not make().is_shared()
    make().untyped_storage().resize_(0)
    assert make().untyped_storage().nbytes() == 4 * 512 * 512


def test_what_is_kept_has_a_limit():
    recycler, huge = Recycler(), TensorLayout((40 << 20,), (1,), torch.float32, LARGE.device)
    for result in range(3):
        recycler.maker(result, huge)()
    assert list(recycler._spares) == [0]


@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
def test_steps_that_overlap_keep_their_own_activations(door):
    def function(x, weight):
        return ((x @ weight).tanh() @ weight).sin()

    def gradients(run):
        torch.manual_seed(0)
        weight, found = (torch.randn(256, 256) / 16).requires_grad_(), []
        for _ in range(3):
            batches = [torch.randn(600, 256, requires_grad=True) for _ in range(3)]
            results = [run(x, weight) for x in batches]
            found += [
                torch.autograd.grad(y.mean(), x) for x, y in zip(batches, results, strict=True)
            ]
        return found

    assert_same(gradients(door(function)), gradients(function))
