"""The size algebra against brute force."""

import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ingot.ir import indexing, sizes
from ingot.ir.sizes import Symbol

N, M = Symbol("n", 1, 5), Symbol("m", 0, 4)
ROW, COLUMN = sizes.counter("row", 6), sizes.counter("column", N)
POINTS = [
    {N: n, M: m, ROW: row, COLUMN: column}
    for n, m, row in itertools.product(range(1, 6), range(5), range(6))
    for column in range(n)
]
GRID = {symbol: np.array([point[symbol] for point in POINTS]) for symbol in POINTS[0]}


def pair(size):
    """A size with its values at every point, which the algebra has no part in computing."""
    return size, GRID[size] if isinstance(size, Symbol) else np.full(len(POINTS), size)


def lift(symbolic, numeric=None):
    return lambda a, b: (symbolic(a[0], b[0]), (numeric or symbolic)(a[1], b[1]))


add, mul = lift(operator.add), lift(operator.mul)
positive = st.recursive(
    st.one_of(st.integers(1, 12), st.just(N)).map(pair),
    lambda inner: st.builds(add, inner, inner) | st.builds(mul, inner, inner),
    max_leaves=3,
)


def extend(inner):
    return st.one_of(
        st.builds(add, inner, inner),
        st.builds(lift(operator.sub), inner, inner),
        st.builds(mul, inner, positive | inner),
        st.builds(lift(operator.floordiv), inner, positive | st.integers(-4, -1).map(pair)),
        st.builds(lift(operator.mod), inner, positive),
        st.builds(lift(sizes.minimum, np.minimum), inner, inner),
        st.builds(lift(sizes.maximum, np.maximum), inner, inner),
        st.builds(
            lambda a, factor: (sizes.scaled(a[0], factor), np.floor(a[1] * factor).astype(int)),
            inner,
            st.sampled_from([0.5, 1.5, 2.0, 1 / 3]),
        ),
    )


leaves = st.one_of(st.integers(-9, 12), st.sampled_from([N, M, ROW, COLUMN])).map(pair)
formulas = st.recursive(leaves, extend, max_leaves=7)


def values(size):
    return np.broadcast_to(sizes.evaluate(size, GRID.__getitem__), len(POINTS))


@pytest.mark.slow
@settings(max_examples=1000, deadline=None)
@given(formulas)
def test_simplifying_keeps_values_and_bounds(formula):
    size, expected = formula
    assert (values(size) == expected).all()
    low, high = sizes.bounds(size)
    assert low <= expected.min()
    assert expected.max() <= high


@pytest.mark.slow
@settings(max_examples=1000, deadline=None)
@given(formulas, formulas)
def test_only_true_inequalities_are_proved(left, right):
    gap = int((right[1] - left[1]).min())
    assert not sizes.at_most(left[0] + gap + 1, right[0])


@settings(max_examples=300, deadline=None)
@given(formulas, formulas)
def test_substitution_is_composition(outer, inner):
    inside = (inner[0] % 6, inner[1] % 6)
    expected = sizes.evaluate(outer[0], {**GRID, ROW: inside[1]}.__getitem__)
    assert (values(sizes.substitute(outer[0], {ROW: inside[0]})) == expected).all()


@settings(deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.data())
def test_reshapes_agree_with_numpy_and_cancel(factors, data):
    def shape():
        order = data.draw(st.permutations(factors))
        cuts = sorted(data.draw(st.sets(st.integers(0, len(order)))) | {0, len(order)})
        return tuple(math.prod(order[a:b]) for a, b in itertools.pairwise(cuts))

    source, result = shape(), shape()
    index = indexing.reshaped(source, result)
    numbered = np.arange(math.prod(factors)).reshape(source)
    for position in np.ndindex(result):
        at = indexing.compose(index, result, position)
        assert numbered[at] == numbered.reshape(result)[position]
    back = indexing.compose(index, result, indexing.reshaped(result, source))
    assert back == indexing.axes(source)


def test_reshapes_cancel_with_dynamic_sizes():
    batch, length = Symbol("batch", 0), Symbol("length", 1, 512)
    for rows in (length, (length - 1) // 2 + 1):
        split, flat = (batch, rows, 12, 32), (batch * rows, 384)
        there, back = indexing.reshaped(split, flat), indexing.reshaped(flat, split)
        assert indexing.compose(there, flat, back) == indexing.axes(split)
        assert indexing.compose(back, split, there) == indexing.axes(flat)
        assert all(sizes.at_most(at, size - 1) for at, size in zip(there, split, strict=True))


def test_steps_bound_how_an_index_grows():
    at, width = sizes.counter("at", 60), sizes.Symbol("width", 3, 9)
    mirrored = sizes.maximum(at - 7, 7 - at)
    indices = sizes.clamp(at - 2, 0, 40), at % width, mirrored, at // 4 * 9 + at % 4, at * at
    for index in indices:
        low, high = sizes.steps(index, at)
        for size in range(3, 10):
            values = [sizes.evaluate(index, {at: x, width: size}.get) for x in range(60)]
            assert all(low <= b - a <= high for a, b in itertools.pairwise(values))
    assert [sizes.steps(x, at) for x in indices[:4]] == [(0, 1), (-8, 1), (-1, 1), (1, 6)]
