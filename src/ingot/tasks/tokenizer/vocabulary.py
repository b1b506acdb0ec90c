"""The tables of a tokenizer's model and decoder, for subwords.h and spelling.h of csrc/text/."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ingot.errors import UnsupportedError
from ingot.tasks.tokenizer import characters, tables
from ingot.tasks.tokenizer.steps import Settings, parts_of
from ingot.tasks.tokenizer.tables import NONE

_MODELS = ("WordPiece", "BPE", "Unigram")
_SPECIAL, _RAW_BYTE = 1, 2
_FUSES_UNKNOWN, _TRIES_WHOLE_WORD = 1, 2
_UNKNOWN_PENALTY = 10
_CLEANED_UP = (b" .", b" ?", b" !", b" ,", b" ' ", b" n't", b" 'm", b" 's", b" 've", b" 're")
"""The phrases from which `clean_up_tokenization_spaces` of `transformers` takes the spaces."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_DECODERS = re.compile(r"((WordPiece|Metaspace|Replace|Strip) )*(ByteFallback )?(Fuse (Strip )?)?")
"""The orders in which each token's text does not depend on its neighbours."""


def _ids(model: Settings) -> dict[str, int]:
    if model["type"] == "Unigram":
        return {piece: at for at, (piece, _) in enumerate(model["vocab"])}
    return dict(model["vocab"])


def count_ids(settings: Settings) -> int:
    added = (x["id"] for x in settings["added_tokens"])
    return max([*_ids(settings["model"]).values(), *added], default=-1) + 1


def _raw_bytes(settings: Settings) -> dict[int, bytes]:
    """The tokens that the decoder takes for single bytes."""
    if not any(x["type"] == "ByteFallback" for x in parts_of(settings["decoder"], "decoders")):
        return {}
    ids = _ids(settings["model"]) | {x["content"]: x["id"] for x in settings["added_tokens"]}
    return {
        at: bytes.fromhex(x[1]) for text, at in ids.items() if (x := _BYTE_TOKEN.fullmatch(text))
    }


def model_tables(settings: Settings) -> bytes:
    model, count = settings["model"], count_ids(settings)
    if model["type"] not in _MODELS:
        raise UnsupportedError(f"the model {model['type']}")
    if model.get("dropout"):
        raise UnsupportedError("BPE with dropout")
    ids, falls_back = _ids(model), model.get("byte_fallback")
    prefix, suffix = (
        model.get(x) or "" for x in ("continuing_subword_prefix", "end_of_word_suffix")
    )
    if falls_back and prefix + suffix:
        raise UnsupportedError("byte_fallback together with a prefix or a suffix for subwords")
    flags = np.zeros(count, np.uint8)
    flags[list(_raw_bytes(settings))] |= _RAW_BYTE
    flags[[x["id"] for x in settings["added_tokens"] if x["special"]]] |= _SPECIAL
    options = _FUSES_UNKNOWN * model.get("fuse_unk", 0)
    options += _TRIES_WHOLE_WORD * model.get("ignore_merges", 0)
    numbers = _MODELS.index(model["type"]), options, _unknown(model, ids)
    merges: Sequence[Sequence[str]] = model.get("merges", ())
    return b"".join(
        [
            tables.array(flags),
            *map(tables.number, (*numbers, min(model.get("max_input_chars_per_word", 0), NONE))),
            tables.trie({text.encode(): at for text, at in ids.items()}),
            tables.text(prefix.encode()),
            tables.text(suffix.encode()),
            tables.words([ids.get(f"<0x{x:02X}>", NONE) for x in range(256 if falls_back else 0)]),
            tables.words([ids[left + right[len(prefix) :]] for left, right in merges]),
            tables.pair_table({(ids[a], ids[b]): rank for rank, (a, b) in enumerate(merges)}),
            tables.array(np.array(_scores(model, count), "<f8")),
        ]
    )


def _unknown(model: Settings, ids: Mapping[str, int]) -> int:
    if model["type"] == "Unigram":
        return NONE if model["unk_id"] is None else int(model["unk_id"])
    if model["unk_token"] is not None and model["unk_token"] not in ids:
        raise UnsupportedError(f"an unk_token, {model['unk_token']!r}, that its vocabulary lacks")
    return ids.get(model["unk_token"], NONE)


def _scores(model: Settings, count: int) -> list[float]:
    if model["type"] != "Unigram":
        return []
    scores = [score for _, score in model["vocab"]]
    return [*scores, *[0] * (count - len(scores)), min(scores) - _UNKNOWN_PENALTY]


def spelling_tables(settings: Settings | None, original: Any, cleans_up: bool) -> bytes:
    """`original` is the tokenizer of `tokenizers`. Without settings, the tables are empty."""
    if settings is None:
        return 2 * tables.strings([]) + tables.text(b"") + tables.number(NONE) + tables.strings([])
    tokens = [original.id_to_token(at) for at in range(count_ids(settings))]
    decoders, stripped = list(parts_of(settings["decoder"], "decoders")), NONE
    kinds = "".join(f"{x['type']} " for x in decoders)
    if kinds == "ByteLevel ":
        first = later = _from_byte_chars(original, tokens)
    elif _DECODERS.fullmatch(kinds):
        if kinds.endswith("Fuse Strip "):
            stripped = _stripped_byte(decoders.pop())
            parts = {**settings, "decoder": {"type": "Sequence", "decoders": decoders}}
            original = characters.loaded(**parts)
        first, later = _by_trial(original, tokens, _raw_bytes(settings))
    else:
        raise UnsupportedError(f"the decoder {' then '.join(kinds.split())}")
    texts = tables.strings(later) + tables.strings([] if first == later else first)
    missing, tightened = bytes(x is None for x in tokens), _CLEANED_UP if cleans_up else ()
    return texts + tables.text(missing) + tables.number(stripped) + tables.strings(tightened)


def _stripped_byte(settings: Settings) -> int:
    if settings["start"] > 1 or settings["stop"] or not settings["content"].isascii():
        raise UnsupportedError("a decoder that strips more than one byte, from the start")
    return ord(settings["content"]) if settings["start"] else NONE


def _from_byte_chars(original: Any, tokens: Sequence[str | None]) -> list[bytes]:
    byte_of = {char: byte for byte, char in enumerate(characters.byte_chars())}
    alone = original.decode_batch([[at] for at in range(len(tokens))], skip_special_tokens=False)
    return [
        bytes(map(byte_of.__getitem__, token))
        if token and "\ufffd" in text and set(token) <= byte_of.keys()
        else text.encode()
        for token, text in zip(tokens, alone, strict=True)
    ]


def _by_trial(
    original: Any, tokens: Sequence[str | None], raw: Mapping[int, bytes]
) -> tuple[list[bytes], list[bytes]]:
    """Decodes each token alone, and after another one."""
    lead = next(at for at, token in enumerate(tokens) if token and at not in raw)

    def after(*before: int) -> list[bytes]:
        trials = [before, *((*before, at) for at in range(len(tokens)))]
        known, *texts = original.decode_batch(trials, skip_special_tokens=False)
        return [raw.get(at) or text.removeprefix(known).encode() for at, text in enumerate(texts)]

    return after(), after(lead)
