"""Translates normalizers, added tokens and pre-tokenizers into the steps of csrc/text/steps.h."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ingot.errors import UnsupportedError
from ingot.tasks.tokenizer import characters, tables
from ingot.tasks.tokenizer.automata import automaton
from ingot.tasks.tokenizer.patterns import Alternation, OneOf, Pattern, Repetition, literal, parse
from ingot.tasks.tokenizer.sentencepiece import grapheme_tables

Settings: TypeAlias = Mapping[str, Any]
"""A part of a `tokenizer.json`."""

_MOST_STEPS = 40
_UNLESS_THERE, _ONLY_AT_START = 1, 2
_LEFT, _RIGHT, _WHOLE_WORD = 1, 2, 4
_SPACE, _WORD = 1, 2
_ITSELF = b"\xff"
_JOINS = {
    "Isolated": (),
    "Removed": (),
    "Contiguous": ((False, False), (True, True)),
    "MergedWithPrevious": ((False, True),),
    "MergedWithNext": ((True, False),),
}
"""For each way to split: which neighbours stay together, by whether each is a match."""
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DECOMPOSITIONS = {"NFD": "NFD", "NFKD": "NFKD", "NFC": "NFD", "NFKC": "NFKD"}


class _Kind(enum.IntEnum):
    MAP_CHARS, MAP_BYTES, REORDER, COMPOSE, MAP_GRAPHEMES = range(5)
    REPLACE, PREPEND, STRIP, SPLIT, ADDED = range(5, 10)


@dataclass(frozen=True)
class _Step:
    kind: _Kind
    tables: bytes
    options: int = 0


def parts_of(settings: Settings | None, key: str) -> Iterator[Settings]:
    """Flattens any Sequence, whose parts are under `key`."""
    if settings and settings["type"] == "Sequence":
        yield from (part for inner in settings[key] for part in parts_of(inner, key))
    elif settings:
        yield settings


def step_tables(settings: Settings, normalizer: Any) -> list[bytes]:
    """`normalizer` is that of `tokenizers`, or None."""
    normalizers = list(parts_of(settings["normalizer"], "normalizers"))
    splitters = list(parts_of(settings["pre_tokenizer"], "pretokenizers"))
    for at, splitter in enumerate(splitters):
        # `tokenizers` decides that by offsets in the original text, which are not kept here.
        if splitter.get("prepend_scheme") == "first" and (normalizers or _rewrites(splitters[:at])):
            raise UnsupportedError("Metaspace with the prepend_scheme 'first', after a normalizer")
    raw = {x["content"]: x for x in settings["added_tokens"] if not x["normalized"]}
    normalized = {
        normalizer.normalize_str(x["content"]) if normalizer else x["content"]: x
        for x in settings["added_tokens"]
        if x["normalized"]
    }
    steps = [
        _added(raw),  # It is always there, since the first step finds out what text is plain.
        *(x for part in normalizers for x in _normalizer(part)),
        *([_added(normalized)] if normalized else []),
        *(x for part in splitters for x in _splitter(part)),
    ]
    if len(steps) > _MOST_STEPS:
        raise UnsupportedError(f"more than {_MOST_STEPS} steps before its model")
    return [tables.number(x.kind) + tables.number(x.options) + x.tables for x in steps]


def rewritten_special_tokens(settings: Settings) -> list[str]:
    """Those that are looked for in a normalizer's result, whose bytes have no flag for plain."""
    normalizes = any(parts_of(settings["normalizer"], "normalizers"))
    tokens = settings["added_tokens"] if normalizes else ()
    return [x["content"] for x in tokens if x["special"] and x["normalized"]]


def _rewrites(splitters: Sequence[Settings]) -> bool:
    return any(x["type"] in ("Metaspace", "ByteLevel") for x in splitters)


def _added(tokens: Mapping[str, Settings]) -> _Step:
    kept = {text.encode(): x for text, x in tokens.items() if text}
    options = bytes(
        _LEFT * x["lstrip"] + _RIGHT * x["rstrip"] + _WHOLE_WORD * x["single_word"]
        for x in kept.values()
    )
    kinds = np.zeros(characters.CODE_POINTS, np.uint8)
    if any(x & (_LEFT | _RIGHT) for x in options):
        kinds[characters.dropped_by("WhitespaceSplit")] = _SPACE
    if any(x & _WHOLE_WORD for x in options):
        kinds[characters.beside("Whitespace", "a")] = _WORD
    found = tables.words([x["id"] for x in kept.values()]) + tables.text(options)
    keys = tables.trie({text: at for at, text in enumerate(kept)})
    return _Step(_Kind.ADDED, found + keys + tables.char_table(kinds))


