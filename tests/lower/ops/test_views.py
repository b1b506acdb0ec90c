"""Views, their scatters, concatenation, padding and indexing against eager."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from ingot.errors import UnsupportedError
from tests.helpers.support import assert_matches_eager, assert_rejects

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool]
FIRST_AXIS = [{0: Dim.DYNAMIC}]


def sample(*shape, dtype=torch.float32):
    return (torch.randn(shape) * 3).to(torch.int64 if dtype is torch.bool else dtype).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_views(dtype):
    def f(x):
        return [
            x.reshape(4, -1),
            x.transpose(0, -1).reshape(-1, 6),
            x.permute(-1, 0, 1).flatten(1),
            x[0].t(),
            x[:1, :, :1].squeeze(),
            x[:1].squeeze((0, 1)).unsqueeze(-1).expand(2, -1, -1, 5),
            x.narrow(-1, -3, 2),
            x[-1, 1],
            *x.split(3, -1),
            *x.split([1, 0, 2], 1),
            *x.chunk(2, 1),
            *x.unbind(-2),
            x.unfold(-1, 2, 1),
            x.unfold(1, 2, 3),
            *(x.diagonal(offset, -1, 1) for offset in (-5, -1, 0, 2)),
            x.flip(0, -1),
            x.roll(5),
            x.roll((1, -5), (1, 2)),
            x.repeat(2, 1, 3, 2),
            x.repeat_interleave(2, 1),
            x.repeat_interleave(3),
        ]

    assert_matches_eager(f, (sample(2, 3, 4, dtype=dtype),))


def test_slices_are_clamped():
    bounds = [None, -9, -2, 0, 3, 9]
    cuts = [slice(*cut) for cut in itertools.product(bounds, bounds, (1, 2))]
    assert_matches_eager(lambda x: [x[:, cut] for cut in cuts], (sample(2, 5),))


def test_tensors_of_rank_0_and_empty_ones():
    def f(single, empty):
        index = torch.zeros((), dtype=torch.int64)
        return [
            single.flip(0),
            single.roll(1),
            single.t(),
            single.transpose(0, -1),
            single.squeeze(0),
            single.unfold(0, 1, 1),
            single.repeat(2),
            single.gather(0, index),
            single.index_select(0, index),
            single.scatter(0, index, 2.0),
            single.index_add(0, index[None], single),
            torch.stack([single, single * 2]),
            torch.cat([empty, single.expand(1, 3)]),
            F.pad(empty, (0, 0, 1, 1), value=2),
            *empty.split(2, 1),
        ]

    assert_matches_eager(f, (torch.tensor(1.5), torch.zeros(0, 3)))


def test_writes_through_views():
    def f(x, row):
        def written(view):
            copy = x.clone()
            view(copy).mul_(row[0]).add_(1)
            return copy

        views = [
            lambda y: y[1],
            lambda y: y[:, -1],
            lambda y: y[1:3, 1:],
            lambda y: y[:, 1::2],
            lambda y: y[3:1],
            lambda y: y.diagonal(1),
            lambda y: y.t()[2],
            lambda y: y.view(-1)[3:9],
            lambda y: y.split(2, 1)[1],
            lambda y: y.as_strided((2, 2), (6, 2), 1),
        ]
        return [*map(written, views), x.select_scatter(row, 0, -2)]

    assert_matches_eager(f, (sample(4, 5), sample(5)))


def test_as_strided_follows_eager_strides():
    def f(x):
        y = x * 2
        return [
            y.as_strided((3, 3), (1, 2)),
            y.t().as_strided((2, 3), (4, 1), 2),
            y[1:].as_strided((2, 2), (5, 0)),
            (x.t() + 1).as_strided((4, 2), (3, 1), 1),
            y.as_strided_scatter(x[:2, :2], (2, 2), (1, 7), 3),
        ]

    assert_matches_eager(f, (sample(4, 5),))


def test_cat_and_stack_promote():
    def f(x, counts):
        return torch.cat([x, counts, x[:, :0]], -1), torch.stack([x, counts], -2)

    assert_matches_eager(f, (sample(2, 3, dtype=torch.float16), sample(2, 3, dtype=torch.int32)))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding(mode):
    def f(x):
        return [
            F.pad(x[0, 0], (2, 3), mode),
            F.pad(x[0], (1, 0, 2, 2), mode),
            F.pad(x[0], (-1, 2, 1, -2), mode),
            F.pad(x, (1, 2, 0, 1, 2, 1), mode),
        ]

    assert_matches_eager(f, (sample(1, 2, 3, 4, 5),))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reading_by_index(dtype):
    def f(x, index, rows):
        return [
            F.embedding(index, x[0]),
            F.embedding(index[0, 0], x[0]),
            x.index_select(-1, rows),
            x.index_select(0, rows.int()),
            x[0].gather(1, index),
            x[0].gather(0, index),
            x.take(index - 1),
            x[index],
            x[:, index - 3],
            x[rows, :, rows[:, None]],
            x[:, rows, rows],
            x[..., rows[:1]],
        ]

    inputs = sample(3, 4, 5, dtype=dtype), torch.randint(3, (2, 3)), torch.tensor([2, 0])
    assert_matches_eager(f, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_writing_by_index(dtype):
    def f(x, update, index, rows):
        reductions = ["sum", "prod", "amax", "amin"] + ["mean"] * (dtype is not torch.bool)
        mask = x.float() > 0
        return [
            x.scatter(0, rows[:, None], update),
            x.scatter(1, index, 1),
            x.scatter_add(1, index, update),
            *(
                x.scatter_reduce(1, index, update, reduction, include_self=include_self)
                for reduction in reductions
                for include_self in (True, False)
            ),
            x.index_add(0, rows, update[:2]),
            x.index_copy(1, rows, update[:, :2]),
            x.index_fill(1, rows - 3, 1),
            x.index_put((rows,), update[0]),
            x.index_put((index, index - 2), update[0, 0], accumulate=True),
            x.index_put((mask,), update[0, 0]),
            x.index_put((mask[:, 0],), update[:1], accumulate=True),
        ]

    x, update = (sample(3, 4).round().to(dtype) for _ in range(2))
    assert_matches_eager(f, (x, update, torch.tensor([[0, 2, 0], [1, 1, 1]]), torch.tensor([2, 0])))


def test_views_of_dynamic_sizes():
    def f(x):
        n = x.shape[0]
        return [
            x[1:],
            x[-1],
            x[::2],
            x[: n // 2],
            x.t().reshape(-1),
            x.flip(0),
            x.roll(2, 0),
            x.repeat(2, 1),
            x.unfold(0, 2, 2),
            torch.cat([x, x * 2]),
            x[torch.arange(n) // 2],
            x.slice_scatter(x[1:] * 2, 0, 1),
            x.select_scatter(x[0], 0, n - 1),
            *(F.pad(x.t(), (1, 1), mode) for mode in ("constant", "reflect", "circular")),
            F.pad(x.t(), (n, 0), "replicate"),
        ]

    others = [(sample(n, 3),) for n in (4, 5, 11)]
    assert_matches_eager(f, (sample(8, 3),), dynamic_shapes=FIRST_AXIS, other_inputs=others)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[1],
        lambda x: x.unfold(0, 2, 1),
        lambda x: F.pad(x[None], (1, 0), "reflect"),
    ],
)
def test_a_size_that_the_view_cannot_serve_is_refused(f):
    assert_rejects(f, (sample(5),), (sample(1),), dynamic_shapes=FIRST_AXIS)


def test_as_strided_of_memory_with_gaps_is_refused():
    with pytest.raises(UnsupportedError, match="not dense"):
        assert_matches_eager(lambda x: x.as_strided((2,), (1,)), (sample(8)[::2],))
