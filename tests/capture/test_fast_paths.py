"""PyTorch's transformer layers give other results on their fast paths, which a trace follows."""

import math
import threading

import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from ingot import torch_compat
from tests.helpers.jit import assert_agrees, through_jit
from tests.helpers.support import Interpreted, assert_same, call, import_source

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|enable_nested_tensor)")

HOLES = torch.tensor([[0, 1, 0, 1, 1], [1, 1, 1, 1, 1]]).bool()


def padding(*lengths, size=5):
    return torch.arange(size) >= torch.tensor(lengths)[:, None]


def layer(kind=nn.TransformerEncoderLayer, **options):
    return kind(8, 2, 16, batch_first=True, **options).eval()


def encoder(first=None, **options):
    norm = nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    return nn.TransformerEncoder(first or layer(), 2, norm, **options).eval()


def hooked(hook):
    made = encoder()
    made.layers[0].register_forward_hook(hook)
    return made


def assert_follows(function, *calls, **options):
    model = Interpreted(import_source(function, calls[0], **options))
    for inputs in calls:
        assert_same(call(model, inputs), call(function, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        encoder,
        lambda: encoder(mask_check=False),
        lambda: encoder(enable_nested_tensor=False),
        lambda: encoder(layer(norm_first=True, activation="gelu")),
        lambda: hooked(lambda module, inputs, output: output * 2),
    ],
)
def test_an_encoder_treats_padding_as_in_eager(make):
    net, x = make(), torch.randn(2, 5, 8)
    masks = [padding(5, 3), padding(5, 5), padding(0, 2), HOLES]
    spoilt = x.masked_fill(masks[0][..., None], math.nan)

    def encode(x, mask):
        return net(x, src_key_padding_mask=mask)

    assert_follows(encode, *((x, mask) for mask in masks), (spoilt, masks[0]))
    assert_follows(encode, *((x, mask * -1.5) for mask in masks))


@pytest.mark.slow
def test_a_whole_transformer_with_dynamic_sizes():
    net = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    axes = {0: Dim("batch", max=8), 1: Dim("length", max=16)}
    assert_follows(
        lambda x, mask: net(x, x, src_key_padding_mask=mask),
        (torch.randn(2, 5, 8), padding(5, 3)),
        (torch.randn(3, 7, 8), padding(1, 6, 4, size=7)),
        dynamic_shapes=(axes, axes),
    )


def test_masks_of_single_layers_mean_what_they_do_in_eager():
    net, x = layer(), torch.randn(2, 5, 8)

    def attend(x, mask, keys):
        masks = {"attn_mask": mask, "key_padding_mask": keys}
        return (
            net(x, mask * -1.5),
            net(x, mask, keys, is_causal=True),
            net.self_attn(x, x, x, **masks),
            net.self_attn(x, x, x, **masks, average_attn_weights=False),
            net.self_attn(x, x, x, **masks, need_weights=False),
            net.self_attn(x, x, x, attn_mask=mask * -1.5),
        )

    assert_follows(attend, (x, torch.ones(5, 5).tril().bool(), HOLES))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, lambda: torch.device("cpu")])
def test_the_jit_takes_the_path_that_eager_takes(mode):
    net = nn.TransformerEncoder(layer(), 1).eval()
    with torch.no_grad(), mode():
        assert_agrees(through_jit(net), net, lambda: (torch.randn(2, 5, 8), None, padding(4, 2)))


def test_autocast_narrows_a_fused_layer_s_result():
    net = layer()
    with torch.no_grad(), torch.autocast("cpu"):
        assert_agrees(through_jit(net), net, lambda: (torch.randn(2, 5, 8),), atol=0.05, rtol=0.05)


def test_what_cannot_be_done_to_the_nested_tensor_is_refused():
    class Own(nn.TransformerEncoderLayer):
        def forward(self, x, **masks):
            return super().forward(x, **masks)

    inputs = torch.randn(2, 5, 8), None, padding(4, 2)
    with pytest.raises(ingot.UnsupportedError, match=r"uses tanh.*\n +at test_fast.*output.tanh"):
        import_source(hooked(lambda module, inputs, output: output.tanh()), inputs)
    with pytest.raises(ingot.UnsupportedError, match="enable_nested_tensor=False"):
        import_source(encoder(layer(Own)), inputs)
    assert_follows(encoder(layer(Own), enable_nested_tensor=False), inputs)


def test_other_threads_keep_the_real_fast_path():
    seen = []
    net = hooked(lambda module, inputs, output: seen.append(type(output)))
    thread = threading.Thread(target=call, args=(net, (torch.randn(2, 5, 8), None, padding(4, 2))))
    with torch_compat.own_shape_rules():
        thread.start()
        thread.join()
    assert seen == [torch.Tensor]
