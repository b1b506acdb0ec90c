"""Loops that are rearranged for threads, caches and pipelines."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import ingot
from ingot.errors import InputError
from tests.helpers.sweeps import sampled
from tests.helpers.threads import EXACT, OnAnyThreads, noise

DTYPES = [torch.float32, torch.int8, torch.float64, torch.int16, torch.int64, torch.bool]


def elements(*shape, dtype, seed=0):
    x = noise(*shape, seed=seed)
    return x > 0 if dtype is torch.bool else (x * 40).long().to(dtype)


@pytest.mark.parametrize("dtype", sampled(DTYPES, 3), ids=str)
def test_updates_of_one_element_keep_their_order(dtype):
    def scatter(x, rows, updates):
        spread = rows[:, None].expand_as(updates)
        skewed = (spread + torch.arange(x.shape[1])) % x.shape[0]
        return {
            "added": x.index_add(0, rows, updates),
            "from the end": x.index_put((rows - x.shape[0],), updates, accumulate=True),
            "last wins": x.scatter(0, spread, updates),
            "skewed": x.scatter_add(0, skewed, updates),
            "largest": x.scatter_reduce(0, spread, updates, "amax", include_self=False),
            "columns": x.T.contiguous().index_add(1, rows, updates.T),
        }

    def inputs(rows, count, width):
        chosen = noise(count).mul(rows).long() % rows
        return elements(rows, width, dtype=dtype), chosen, elements(count, width, dtype=dtype)

    count, width = Dim("count", max=5000), Dim("width", max=5000)
    shapes = [{0: Dim("rows", max=5000), 1: width}, {0: count}, {0: count, 1: width}]
    others = inputs(2, 3000, 33), inputs(1000, 2, 3), inputs(5, 50, 2001)
    model = OnAnyThreads(scatter, inputs(37, 2000, 67), shapes)
    model.assert_matches_eager(*others, **EXACT)


def test_an_index_outside_the_rows_of_every_thread_is_an_error():
    x, rows, updates = torch.zeros(37, 64), torch.arange(3000) % 37, noise(3000, 64).float()
    model = OnAnyThreads(
        lambda *given: {"y": given[0].index_add(0, *given[1:])}, (x, rows, updates)
    )
    model.assert_matches_eager(**EXACT)
    for bad in (37, -1, 2**62, -(2**63)):
        for each in (*model.models["compiled"], *model.models["executor"]):
            with pytest.raises(InputError):
                each(x, rows.index_fill(0, torch.tensor(2000), bad), updates)


@pytest.mark.parametrize("dtype", sampled(DTYPES, 3), ids=str)
def test_transposes_with_partial_tiles(dtype):
    def transpose(x, y):
        return {
            "plain": x.mT.contiguous(),
            "beside another": torch.where(y > 0, x.mT, y),
            "widened": y.double() + x.mT,
            "reversed axes": x.permute(2, 1, 0).contiguous(),
            "flipped": x.flip(1).mT.contiguous(),
            "joined": torch.cat([y, x.mT], 2),
            "padded": functional.pad(x.mT, (1, 2, 3, 1)).contiguous(),
        }

    def inputs(batch, rows, columns):
        shapes = (batch, rows, columns), (batch, columns, rows)
        return tuple(elements(*x, dtype=dtype, seed=at) for at, x in enumerate(shapes))

    OnAnyThreads(transpose, inputs(9, 131, 77)).assert_matches_eager(**EXACT)
    batch, rows, columns = (Dim(name, max=1000) for name in ("batch", "rows", "columns"))
    shapes = [{0: batch, 1: rows, 2: columns}, {0: batch, 1: columns, 2: rows}]
    others = inputs(2, 2, 3), inputs(2, 64, 128), inputs(65, 65, 63), inputs(3, 1000, 7)
    OnAnyThreads(transpose, inputs(5, 9, 11), shapes).assert_matches_eager(*others, **EXACT)


@pytest.mark.parametrize("width", [128, 139])
def test_a_pass_over_a_row_that_is_cut_before_long_functions(width, tmp_path):
    def activations(x, y):
        normal = functional.layer_norm(x + y, (width,), y[0], y[1])
        gated = torch.where(normal > y, functional.mish(normal), y.half().float())
        return {"normal": normal, "gated": gated, "total": functional.gelu(gated).sum(1)}

    inputs = noise(9, width).float(), noise(9, width, seed=1).float()
    OnAnyThreads(activations, inputs).assert_matches_eager()
    ingot.compile(activations, inputs, dump=tmp_path)
    assert "_row = scratch(" in next(tmp_path.glob("*-loops.txt")).read_text()
