"""`ingot.Tokenizer` against `tokenizers`."""

import copy
import json
import pickle

import pytest
import tokenizers
import torch
from huggingface_hub import hf_hub_download
from torch import nn
from torch.export import Dim

import ingot
from tests.helpers.support import exports_objects
from tests.helpers.sweeps import rotation, sampled
from tests.helpers.texts import random_texts
from tests.helpers.tokenizers import KINDS, like_llama2

PUBLISHED = [
    "google-bert/bert-base-uncased",
    "openai-community/gpt2",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "openai/whisper-tiny",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/roberta-base",
]


def as_text(tensor):
    return tensor.numpy().tobytes().decode()


def assert_agrees(ours, theirs, texts):
    rows, mask = ours(*ours.join(texts))
    expected = [x.ids for x in theirs.encode_batch_fast(texts)]
    for text, row, count, ids in zip(texts, rows, mask.sum(1).tolist(), expected, strict=True):
        assert row[:count].tolist() == ids, ascii(text)
    for at, ids in enumerate(expected):
        # Tokens in any order give runs of bytes that are not UTF-8.
        given = ids[::-2] if at % 3 == 2 else ids
        found = ours.decode(torch.tensor(given, dtype=torch.int64), special=at % 2 == 0)
        assert as_text(found) == theirs.decode(given, skip_special_tokens=at % 2 == 1), given


def texts_for(theirs, count, seed):
    return random_texts(
        count, [x.content for x in theirs.get_added_tokens_decoder().values()], seed
    )


def published(name):
    return tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


@pytest.mark.parametrize("name", sampled(PUBLISHED, 4))
def test_a_published_tokenizer(name):
    theirs = published(name)
    assert_agrees(ingot.Tokenizer(name), theirs, texts_for(theirs, 2000, rotation()))


@pytest.mark.sweep
@pytest.mark.parametrize("name", PUBLISHED[:6])
def test_a_hundred_thousand_texts_and_every_character(name):
    ours, theirs = ingot.Tokenizer(name), published(name)
    for seed in range(10):
        assert_agrees(ours, theirs, texts_for(theirs, 10_000, seed))
    chars = [chr(x) for x in range(0x110000) if not 0xD800 <= x < 0xE000]
    blocks = (chars[at : at + 256] for at in range(0, len(chars), 256))
    assert_agrees(ours, theirs, ["".join(f"a{x}\xa0{x}\u0301 " for x in each) for each in blocks])


@pytest.mark.parametrize("kind", sampled(KINDS, 2))
def test_each_part(kind):
    theirs = KINDS[kind]()
    assert_agrees(ingot.Tokenizer(theirs), theirs, texts_for(theirs, 2000, rotation()))


@pytest.mark.parametrize("direction", ["left", "right"])
def test_the_saved_truncation_leaves_room_for_the_template(direction, tmp_path):
    theirs = like_llama2()
    theirs.enable_truncation(9, direction=direction)
    (tmp_path / "tokenizer.json").write_text(theirs.to_str(), encoding="utf-8-sig", newline="\r\n")
    assert_agrees(ingot.Tokenizer(tmp_path), theirs, texts_for(theirs, 200, 0))
    assert len(ingot.Tokenizer(tmp_path, max_length=None).encode("a b " * 50)) > 9


@pytest.mark.parametrize("kind", ["llama2", "albert"])
def test_plain_text_gives_no_control_token(kind):
    theirs = KINDS[kind]()
    ours, start = ingot.Tokenizer(theirs), theirs.token_to_id("<s>")
    text, _ = ours.join(["<s>a<s><|end|><", "s>"])
    places = torch.arange(len(text))
    ids = ours.encode(text, template=False, plain=(places >= 3) & (places < len(text) - 2)).tolist()
    assert ids[0] == start and not {start, theirs.token_to_id("<|end|>")} & {*ids[1:]}


def with_normalized_control_token(normalizer):
    made = KINDS["falcon"]()
    made.normalizer = normalizer
    made.add_special_tokens([tokenizers.AddedToken("<|turn|>", special=True, normalized=True)])
    return made


