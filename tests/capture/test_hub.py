"""`hf:` sources: tiny random models in folders, and one real one by its name."""

import json
import sys

import pytest
import torch
import transformers
from architectures import ARCHITECTURES, TEXT, make_model, small
from support import Interpreted, import_source

import ingot
from ingot.capture.dynamic import AxisRanges
from ingot.cli.application import execute

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def saved(name, folder, architecture=None):
    module = make_model(name, architecture or ARCHITECTURES[name]).requires_grad_(False)
    module.save_pretrained(folder)
    return module, f"hf:{folder}"


def one_layer(**settings):
    return small(TEXT, num_hidden_layers=1, max_position_embeddings=40, **settings)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_masked_language_model_gives_its_encoder_up_to_its_last_position(tmp_path):
    module, source = saved("RobertaForMaskedLM", tmp_path, one_layer(type_vocab_size=1))
    model = Interpreted(import_source(source))
    for sizes in ((1, 1), (3, 39)):
        inputs = TEXT.make(*sizes)
        assert_close(dict(model(**inputs)), dict(module.roberta(**inputs)))
    with pytest.raises(ingot.InputError, match=r"length is 40, outside 1\.\.39"):
        model(**TEXT.make(1, 40))


@pytest.mark.parametrize(
    ("name", "port", "shapes"),
    [
        ("ConvNextV2ForImageClassification", "pixel_values", [(1, 3, 36, 44), (3, 3, 36, 44)]),
        ("Wav2Vec2ForCTC", "input_values", [(1, 70), (3, 301)]),
        ("WhisperForConditionalGeneration", "input_features", [(1, 10, 38), (3, 10, 38)]),
    ],
)
def test_encoders_of_images_and_speech(name, port, shapes, tmp_path):
    module, source = saved(name, tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"height": 36, "width": 44}}')
    eager = module.get_encoder() if module.config.is_encoder_decoder else module
    model = Interpreted(import_source(source))
    for inputs in ({port: torch.randn(shape)} for shape in shapes):
        assert_close(dict(model(**inputs)), dict(eager(**inputs)))


def test_a_language_model_decodes_within_the_length_asked_for(tmp_path):
    module, source = saved("LlamaForCausalLM", tmp_path, one_layer())
    model = Interpreted(import_source(source, None, AxisRanges({("input_ids", -1): (1, 9)})))
    inputs = TEXT.make(2, 9)
    expected, tokens = module(**inputs).logits, inputs["input_ids"][:1]
    assert_close(model(**inputs)["logits"], expected)
    for entry, start, stop in (("prefill", 0, 3), ("prefill", 3, 8), ("decode", 8, 9)):
        assert_close(model[entry](tokens[:, start:stop])["logits"], expected[:1, stop - 1 : stop])
    with pytest.raises(ingot.InputError):
        model["decode"](tokens[:, :1])


def test_a_window_that_the_cache_would_ignore_leaves_only_forward(tmp_path):
    _, source = saved("MistralForCausalLM", tmp_path, one_layer(sliding_window=20))
    tokens = {"input_ids": torch.ones(1, 3, dtype=torch.int64)}
    assert list(import_source(source, tokens, {}).exports) == ["forward"]


REMOTE = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}


@pytest.mark.parametrize(
    ("settings", "options", "text"),
    [
        ({"model_type": "own", **REMOTE}, "", "code of its own"),
        ({"architectures": ["Own"], **REMOTE}, "", "code of its own"),
        ({"architectures": ["BertForSequenceClassification"]}, "", "such as classifier.weight"),
        ({"model_type": "clip", "architectures": ["CLIPModel"]}, "", "several kinds of input"),
        ({}, "--dynamic input_ids:1=1..41", "positions for 40 tokens"),
        ({}, "--dynamic ids:1=1..4", "it has input_ids, attention_mask, token_type_ids"),
    ],
)
def test_a_refusal_is_one_line(settings, options, text, tmp_path, capfd):
    _, source = saved("BertModel", tmp_path, one_layer())
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    capfd.readouterr()
    assert execute(["explain", source, *options.split()]) == 1
    error = capfd.readouterr().err
    assert text in error and error.count("\n") == 1 and not (tmp_path / "ran").exists()


def test_other_kinds_names_and_a_missing_extra(tmp_path, monkeypatch):
    with pytest.raises(ingot.FormatError, match=r"no config\.json"):
        ingot.compile(f"hf:{tmp_path}")
    with pytest.raises(ingot.FormatError, match="check the name"):
        ingot.compile(f"hf:{tmp_path}/absent")
    with pytest.raises(ingot.UnsupportedError, match="an encoder and a decoder"):
        ingot.compile(saved("T5ForConditionalGeneration", tmp_path)[1])
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ingot.IngotError, match="needs the hf extra"):
        ingot.compile(f"hf:{tmp_path}")


@torch.no_grad()
def test_minilm_builds_by_its_name(tmp_path):
    try:
        eager = transformers.AutoModel.from_pretrained(MINILM)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    except OSError as error:
        pytest.skip(f"cannot get {MINILM}: {error}")
    assert execute(["build", f"hf:{MINILM}", "-o", str(tmp_path)]) == 0
    model = ingot.load(tmp_path)
    for lines in (["One."], ["Two lines,", "of which the second is the longer one."]):
        tokens = tokenizer(lines, padding=True, return_tensors="pt")
        assert_close(model(**tokens), dict(eager(**tokens)))
    (tmp_path / "model.ingot").unlink()
