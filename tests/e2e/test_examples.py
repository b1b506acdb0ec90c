"""The examples of custom classes and of a language model."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ingot
from examples import echo, language_model, sparse_linear
from ingot.dump import Dump
from ingot.ir.plan import Copy
from ingot.pipeline import make_plan
from tests.helpers.support import assert_same, exports_objects


@exports_objects
def test_the_echo_streams_blocks_of_any_size(tmp_path):
    module, blocks = echo.Echo(delay=100), ({0: torch.export.Dim("samples", min=1, max=512)},)
    ingot.build(module, (torch.zeros(64),), dynamic_shapes=blocks, out=tmp_path)
    model, sound = ingot.load(tmp_path), torch.randn(500)
    expected = torch.zeros(600)
    for at, sample in enumerate(sound):
        mixed = sample + 0.6 * expected[at]
        expected[at + 100] = mixed / (1 + 0.25 * mixed.abs())
    for run in (module, model):
        pieces = sound.split([1, 64, 100, 35, 100, 100, 100])
        assert_same(torch.cat([run(piece) for piece in pieces]), expected[100:])
    with pytest.raises(ingot.InputError, match="cannot read 101 samples from 100 ago"):
        model(torch.zeros(101))


@exports_objects
def test_the_packed_layer_is_the_dense_one(tmp_path):
    module, (x,) = sparse_linear.make()
    ingot.build(module, (x,), out=tmp_path)
    for run in (module, ingot.load(tmp_path), torch.compile(module, backend="ingot")):
        assert_same(run(x), sparse_linear.pruned_layer()(x))
    assert (tmp_path / "model.ingot").stat().st_size < 512 * 256


@pytest.mark.slow
@exports_objects
def test_the_echo_runs_as_a_script():
    printed = subprocess.check_output([sys.executable, Path(echo.__file__)], text=True)
    assert "sample 4800: 0.429" in printed


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    widths = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**widths, **counts)).eval()


@pytest.mark.slow
@torch.no_grad()
def test_decoding_past_the_end_of_the_cache_is_an_error():
    llama = small_llama()
    tokens = torch.randint(99, (1, 12))
    model = ingot.compile(**language_model.Generator(llama, capacity=12).entry_points())
    expected = llama(tokens).logits
    assert_same(model["prefill"](tokens[:, :1]), expected[:, 0])
    assert_same(model["prefill"](tokens[:, 1:11]), expected[:, 10])
    saved = model.save_state()
    for _ in range(2):
        assert_same(model["decode"](tokens[:, 11:]), expected[:, 11])
        with pytest.raises(ingot.InputError, match="index 12 is out of bounds"):
            model["decode"](tokens[:, 11:])
        model.restore_state(saved)


@pytest.mark.slow
@torch.no_grad()
def test_the_static_cache_of_transformers_is_updated_in_place():
    from transformers.integrations.executorch import convert_and_export_with_cache

    from tests.helpers.support import import_source

    llama, tokens = small_llama(), torch.randint(99, (1, 5))
    expected, config = llama(tokens).logits, llama.generation_config
    config.use_cache, config.cache_implementation = True, "static"
    config.cache_config = {"batch_size": 1, "max_cache_len": 256}
    program = convert_and_export_with_cache(llama)
    model = ingot.compile(program)
    for at in range(5):
        logits = model(input_ids=tokens[:, at : at + 1], cache_position=torch.tensor([at]))
        assert_same(logits[0, 0], expected[0, at])
    steps = make_plan(import_source(program).program, Dump()).procedures[0].steps
    assert not any(isinstance(step, Copy) and step.source.type.shape for step in steps)


@pytest.mark.slow
@pytest.mark.parametrize("is_pretrained", [False, pytest.param(True, marks=pytest.mark.sweep)])
@torch.no_grad()
def test_a_c_program_generates_the_tokens_of_transformers(is_pretrained, tmp_path):
    model, prompt = small_llama(), [5, 17, 3]
    if is_pretrained:
        model, tokenizer = language_model.load()
        prompt = language_model.prompt_tokens(tokenizer, "Why is the sky blue?")
    greedy = {"max_new_tokens": 64, "do_sample": False, "eos_token_id": None}
    expected = model.generate(torch.tensor([prompt]), **greedy)[0, len(prompt) :].tolist()
    assert language_model.generate(language_model.build(model, tmp_path), prompt, 64) == expected
    (tmp_path / "model.ingot").unlink()
