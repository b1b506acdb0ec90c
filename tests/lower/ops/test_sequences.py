"""Attention's second result, recurrent cells, transformer layers and mixtures of experts."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

from ingot.errors import UnsupportedError
from tests.helpers.support import assert_matches_eager, import_source

aten = torch.ops.aten


def test_the_logarithm_of_each_rows_sum():
    def attend(query, key, mask):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return (
            flash(query, key, key),
            flash(query, key, key, is_causal=True, scale=0.3),
            flash(query, key[:, :2], key[:, :2], attn_mask=mask),
        )

    mask = torch.randn(5, 7)
    mask[1] = mask[3, 2:] = -math.inf
    assert_matches_eager(attend, (torch.randn(2, 4, 5, 8), torch.randn(2, 4, 7, 8), mask))


def test_cells():
    lstm, gru = nn.LSTMCell(5, 7), nn.GRUCell(5, 7, bias=False)
    tanh, relu = nn.RNNCell(5, 7), nn.RNNCell(5, 7, nonlinearity="relu")

    def step(x, hidden, cell):
        return lstm(x, (hidden, cell)), lstm(x[0]), gru(x, hidden), tanh(x), relu(x, hidden)

    def inputs(batch):
        return torch.randn(batch, 5), torch.randn(batch, 7), torch.randn(batch, 7)

    shapes = [{0: Dim("batch", min=1)}] * 3
    assert_matches_eager(step, inputs(3), dynamic_shapes=shapes, other_inputs=[inputs(1)])


def test_one_direction_of_onednns_lstm():
    def layer(x, *rest):
        return [
            aten.mkldnn_rnn_layer(x, *rest, back, [], 2, 7, 1, True, False, False, False)[:3]
            for back in (False, True)
        ]

    shapes = (4, 3, 5), (28, 5), (28, 7), (28,), (28,), (1, 3, 7), (1, 3, 7)
    assert_matches_eager(layer, tuple(torch.randn(shape) / 2 for shape in shapes))


def test_a_whole_transformer_with_masks():
    model = nn.Transformer(12, 2, 1, 1, 19, activation="gelu", batch_first=True).eval()
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    inputs = {
        "src": torch.randn(2, 6, 12),
        "tgt": torch.randn(2, 5, 12),
        "tgt_mask": model.generate_square_subsequent_mask(5),
        "tgt_is_causal": True,
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    assert_matches_eager(model, inputs)


def test_the_fused_forms_of_an_encoders_layer():
    def fused(x, padding, *weights):
        attention, rest = weights[:4], weights[4:]
        return (
            aten._native_multi_head_attention(x, x, x, 12, 3, *attention, padding, True, True, 1),
            aten._native_multi_head_attention(x, x, x, 12, 3, *attention, None, False)[0],
            aten._transformer_encoder_layer_fwd(x, 12, 3, *attention, True, False, 1e-5, *rest),
        )

    shapes = (36, 12), (36,), (12, 12), *[(12,)] * 5, (7, 12), (7,), (12, 7), (12,)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    weights = (torch.randn(shape) / 3 for shape in shapes)
    assert_matches_eager(fused, (torch.randn(2, 5, 12), padding, *weights))


def test_a_grouped_product_with_empty_and_long_runs():
    from transformers.integrations import moe  # noqa: F401 (it defines the operator)

    def inputs(*lengths):
        ends = torch.tensor(lengths).cumsum(0).int()
        return torch.randn(sum(lengths), 5), torch.randn(4, 7, 5), ends

    assert_matches_eager(
        lambda x, w, ends: torch.ops.transformers.grouped_mm_fallback(x, w.mT, ends),
        inputs(3, 2, 4, 1),
        dynamic_shapes=({0: Dim("rows", min=1)}, None, None),
        other_inputs=[inputs(0, 1, 0, 0), inputs(0, 0, 0, 50), inputs(13, 0, 30, 2)],
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_between_recurrent_layers_is_refused_in_training(kind):
    with pytest.raises(UnsupportedError, match="its dropout is random"):
        import_source(kind(3, 4, num_layers=2, dropout=0.9), (torch.randn(5, 2, 3),))
