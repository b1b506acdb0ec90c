"""What a cascade of detectors does with the boxes that it has found."""

import pytest
import torch

import ingot


def in_batches(scores):
    kept, found = scores[scores > 0], []
    for start in range(0, len(kept), 3):
        batch = kept[start : start + 3]
        found.append((batch * 2, batch[:, None] + torch.arange(2)))
    return tuple(torch.cat(column) for column in zip(*found))  # noqa: B905


def test_a_growing_list_is_transposed():
    model = ingot.compile(in_batches, (torch.randn(9),))
    for count in (1, 3, 7, 9):
        scores = count - torch.arange(9.0)
        torch.testing.assert_close(model(scores), in_batches(scores))
    with pytest.raises(ingot.InputError):
        model(-torch.ones(9))


def crops(row, boxes):
    starts, stops = boxes[boxes[:, 1] > boxes[:, 0]].unbind(1)
    total = torch.zeros(())
    for at in range(len(starts)):
        total = total + row[starts[at] : stops[at]].sum()
    return total


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_elements_of_tensors_bound_a_slice(dtype):
    row = torch.randn(9)
    model = ingot.compile(crops, (row, torch.tensor([[0, 2], [3, 3], [1, 7]], dtype=dtype)))
    for given in ([[0, 9], [4, 20], [5, 1]], [[-3, -1], [2, 3], [-20, 4]], [[1, 1]] * 3):
        boxes = torch.tensor(given, dtype=dtype)
        torch.testing.assert_close(model(row, boxes), crops(row, boxes))
