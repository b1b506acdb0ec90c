"""Unicode's tables, found by asking `tokenizers` about every character.

Its parts follow several versions of Unicode, none of which need be Python's.
"""

import functools
import importlib
import itertools
import json
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ingot.errors import IngotError
from ingot.ir.dtypes import Array

CODE_POINTS = sys.maxunicode + 1
CharSet: TypeAlias = Array
"""A bool for each code point."""
_SURROGATES = range(0xD800, 0xE000)


def hf_package(name: str = "tokenizers") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise IngotError("a tokenizer needs the hf extra; pip install transformers") from None


def loaded(**parts: Any) -> Any:
    """Makes a tokenizer of `tokenizers` from parts of a `tokenizer.json`."""
    empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    return hf_package().Tokenizer.from_str(json.dumps(empty | parts))


@functools.cache
def _everything() -> str:
    codes = itertools.chain(range(_SURROGATES.start), range(_SURROGATES.stop, CODE_POINTS))
    return "".join(map(chr, codes))


def set_of(chars: str) -> CharSet:
    found = np.zeros(CODE_POINTS, bool)
    found[np.frombuffer(chars.encode("utf-32-le"), "<u4")] = True
    return found


@functools.cache
def matched_by(pattern: str) -> CharSet:
    """The characters that a pattern for one character matches, in Oniguruma's dialect."""
    remover = hf_package().normalizers.Replace(hf_package().Regex(f"(?:{pattern})+"), "")
    return set_of(_everything()) & ~set_of(remover.normalize_str(_everything()))


@functools.cache
def with_property(pattern: str) -> CharSet:
    """The same for the package `regex`, which knows more of Unicode's properties."""
    return set_of("".join(hf_package("regex").findall(f"(?:{pattern})+", _everything())))


@functools.cache
def dropped_by(kind: str) -> CharSet:
    """The characters that a pre-tokenizer leaves out."""
    settings = {"type": kind, "behavior": "Removed"}
    pieces = loaded(pre_tokenizer=settings).pre_tokenizer.pre_tokenize_str(_everything())
    return set_of(_everything()) & ~set_of("".join(piece for piece, _ in pieces))


@functools.cache
def beside(kind: str, member: str) -> CharSet:
    """The characters of `member`'s class, for a pre-tokenizer that cuts where the class changes."""
    splitter = loaded(pre_tokenizer={"type": kind, "individual_digits": False}).pre_tokenizer
    runs = [piece for piece, _ in splitter.pre_tokenize_str(_everything())]
    return set_of("".join(x for x in runs if len(splitter.pre_tokenize_str(member + x[0])) == 1))


def replacements(normalizer: Mapping[str, Any]) -> Mapping[str, str]:
    """What a normalizer makes of each character that it changes."""
    return _replacements(json.dumps(normalizer))


@functools.cache
def _replacements(settings: str) -> Mapping[str, str]:
    normalizer = loaded(normalizer=json.loads(settings)).normalizer
    found: dict[str, str] = {}
    chars, block = _everything(), 1024
    for start in range(0, len(chars), block):
        part = chars[start : start + block]
        if normalizer.normalize_str(part) != part:
            found |= {x: new for x in part if (new := normalizer.normalize_str(x)) != x}
    return found


@functools.cache
def combining_classes() -> Array:
    """Numbers in the order of the canonical combining classes. A starter has 0."""
    decompose, composite = (
        hf_package().normalizers.NFD().normalize_str,
        replacements({"type": "NFD"}),
    )
    # Marks of the highest and the lowest class stay in this order only around a starter.
    high, low = "\u0345", "\u0334"

    def are_starters(chars: str) -> bool:
        probe = "".join(f"a{high}{x}{low}" for x in chars)
        return bool(decompose(probe) == probe)

    simple, block = "".join(x for x in _everything() if x not in composite), 256
    parts = (simple[start : start + block] for start in range(0, len(simple), block))
    marks = [x for part in parts if not are_starters(part) for x in part if not are_starters(x)]
    ordered = decompose("".join(marks))
    classes, current = np.zeros(CODE_POINTS, np.uint8), 1
    for before, mark in itertools.pairwise(ordered[0] + ordered):
        current += decompose(mark + before) != mark + before
        classes[ord(mark)] = current
    return classes


@functools.cache
def composites() -> Mapping[tuple[int, int], int]:
    """What canonical composition makes of a starter and the next character."""
    compose = hf_package().normalizers.NFC().normalize_str
    return {
        (ord(starter), ord(parts[-1])): ord(whole)
        for whole, parts in replacements({"type": "NFD"}).items()
        if compose(whole) == whole and len(starter := compose(parts[:-1])) == 1
    }


@functools.cache
def byte_chars() -> str:
    """The character by which a byte-level vocabulary writes each byte."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = itertools.count(0x100)
    return "".join(chr(byte if byte in printable else next(spare)) for byte in range(256))
