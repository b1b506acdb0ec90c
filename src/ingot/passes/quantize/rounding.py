"""Rounds matrices of weights to integers. Each has a row for each output."""

from typing import NamedTuple

import numpy as np

from ingot.ir.dtypes import Array, DType, convert
from ingot.ir.hot.quantized import NIBBLE_BIAS

LARGEST_BYTE = 127
LARGEST_NIBBLE = 15
_SPANS = (14.5, 15.0, 15.5, 16.0, 16.5, 17.5)
"""The numbers of steps over which a group's range is tried. Beyond 15, its ends are clipped."""
_DAMPING = 0.02
"""The share of the inputs' mean square that is taken for noise, so that a few samples suffice."""
_BLOCK = 64


def to_bytes(rows: Array, fits_pairs: bool = False) -> tuple[Array, Array]:
    """Gives symmetric int8, and the scale of each row."""
    peaks = np.maximum(rows.max(-1), -rows.min(-1))
    if fits_pairs:
        peaks = np.maximum(peaks, np.abs(rows[:, ::2] + rows[:, 1::2]).max(-1))
    scales = (peaks / LARGEST_BYTE).astype(np.float32)
    steps = rows / np.where(scales > 0, scales, 1)[:, None]
    np.rint(steps, out=steps)
    return steps.clip(-LARGEST_BYTE, LARGEST_BYTE, out=steps).astype(np.int8), scales


class Nibbles(NamedTuple):
    """Weights that are `(steps - 8) * scales + middles`, as [rows, groups, inputs]."""

    steps: Array
    scales: Array
    middles: Array
    """Both are float32 that a bfloat16 holds, with a last axis of 1."""

    def widened(self) -> Array:
        values = (self.steps - np.float32(NIBBLE_BIAS)) * self.scales + self.middles
        return np.reshape(values, (len(values), -1))


def to_nibbles(rows: Array, group: int, importance: Array) -> Nibbles:
    """Rounds to the nearest, on the grid that loses least. `importance` weighs each input."""
    padding = -rows.shape[1] % group
    groups = np.pad(rows, ((0, 0), (0, padding)), mode="edge").reshape(len(rows), -1, group)
    shares = np.pad(importance + _DAMPING * importance.mean() + 1e-30, (0, padding))
    shares = shares.reshape(-1, group)
    shares = (shares / shares.sum(-1, keepdims=True)).astype(np.float32)

    def mean(*factors: Array) -> Array:
        subscripts = ",".join(["gi", *["rgi"] * len(factors)])
        return np.asarray(np.einsum(f"{subscripts}->rg", shares, *factors)[..., None])

    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    centre, width = (low + high) / 2, np.maximum(high - low, 1e-30)
    unit = (groups - centre) / width
    level = mean(unit)
    scales, middles, best = width / LARGEST_NIBBLE, centre, np.full_like(width, -1)
    for span in _SPANS:
        steps = np.floor(unit * np.float32(span) + NIBBLE_BIAS).clip(0, LARGEST_NIBBLE)
        # A least-squares line through the steps: the more it explains, the less is lost.
        middle_step = mean(steps)
        covariance = mean(steps, unit) - middle_step * level
        slope = covariance / np.maximum(mean(steps, steps) - middle_step**2, 1e-3)
        wins = (explained := slope * covariance) > best
        best, scales = np.maximum(best, explained), np.where(wins, slope * width, scales)
        fitted = centre + (level + slope * (NIBBLE_BIAS - middle_step)) * width
        middles = np.where(wins, fitted, middles)
    scales, middles = _as_bfloat16(np.maximum(scales, 1e-30)), _as_bfloat16(middles)
    return Nibbles(_nearest(groups, scales, middles).astype(np.uint8), scales, middles)


def compensated(rows: Array, grid: Nibbles, products: Array) -> Nibbles:
    """Rounds one input at a time, and has the later ones make up for its error, as GPTQ does.

    `products` is the mean of x xᵀ over the inputs. The most important go first.
    """
    depth, group = rows.shape[1], grid.steps.shape[-1]
    order = np.argsort(-products.diagonal(), kind="stable")
    damped = products[np.ix_(order, order)].astype(np.float64)
    damped[np.diag_indices(depth)] += _DAMPING * products.diagonal().mean() + 1e-30
    # With damped = U D Uᵀ, input i takes U[j, i] of each earlier input's error.
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    shares = np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)
    weights, errors = rows.T[order], np.empty((depth, len(rows)), np.float32)
    scales, middles = (np.ascontiguousarray(x[..., 0].T) for x in (grid.scales, grid.middles))
    steps = np.ascontiguousarray(grid.steps.reshape(len(rows), -1).T)
    for start in range(0, depth, _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = weights[block] + shares[block, :start] @ errors[:start]
        for at, target in enumerate(targets, start):
            scale, middle = scales[order[at] // group], middles[order[at] // group]
            nearest = _nearest(target + shares[at, start:at] @ errors[start:at], scale, middle)
            steps[order[at]] = nearest
            errors[at] = weights[at] - ((nearest - NIBBLE_BIAS) * scale + middle)
    return grid._replace(steps=steps.T.reshape(grid.steps.shape))


def _nearest(values: Array, scales: Array, middles: Array) -> Array:
    steps = np.rint((values - middles) / scales) + NIBBLE_BIAS
    return np.asarray(np.minimum(np.maximum(steps, 0), LARGEST_NIBBLE))


def _as_bfloat16(values: Array) -> Array:
    halves = convert(values.astype(np.float32), DType.float32, DType.bfloat16)
    return convert(halves, DType.bfloat16, DType.float32)
