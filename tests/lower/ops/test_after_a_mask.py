"""Operators that ask questions about a size from data, which may be 0 or 1."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from ingot.errors import InputError, UnsupportedError
from tests.helpers.support import Interpreted, assert_same, backends, import_source

torch.manual_seed(0)
ROWS, QUERIES, FILTERS = torch.randn(9, 8), torch.randn(1, 3, 8), torch.randn(4, 8, 3)
ATTENTION = nn.MultiheadAttention(8, 2).eval()
ENCODER = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()


def sequence(x):
    return x.T[None]


def images(x):
    return x.view(x.shape[0], 2, 2, 2)


def labels(x):
    return x[:, :3].argmax(1)


def attention(x):
    heads = x.view(1, x.shape[0], 2, 4).transpose(1, 2)
    return (
        functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
        functional.scaled_dot_product_attention(QUERIES[None], x[None, None], x[None, None]),
    )


def layers(x):
    return ATTENTION(x, x, x), ENCODER(x[None])


def norms(x):
    return (
        functional.batch_norm(x, ROWS[0], ROWS[1].abs()),
        functional.group_norm(x, 2),
        functional.instance_norm(images(x)),
    )


def resizing(x):
    return (
        functional.interpolate(images(x), scale_factor=2),
        functional.interpolate(images(x), (3, 5), mode="bilinear"),
        functional.adaptive_avg_pool1d(sequence(x), 1),
    )


def along_the_rows(x):
    return x.logsumexp(0), x.cummax(0).values, x.roll(1, 0), x.diff(dim=0), (x > 0).diff(2, 0)


def losses(x):
    return (
        functional.cross_entropy(x, labels(x)),
        functional.mse_loss(x[x[:, 0] > 0], x.sin()[x[:, 0] > 0]),
        x.take_along_dim(labels(x)[:, None] - 1, 1),
    )


def messages(x):
    targets = labels(x)[:, None].expand_as(x)
    peaks = x.new_zeros(3, 8).scatter_reduce_(0, targets, x, "amax", include_self=False)
    return x.new_zeros(3, 8).index_add_(0, labels(x), (x - peaks[labels(x)]).exp())


def needs_a_row(x):
    return (
        *(x.max(0).values, x.argmax(), functional.one_hot(labels(x))),
        functional.interpolate(QUERIES, x.shape[0]),
        functional.max_pool1d(sequence(x), x.shape[0]),
        functional.avg_pool1d(sequence(x), x.shape[0]),
    )


def needs_two_rows(x):
    return (
        functional.batch_norm(x, None, None, training=True),
        functional.max_pool1d(sequence(x), 2),
    )


def assert_follows_eager(function, is_compiled=False):
    """Compares at several numbers of rows, where an error of eager's must be one too."""

    def selected(x, mask):
        return function(x[mask])

    masks = [torch.arange(9).roll(4) < count for count in (5, 0, 1, 2, 3, 9)]
    captured = import_source(selected, (ROWS, masks[0]))
    for model in backends(captured).values() if is_compiled else [Interpreted(captured)]:
        for mask in masks:
            try:
                with torch.no_grad():
                    expected = selected(ROWS, mask)
            except (RuntimeError, IndexError, ValueError):
                with pytest.raises(InputError):
                    model(ROWS, mask)
            else:
                assert_same(model(ROWS, mask), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        *(attention, resizing, along_the_rows, losses, needs_a_row),
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (layers, norms, messages, needs_two_rows)
        ),
    ],
)
def test_it_agrees_with_eager_at_every_size(function):
    assert_follows_eager(function)


def test_a_convolution_may_be_left_too_few_steps():
    assert_follows_eager(lambda x: functional.conv1d(sequence(x), FILTERS), is_compiled=True)


def test_either_piece_may_hold_the_only_element():
    def first_or_default(x):
        first = x[:1]
        return torch.cat([first * 2, ROWS[: 1 - first.shape[0]]])

    assert_follows_eager(first_or_default, is_compiled=True)


@pytest.mark.parametrize(
    "function", [lambda x: x.chunk(2), lambda x: torch.cross(x[:, :3], x[:, 3:6])]
)
def test_a_question_with_two_good_answers_is_refused(function):
    with pytest.raises(UnsupportedError, match="depend on the values"):
        import_source(lambda x: function(x[x[:, 0] > 0]), (ROWS,))
