"""Writes the kinds of table that csrc/text/tables.h reads."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ingot.ir.dtypes import Array

NONE = 2**32 - 1
_WORD = np.dtype("<u4")
_DIRECT_CHARS = 128


def number(value: int) -> bytes:
    return value.to_bytes(8, "little")


def array(items: Array) -> bytes:
    return number(len(items)) + items.tobytes() + bytes(-items.nbytes % 8)


def words(values: ArrayLike) -> bytes:
    return array(np.asarray(values, _WORD))


def text(value: bytes) -> bytes:
    return array(np.frombuffer(value, np.uint8))


def strings(values: Sequence[bytes]) -> bytes:
    return text(b"".join(values)) + _bounds(map(len, values), 0)


def _bounds(lengths: Iterable[int], first: int) -> bytes:
    return words(list(itertools.accumulate(lengths, initial=first)))


def char_table(values: Array) -> bytes:
    """`values` has a number for each code point."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    starts = np.union1d(np.arange(_DIRECT_CHARS + 1), changes)
    return words(starts) + words(values[starts])


def trie(values: Mapping[bytes, int]) -> bytes:
    children = {b"": 0}
    for key in values:
        added = 0
        while key not in children:
            children[key], key, added = added, key[:-1], 1
        children[key] += added
    nodes = sorted(sorted(children), key=len)
    labels = b"\0" + bytes(node[-1] for node in nodes[1:])
    ranges = _bounds(map(children.__getitem__, nodes), 1)
    return text(labels) + ranges + words([values.get(node, NONE) for node in nodes])


def pair_table(values: Mapping[tuple[int, int], int]) -> bytes:
    slots = [(0, 0, NONE)] * (2 * len(values) + 1)
    for (left, right), value in values.items():
        at = (((left * 0x9E3779B1 ^ right) * 0x85EBCA6B) & NONE) * len(slots) >> 32
        while slots[at][2] != NONE:
            at = (at + 1) % len(slots)
        slots[at] = left, right, value
    return array(np.array(slots, _WORD))
