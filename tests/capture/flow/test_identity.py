"""A trace has its own objects for merged values and growing lists. The model must not notice."""

import collections
import contextlib
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import ingot
from tests.capture.flow.test_python_meaning import agrees
from tests.helpers.support import Interpreted, assert_same, import_source

CALLS = [torch.tensor(x) for x in ([-1.0, -2, -3], [1.0, 2, 3], [3.0, -1, 0.1], [-1.0, 0.5, 2])]


class Track:
    def __init__(self, score):
        self.score = score


def chosen(ask, kind=Track):
    def program(x):
        first, second = kind([x[0]]), kind([x[1]])
        best = first if x[0] > 0 else second
        return x + 1 if ask(best, first) else x

    return program


def positives(x):
    found = [x[0] * 0]
    for value in x:
        if value > 0:
            found.append(value)
    return found


def doubled_if(test):
    return lambda x: x * 2 if test(x) else x


def is_size(value):
    return isinstance(value["size"], int)


def matched(x):
    match x[0].item() > 0:
        case True:
            return x * 2
    return x


def seen_before(x):
    seen = False
    if x[0] < 0:
        seen = x[1] < 0
    before = seen
    seen |= x[2] > 0
    return x * 2 if seen and not before else x


def scanned_backward(x):
    if x[0] < 0:
        return x
    for at, value in enumerate(reversed(x)):
        x[at] = value
    return x


def over_a_dict(kind):
    def program(x):
        table = kind(mask=x, a=x[0], b=x[1], c=x[2])
        del table["mask"]
        for key in table:
            if table[key] > 0:
                table[key] = table[key] * 2
        return torch.stack(list(table.values()))

    return program


def from_a_changed_array(x):
    if x[0] < 0:
        return x
    made = torch.tensor(weights := np.ones(3))
    weights *= 2
    return x * made.sum().item()


def counted_on_a_function(x):
    def hit():
        hit.count += 1

    hit.count = 0
    if x[0] < 0:
        hit()
    return x * hit.count


def has_pair(x):
    seen = [(9, 9)]
    for pair in itertools.pairwise(x.long().tolist()):
        if pair[0] >= 0:
            seen.append(pair)
    return (1, 2) in seen


def others(x):
    tracks = [Track(value) for value in x]
    best = max(tracks, key=lambda track: track.score)
    return sum(track.score for track in tracks if track is not best)


RIGHT = {
    "is": chosen(lambda a, b: a is b),
    "is on lists": chosen(lambda a, b: a is b, list),
    "is on tuples": chosen(lambda a, b: a is b, tuple),
    "in": chosen(lambda a, b: a in [b]),
    "hash": chosen(lambda a, b: a in {b}),
    "id": chosen(lambda a, b: id(a) == id(b), torch.stack),
    "a list's class": doubled_if(lambda x: (lambda found: found.__class__ is list)(positives(x))),
    "isinstance": doubled_if(lambda x: x[0] > 0 and is_size({"size": int(x.argmax())})),
    "is True": doubled_if(lambda x: (x[0] > 0).item() is True),
    "in a list": doubled_if(lambda x: 0.1 in positives(x)),
    "a pair in a list": doubled_if(has_pair),
    "a chain": doubled_if(lambda x: x[0] > 0 and ~(0 < x[1] < 5)),
    "divmod": lambda x: x * divmod(7, abs(int(x[0])) + 1)[0] if x[1] > 0 else x,
    "dict": over_a_dict(dict),
    "OrderedDict": over_a_dict(collections.OrderedDict),
} | {
    x.__name__: x
    for x in (
        *(matched, seen_before, scanned_backward, from_a_changed_array),
        *(counted_on_a_function, others),
    )
}


@pytest.mark.parametrize("name", RIGHT)
def test_it_agrees_with_eager(name):
    agrees(RIGHT[name], CALLS)
    assert not {"__eq__", "__hash__"} & vars(Track).keys()


def reduced(x):
    stack = [x[0], x[1]]

    def top():
        return stack.pop() * 2 if x[0] > 0 else x[2]

    stack.append(top())
    return torch.stack(stack).sum()


def reshaped(x):
    matrix = torch.stack([x, x])
    matrix[:, : int((x > 0).sum().clamp(min=2))].reshape(-1).add_(1)
    return matrix


def reshaped_with_no_branch(x):
    matrix, count = torch.stack([x, x]), (x > 0).sum().item()
    matrix.narrow(1, 0, count).flatten().add_(1)
    return matrix


def from_a_product(x):
    pairs = itertools.product(range(2), range(2))
    return (x * next(pairs)[1] if x[0] > 0 else x) * next(pairs)[1]


def suppressed(x):
    with contextlib.suppress(ValueError):
        if x[0] > 0:
            raise ValueError
    return x


def on_a_new_class(x):
    class Counter:
        count = 0

    if x[0] < 0:
        Counter.count += 1
    return x * Counter.count


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (reduced, "while an expression holds it"),
        (reshaped, "shares its memory on some paths only"),
        (reshaped_with_no_branch, r"(?s)shares its memory on some paths only.*flatten\(\).add_"),
        (from_a_product, "advances an iterator"),
        (suppressed, "catches an exception"),
        (on_a_new_class, "each call makes anew"),
        (lambda x: pytree.tree_map_only(torch.Tensor, torch.neg, positives(x))[0], "maps a"),
        (doubled_if(lambda x: torch.is_tensor(sum(positives(x)[1:]))), "the type of a number"),
    ],
)
def test_it_is_refused(program, message):
    with pytest.raises(ingot.UnsupportedError, match=message):
        import_source(program, CALLS[1])


class Stream(nn.Module):
    seen = 0

    def forward(self, x):
        start = self.seen if len(x) == self.seen + 1 else 0
        self.seen = len(x)
        return x[start:].sum()


class Remembers(nn.Module):
    shape = None

    def forward(self, x):
        if self.shape != x.shape:
            self.shape = x.shape
        return x + torch.arange(self.shape[0])


@pytest.mark.parametrize("kind", [Stream, Remembers])
def test_a_remembered_size_is_state(kind):
    calls = [torch.arange(float(size)) for size in (8, 9, 10, 1, 1, 2, 5)]
    model, twin = ingot.compile(kind(), calls[:1], dynamic_shapes=({0: Dim("n", min=1)},)), kind()
    assert_same(list(map(model, calls)), list(map(twin, calls)))


@pytest.mark.parametrize(
    "use", [lambda x, gain: x.double() * gain, lambda x, gain: x * int(gain * 100)]
)
def test_a_float_keeps_its_digits_though_another_path_has_a_float32_tensor(use):
    def program(x):
        gain = 0.29
        if x[0] > 0:
            gain = x.max()
        return use(x, gain)

    model = Interpreted(import_source(program, CALLS[1]))
    assert_same(list(map(model, CALLS)), list(map(program, CALLS)), rtol=0, atol=0)


def test_a_reshape_that_may_be_a_view_can_be_written_if_nothing_tells():
    def program(x):
        return torch.stack([x, x]).narrow(1, 0, (x > 0).sum().item()).flatten().add_(1)

    compiled = Interpreted(import_source(program, CALLS[1]))
    for x in CALLS:
        assert_same(compiled(x), program(x))