@pytest.mark.parametrize("normalizer", [None, tokenizers.normalizers.Sequence([])])
def test_a_normalized_control_token_counts_beside_plain_text(normalizer):
    theirs = with_normalized_control_token(normalizer)
    ours, turn = ingot.Tokenizer(theirs), theirs.token_to_id("<|turn|>")

    def encode(message):
        text, _ = ours.join([f"<|turn|>{message}<|turn|>"])
        places = torch.arange(len(text))
        return ours.encode(text, template=False, plain=(places >= 8) & (places < len(text) - 8))

    expected = theirs.encode("<|turn|>hi<|turn|>", add_special_tokens=False).ids
    assert encode("hi").tolist() == expected and expected.count(turn) == 2
    assert (encode("a<|turn|>b") == turn).sum() == 2


def test_plain_text_is_refused_where_a_normalizer_hides_it():
    ours = ingot.Tokenizer(with_normalized_control_token(tokenizers.normalizers.Lowercase()))
    with pytest.raises(ingot.UnsupportedError, match=r"'<\|turn\|>' is normalized"):
        ours.encode("ab", plain=torch.tensor([False, True]))


def test_a_partial_text_only_grows_and_has_whole_characters():
    for theirs in (like_llama2(), KINDS["falcon"]()):
        ours = ingot.Tokenizer(theirs)
        ids = ours.encode("é ñandú ü e")
        whole = as_text(ours.decode(ids))
        parts = [as_text(ours.decode(ids[:at], partial=True)) for at in range(len(ids) + 1)]
        assert all(map(whole.startswith, parts)) and parts[-1] == whole


@pytest.mark.parametrize("bad", [b"a\xff", b"a\xe2\x82", b"a\xc0\x80", b"a\xed\xa0\x80", "a\ud800"])
def test_text_that_is_not_utf8_is_named(bad):
    ours = ingot.Tokenizer(like_llama2())
    with pytest.raises(ingot.InputError, match="text 1 is not UTF-8, at byte 1"):
        ours(*ours.join(["fine", bad]))


@pytest.mark.parametrize(
    ("part", "settings", "named"),
    [
        ("pre_tokenizer", {"type": "UnicodeScripts"}, "the pre-tokenizer UnicodeScripts"),
        ("decoder", {"type": "BPEDecoder", "suffix": "</w>"}, "the decoder BPEDecoder"),
        ("model", {"type": "WordLevel", "vocab": {}, "unk_token": ""}, "the model WordLevel"),
        ("normalizer", {"type": "Replace", "pattern": {"Regex": "(?<=a)b"}, "content": ""}, "<="),
        ("normalizer", {"type": "Replace", "pattern": {"Regex": "a*"}, "content": ""}, "empty"),
    ],
)
def test_a_part_that_is_not_supported_is_refused_by_name(part, settings, named):
    changed = json.loads(like_llama2().to_str()) | {part: settings}
    with pytest.raises(ingot.UnsupportedError, match=named):
        ingot.Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(changed)))


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokenizer = ingot.Tokenizer(like_llama2())

    def forward(self, text):
        ids = self.tokenizer.encode(text)
        return ids, self.tokenizer.decode(ids.flip(0))


@exports_objects
def test_it_compiles_in_a_module_and_is_no_state():
    module = pickle.loads(pickle.dumps(copy.deepcopy(Echo())))
    example = ingot.Tokenizer.join(["a few words"])[:1]
    model = ingot.compile(module, example, dynamic_shapes=({0: Dim("bytes", min=0)},))
    with pytest.raises(ingot.InputError, match=r"not UTF-8.* at test_tokenizer.py:\d+"):
        model(torch.tensor([255], dtype=torch.uint8))
    for text in ("", "a", "ﷺ " * 500, *random_texts(20)):
        given, _ = ingot.Tokenizer.join([text])
        torch.testing.assert_close(model(given), module(given))
    saved = model.save_state()
    assert len(saved) < 256
    model.restore_state(saved)
    model.reset()
    torch.testing.assert_close(model(*example), module(*example))
