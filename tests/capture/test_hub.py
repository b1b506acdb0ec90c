"""`hf:` sources: tiny random models in folders, and one real one by its name."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

import ingot
from ingot.capture.hf.inputs import most_tokens
from ingot.capture.sizes.dynamic import AxisRanges
from ingot.cli.application import execute
from tests.helpers.architectures import ARCHITECTURES, TEXT, make_model, small
from tests.helpers.support import Interpreted, import_source
from tests.helpers.sweeps import sampled

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def saved(name, folder, architecture=None):
    module = make_model(name, architecture or ARCHITECTURES[name]).requires_grad_(False)
    module.save_pretrained(folder)
    return module, f"hf:{folder}"


def one_layer(**settings):
    return small(TEXT, num_hidden_layers=1, max_position_embeddings=40, **settings)


def edit_config(folder, **settings):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_masked_language_model_gives_its_encoder_up_to_its_last_position(tmp_path):
    module, source = saved("RobertaForMaskedLM", tmp_path, one_layer(type_vocab_size=1))
    model = Interpreted(import_source(source))
    for sizes in ((1, 1), (3, 39)):
        inputs = TEXT.make(*sizes)
        assert_close(dict(model(**inputs)), dict(module.roberta(**inputs)))
    with pytest.raises(ingot.InputError, match=r"length is 40, outside 1\.\.39"):
        model(**TEXT.make(1, 40))


@pytest.mark.slow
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


@pytest.mark.slow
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
    with pytest.warns(UserWarning, match="no prefill and decode, since its sliding window of 20"):
        assert list(import_source(source, tokens, {}).exports) == ["forward"]


@pytest.mark.sweep
def test_what_a_state_space_model_lacks_is_said(tmp_path):
    _, source = saved("MambaForCausalLM", tmp_path, one_layer())
    with pytest.warns(UserWarning) as warned:
        import_source(source)
    said = "\n".join(str(x.message) for x in warned)
    assert "no prefill and decode, since" in said and "only for a length" not in said


@pytest.mark.slow
def test_long_rope_decodes_only_while_its_cached_keys_hold(tmp_path):
    factors = {"short_factor": [1.0] * 3, "long_factor": [4.0] * 3}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 16, **factors}
    settings = one_layer(original_max_position_embeddings=16, rope_parameters=rope)
    module, source = saved("Phi3ForCausalLM", tmp_path, settings)
    with pytest.warns(UserWarning, match="decodes only 16 tokens, not 40"):
        model = Interpreted(import_source(source))
    for length in (40, 1, 17, 16):
        inputs = TEXT.make(1, length)
        assert_close(model(**inputs)["logits"], expected := module(**inputs).logits)
    model["prefill"](inputs["input_ids"][:, :-1])
    assert_close(model["decode"](inputs["input_ids"][:, -1:])["logits"], expected[:, -1:])
    with pytest.raises(ingot.InputError):
        model["decode"](inputs["input_ids"][:, -1:])


@pytest.mark.slow
def test_the_example_does_not_switch_big_bird_to_full_attention(tmp_path):
    settings = one_layer(block_size=2, num_random_blocks=1, type_vocab_size=1)
    _, source = saved("BigBirdModel", tmp_path, settings)
    with pytest.warns(UserWarning, match="only for a length of up to 14"):
        model = Interpreted(import_source(source))
    for length in (1, 14):
        inputs, fresh = TEXT.make(2, length), transformers.AutoModel.from_pretrained(tmp_path)
        assert_close(dict(model(**inputs)), dict(fresh(**inputs)))
    with pytest.raises(ingot.InputError):
        model(**TEXT.make(2, 40))
    with pytest.raises(ingot.UnsupportedError, match="up to 14, since it has other layers"):
        import_source(source, None, AxisRanges({("input_ids", 1): (2, 40)}))
    for length in (5, 32):
        inputs, fresh = TEXT.make(1, length), transformers.AutoModel.from_pretrained(tmp_path)
        static = Interpreted(import_source(source, inputs, {}))
        assert_close(dict(static(**inputs)), dict(fresh(**inputs)))


def test_a_language_model_under_an_old_name_keeps_its_head(tmp_path):
    module, source = saved("LlamaForCausalLM", tmp_path, one_layer())
    edit_config(tmp_path, architectures=["LLaMAForCausalLM"])
    inputs = TEXT.make(1, 3)
    model = Interpreted(import_source({"forward": source}, {"forward": inputs}, {"forward": {}}))
    assert_close(model(**inputs)["logits"], module(**inputs).logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ports"),
    [
        ("DistilBertForSequenceClassification", ["input_ids", "token_type_ids", "attention_mask"]),
        ("BertModel", ["input_ids", "attention_mask"]),
    ],
)
def test_the_tokenizer_decides_about_token_types(name, ports, tmp_path):
    module, source = saved(name, tmp_path, one_layer())
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, model_input_names=ports).save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer(["a b a", "b"], ["b", "a"], padding=True, return_tensors="pt")
    assert set(inputs) == set(ports)
    assert_close(dict(Interpreted(import_source(source))(**inputs)), dict(module(**inputs)))


def test_a_classifier_of_speech_keeps_its_head_and_takes_what_its_processor_gives(tmp_path):
    settings = small(TEXT, num_mel_bins=10, max_source_positions=50, classifier_proj_size=8)
    module, source = saved("WhisperForAudioClassification", tmp_path, settings)
    extractor = transformers.WhisperFeatureExtractor(feature_size=10, chunk_length=1)
    extractor.save_pretrained(tmp_path)
    inputs = extractor([torch.randn(900).numpy()] * 3, sampling_rate=16000, return_tensors="pt")
    assert_close(dict(Interpreted(import_source(source))(**inputs)), dict(module(**inputs)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [{"image_processor_type": "BitImageProcessor"}, {"image_processor_type": "Unknown"}]
)
def test_the_size_of_images_comes_from_a_whole_processors_file(kind, tmp_path):
    module, source = saved("Dinov2Model", tmp_path)
    sizes = {"size": {"shortest_edge": 28}, "crop_size": {"height": 16, "width": 24}}
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": kind | sizes}))
    image = torch.randn(1, 3, 16, 24)
    assert_close(dict(Interpreted(import_source(source))(image)), dict(module(image)))


@pytest.mark.slow
@pytest.mark.parametrize("sign", sampled(["a pooling module", "no head"], 2))
def test_an_embedding_model_that_names_a_causal_class_gives_its_hidden_state(sign, tmp_path):
    module, source = saved("Qwen3Model", tmp_path, one_layer(tie_word_embeddings=sign != "no head"))
    edit_config(tmp_path, architectures=["Qwen3ForCausalLM"])
    if sign == "a pooling module":
        pooling = [{"type": "sentence_transformers.models.Pooling"}]
        (tmp_path / "modules.json").write_text(json.dumps(pooling))
    captured, inputs = import_source(source), TEXT.make(2, 5)
    assert list(captured.exports) == ["forward"]
    assert_close(Interpreted(captured)(**inputs)["last_hidden_state"], module(**inputs)[0])


def test_a_head_that_no_class_takes_is_named(tmp_path):
    _, source = saved("BertForSequenceClassification", tmp_path, one_layer())
    edit_config(tmp_path, architectures=["BertForSomethingNew"])
    with pytest.warns(UserWarning, match=r"as BertModel, which leaves out .* classifier\.bias"):
        import_source(source, TEXT.make(1, 3), {})


@pytest.mark.slow
def test_a_revision_is_used_and_a_processor_out_of_reach_is_an_error(tmp_path):
    """The hub is offline, and its cache has only the model itself, under a tag."""
    cached, commit = tmp_path / "models--org--name", "1" * 40
    saved("Dinov2Model", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "v2").write_text(commit)
    command = [sys.executable, "-m", "ingot", "explain", "hf:org/name@v2"]
    settings = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert "cannot load the processor of hf:org/name@v2" in done.stderr
    assert "--input" in done.stderr


REMOTE = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}


@pytest.mark.parametrize(
    ("settings", "options", "text"),
    [
        ({"model_type": "own", **REMOTE}, "", "code of its own"),
        ({"architectures": ["Own"], **REMOTE}, "", "code of its own"),
        (REMOTE, "", "code of its own"),
        ({"architectures": ["BertForSequenceClassification"]}, "", "such as classifier.weight"),
        ({"model_type": "clip", "architectures": ["CLIPModel"]}, "", "several kinds of input"),
        ({}, "--dynamic input_ids:1=1..41", "positions for 40 tokens"),
        ({}, "--dynamic ids:1=1..4", "it has input_ids, attention_mask, token_type_ids"),
    ],
)
def test_a_refusal_is_one_line(settings, options, text, tmp_path, capfd):
    _, source = saved("BertModel", tmp_path, one_layer())
    edit_config(tmp_path, **settings)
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


PUBLISHED = [
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2@main",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "distilbert/distilgpt2",
    "facebook/dinov2-small",
    "microsoft/resnet-50",
    "timm/resnet18.a1_in1k",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
]


def ends_of_each_axis(name, module):
    """What its own tokenizer or processor gives, for the smallest and for a large input."""
    if module.main_input_name == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        longest = {"truncation": True, "max_length": most_tokens(module), "padding": True}
        yield tokenizer("A", add_special_tokens=False, return_tensors="pt")
        yield tokenizer(
            ["A long text. " * 400, "Short."], ["Two.", "B"], return_tensors="pt", **longest
        )
    elif module.main_input_name == "pixel_values":
        image = torch.randint(256, (300, 400, 3), dtype=torch.uint8).numpy()
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        yield from (processor([image] * count, return_tensors="pt") for count in (1, 3))
    else:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        # wav2vec2's length starts where it gives two frames.
        for count, length in ((1, 720), (2, 80_000)):
            sounds = [*torch.randn(count, length).numpy() / 8]
            yield extractor(sounds, sampling_rate=16000, return_tensors="pt")


@pytest.mark.sweep
@pytest.mark.filterwarnings("error:hf.:UserWarning")
@pytest.mark.parametrize("source", PUBLISHED)
@torch.no_grad()
def test_a_published_model_agrees_with_a_freshly_loaded_one(source):
    name = source.partition("@")[0]
    if name.startswith("timm/"):
        pytest.importorskip("timm")
    saved_as = transformers.AutoConfig.from_pretrained(name).architectures or [""]
    kind = getattr(transformers, saved_as[0], transformers.AutoModelForImageClassification)
    kind = transformers.AutoModel if saved_as[0].endswith("ForMaskedLM") else kind

    def fresh():
        module = kind.from_pretrained(name)
        return module.get_encoder() if module.config.is_encoder_decoder else module

    model = ingot.compile(f"hf:{source}")
    for inputs in ends_of_each_axis(name, fresh()):
        found, expected = model(**inputs), fresh()(**inputs)
        for output, value in expected.items():
            if torch.is_tensor(value):
                assert (found[output] - value).norm() <= 1e-4 * value.norm(), output
