"""Makes inputs of other sizes from an example, by repeating or cutting it along dynamic axes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ingot.ir import sizes
from ingot.ir.plan import Procedure
from ingot.ir.program import Signature
from ingot.ir.sizes import Symbol
from ingot.tools.subject import sizes_of
from ingot.tools.work import with_data_sizes

_LARGEST = 4096
"""A size is tried up to this, or up to a few times the example's."""
_MOST_ELEMENTS = 1 << 23
_NEAREST = 64
"""How far a size may move to meet the model's conditions."""


def other_sizes(procedure: Procedure, example: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yields inputs with all sizes lowest, just above that, and odd; then with each highest."""
    signature = procedure.signature
    start = sizes_of(signature, example)
    # Each odd size exceeds the widest vector, and moves by a different amount.
    odd = {symbol: (start[symbol] + 16 + 2 * number) | 1 for number, symbol in enumerate(start)}
    wanted = [
        {symbol: symbol.low for symbol in start},
        {symbol: symbol.low + 1 for symbol in start},
        odd,
        *({**start, symbol: max(_LARGEST, 4 * value)} for symbol, value in start.items()),
    ]
    budget = max(_MOST_ELEMENTS, 4 * _elements(procedure, start))
    tried = [start]
    for each in wanted:
        known = {symbol: min(value, symbol.high) for symbol, value in each.items()}
        while _elements(procedure, known) > budget:
            known = {symbol: (value + start[symbol]) // 2 for symbol, value in known.items()}
        allowed = _nearest_allowed(signature, known)
        if allowed is not None and allowed not in tried:
            tried.append(allowed)
            shapes = (
                [sizes.value_at(x, allowed) for x in port.type.shape] for port in procedure.ports
            )
            yield list(map(_resized, example, shapes))


def _elements(procedure: Procedure, known: Mapping[Symbol, int]) -> int:
    """The number of elements in the largest tensor."""
    buffers = (buffer for call in procedure.calls for buffer in call.writes)
    known = with_data_sizes(procedure, known)
    return max(
        (sizes.value_at(x.type.numel, known) for x in (*procedure.ports, *buffers)), default=0
    )


def _nearest_allowed(signature: Signature, known: dict[Symbol, int]) -> dict[Symbol, int] | None:
    """Moves one size, or all together, as little as it takes to meet the model's conditions."""
    steps = sorted(range(-_NEAREST, _NEAREST + 1), key=abs)
    for step, moved in itertools.product(steps, (*([x] for x in known), list(known))):
        near = known | {symbol: known[symbol] + step for symbol in moved}
        in_range = all(symbol.low <= value <= symbol.high for symbol, value in near.items())
        if in_range and all(sizes.value_at(x.margin, near) >= 0 for x in signature.conditions):
            return near
    return None


def _resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeats or cuts a tensor. Only its own elements are known to be valid indices or masks."""
    for axis, (size, wanted) in enumerate(zip(tensor.shape, shape, strict=False)):
        if size != wanted and size == 0:
            return tensor.new_zeros(shape[: tensor.ndim])
        if size != wanted:
            tensor = tensor.index_select(axis, torch.arange(wanted) % size)
    return tensor