def _normalizer(settings: Settings) -> Iterator[_Step]:
    match settings["type"]:
        case "Lowercase" | "StripAccents" | "Nmt":
            yield _map(characters.replacements(settings))
        case kind if kind in _DECOMPOSITIONS:
            classes = tables.char_table(characters.combining_classes())
            yield _map(characters.replacements({"type": _DECOMPOSITIONS[kind]}))
            yield _Step(_Kind.REORDER, classes)
            if kind.endswith("C"):
                yield _Step(_Kind.COMPOSE, tables.pair_table(characters.composites()) + classes)
        case "BertNormalizer":
            yield from _bert_normalizer(settings)
        case "Precompiled":
            yield _Step(_Kind.MAP_GRAPHEMES, grapheme_tables(settings["precompiled_charsmap"]))
        case "Replace":
            yield _replace(_pattern(settings["pattern"]), settings["content"])
        case "Prepend":
            yield _Step(_Kind.PREPEND, tables.text(settings["prepend"].encode()))
        case "Strip":
            spaces = tables.char_table(characters.dropped_by("WhitespaceSplit") * _SPACE)
            sides = _LEFT * settings["strip_left"] + _RIGHT * settings["strip_right"]
            yield _Step(_Kind.STRIP, spaces, sides)
        case "ByteLevel":
            yield _map_bytes()
        case kind:
            raise UnsupportedError(f"the normalizer {kind}")


def _bert_normalizer(settings: Settings) -> Iterator[_Step]:
    """It works on each character alone, but for the decomposition before accents are stripped."""
    strips = settings["lowercase" if settings["strip_accents"] is None else "strip_accents"]
    if not strips:
        yield _map(characters.replacements(settings))
        return
    yield _map(characters.replacements({**settings, "strip_accents": False, "lowercase": False}))
    yield from _normalizer({"type": "NFD"})
    rest = characters.replacements({**settings, "clean_text": False, "handle_chinese_chars": False})
    gone = characters.replacements({"type": "NFD"})
    yield _map({char: text for char, text in rest.items() if char not in gone})


def _splitter(settings: Settings) -> Iterator[_Step]:
    match settings["type"]:
        case "WhitespaceSplit":
            yield _split(Repetition(OneOf(characters.dropped_by("WhitespaceSplit"))), "Removed")
        case "Punctuation":
            yield _split(OneOf(characters.dropped_by("Punctuation")), settings["behavior"])
        case "BertPreTokenizer":
            yield from _splitter({"type": "WhitespaceSplit"})
            yield from _splitter({"type": "Punctuation", "behavior": "Isolated"})
        case "Whitespace":
            runs = (Repetition(OneOf(characters.beside("Whitespace", x))) for x in "a.")
            yield _split(Alternation(tuple(runs)), "Removed", is_inverted=True)
        case "Digits":
            behavior = "Isolated" if settings["individual_digits"] else "Contiguous"
            yield _split(OneOf(characters.beside("Digits", "1")), behavior)
        case "CharDelimiterSplit":
            yield _split(literal(settings["delimiter"]), "Removed")
        case "Split":
            yield _split(_pattern(settings["pattern"]), settings["behavior"], settings["invert"])
        case "Metaspace":
            yield from _metaspace(settings["replacement"], settings)
        case "ByteLevel":
            if settings["add_prefix_space"]:
                yield _Step(_Kind.PREPEND, tables.text(b" "), _UNLESS_THERE)
            if settings["use_regex"]:
                yield _split(parse(_GPT2_WORDS, characters.matched_by), "Isolated")
            yield _map_bytes()
        case kind:
            raise UnsupportedError(f"the pre-tokenizer {kind}")


def _metaspace(mark: str, settings: Settings) -> Iterator[_Step]:
    yield _map({" ": mark})
    if settings["prepend_scheme"] != "never":
        options = _UNLESS_THERE + _ONLY_AT_START * (settings["prepend_scheme"] == "first")
        yield _Step(_Kind.PREPEND, tables.text(mark.encode()), options)
    if settings["split"]:
        yield _split(literal(mark), "MergedWithNext")


def _pattern(settings: Settings) -> Pattern:
    if "String" in settings:
        return literal(settings["String"])
    return parse(settings["Regex"], characters.matched_by)


def _map(replaced: Mapping[str, str]) -> _Step:
    """A replacement refers to its character, so that whole ranges share one."""
    numbers, chosen = {_ITSELF: 0}, np.zeros(characters.CODE_POINTS, np.uint32)
    for char, text in replaced.items():
        general = text.encode().replace(char.encode(), _ITSELF)
        chosen[ord(char)] = numbers.setdefault(general, len(numbers))
    return _Step(_Kind.MAP_CHARS, tables.strings(list(numbers)) + tables.char_table(chosen))


def _map_bytes() -> _Step:
    return _Step(_Kind.MAP_BYTES, tables.words(list(map(ord, characters.byte_chars()))))


def _replace(pattern: Pattern, content: str) -> _Step:
    return _Step(_Kind.REPLACE, tables.text(content.encode()) + automaton(pattern))


def _split(pattern: Pattern, behavior: str, is_inverted: bool = False) -> _Step:
    joins = _JOINS[behavior]
    bits = [2 + 2 * (before != is_inverted) + (after != is_inverted) for before, after in joins]
    bits += [int(not is_inverted)] if behavior == "Removed" else []
    return _Step(_Kind.SPLIT, automaton(pattern), sum(1 << bit for bit in bits))
