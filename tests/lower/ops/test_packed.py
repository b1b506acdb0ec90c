"""Packed sequences, and the recurrent layers that take them."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import rnn

import ingot
from ingot.ir.control import Loop
from tests.helpers.support import (
    Interpreted,
    assert_matches_eager,
    assert_rejects,
    assert_same,
    import_source,
)

BATCH, STEPS = Dim("batch", min=1, max=8), Dim("steps", min=1, max=20)


class Tagger(nn.Module):
    def __init__(self, layer, is_sorted=False, total_length=None):
        super().__init__()
        self.layer, self.is_sorted, self.total_length = layer.eval(), is_sorted, total_length

    def forward(self, words, lengths, state=None):
        packed = rnn.pack_padded_sequence(words, lengths, True, self.is_sorted)
        states, last = self.layer(packed._replace(data=packed.data.tanh()), state)
        return rnn.pad_packed_sequence(states, True, -1.0, self.total_length), last, states


def sentences(*lengths, steps=6):
    return torch.randn(len(lengths), steps, 4), torch.tensor(lengths)


def assert_follows_eager(source, calls, shapes=None):
    return assert_matches_eager(source, calls[0], dynamic_shapes=shapes, other_inputs=calls[1:])


@pytest.mark.slow
def test_a_stack_of_layers_has_a_loop_for_each_direction():
    model = Tagger(nn.LSTM(4, 5, num_layers=2, bidirectional=True, proj_size=3))
    calls = [sentences(*x) for x in ((6, 4, 2), (2, 6, 3), (1, 1, 4), (1, 1, 1), (6, 6, 6))]
    (entry,) = assert_follows_eager(model, calls).entries
    assert sum(isinstance(node.op, Loop) for node in entry.graph.nodes) == 4


@pytest.mark.slow
def test_one_trace_serves_every_batch_size():
    model = Tagger(nn.GRU(4, 5))
    captured = import_source(model, sentences(6, 4, 2), ({0: BATCH, 1: STEPS}, {0: BATCH}))
    assert len(captured.program.entries) == 1
    for call in (sentences(3), sentences(1, steps=1), sentences(2, 9, 9, 1, steps=11)):
        assert_same(Interpreted(captured)(*call), model(*call))


@pytest.mark.slow
def test_the_batch_and_the_steps_may_vary_with_a_given_state():
    batches = (6, (6, 4, 2)), (9, (2, 6, 3, 3, 5)), (1, (1,)), (4, (2,)), (1, (1, 1))
    calls = [(*sentences(*x, steps=steps), torch.randn(2, len(x), 5)) for steps, x in batches]
    model = Tagger(nn.GRU(4, 5, bidirectional=True, bias=False), total_length=7)
    assert_follows_eager(model, calls, ({0: BATCH, 1: STEPS}, {0: BATCH}, {1: BATCH}))


@pytest.mark.slow
def test_bad_lengths_are_errors():
    model, good = Tagger(nn.RNN(4, 5), is_sorted=True, total_length=5), sentences(5, 4, 4)
    compiled = ingot.compile(model, good)
    problems = {
        (5, 4, 0): "greater than 0",
        (7, 2, 1): "more than its input has",
        (2, 4, 1): "sorted",
        (6, 2, 2): "<= 5",
    }
    for lengths, text in problems.items():
        with pytest.raises(ingot.InputError, match=text):
            compiled(*sentences(*lengths))
    assert_same(compiled(*good), model(*good))


@pytest.mark.slow
@pytest.mark.parametrize("listed", [lambda _: [2, 5, 3], lambda x: x.tolist()])
def test_the_lengths_may_be_a_list(listed):
    def round_trip(words, lengths):
        packed = rnn.pack_padded_sequence(
            words.long().transpose(0, 1), listed(lengths), False, False
        )
        return rnn.pad_packed_sequence(packed, padding_value=7), rnn.unpack_sequence(packed)

    model = Interpreted(import_source(round_trip, sentences(6, 4, 2)))
    assert_same(model(*(other := sentences(1, 3, 3))), round_trip(*other))


@pytest.mark.slow
def test_any_sequence_of_a_list_may_be_the_longest():
    def packed(*both):
        return rnn.pack_sequence(both, False), rnn.pad_sequence(both, True, 2.0, "left")

    calls = [(torch.randn(a, 4), torch.randn(b, 4)) for a, b in ((2, 5), (6, 3), (1, 1), (3, 3))]
    assert_follows_eager(packed, calls, (({0: BATCH}, {0: STEPS}),))


@pytest.mark.slow
def test_a_packed_sequence_may_be_an_input():
    layer = nn.GRU(4, 5).eval()

    def run(packed):
        states, last = layer(packed)
        return rnn.pad_packed_sequence(states), last

    lengths = (6, 4, 2), (6, 6), (6, 2, 2, 1, 1)
    calls = [(rnn.pack_padded_sequence(*sentences(*x), True),) for x in lengths]
    assert_follows_eager(run, calls)
    rising = calls[0][0]._replace(batch_sizes=torch.tensor([3, 1, 2, 2, 2, 2]))
    assert_rejects(run, calls[0], (rising,))


@pytest.mark.slow
def test_the_jit_does_not_take_a_shape_rule_for_the_layer():
    layer, packed = nn.LSTM(4, 5).eval(), rnn.pack_padded_sequence(*sentences(6, 4, 2), True)
    with torch.no_grad():
        assert_same(ingot.jit(layer)(packed), layer(packed))
