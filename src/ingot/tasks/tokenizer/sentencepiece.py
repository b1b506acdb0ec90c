"""SentencePiece's precompiled map of characters, and the graphemes that it is applied to."""

import base64
import functools

import numpy as np

from ingot.tasks.tokenizer import characters, patterns, tables
from ingot.tasks.tokenizer.automata import automaton
from ingot.tasks.tokenizer.characters import CharSet

_LONGEST_KEY = 5
"""SHORT_GRAPHEME of rewriting.h: no longer text is looked up."""
_HANGUL = "{L}*(?:{V}+|{LV}{V}*|{LVT}){T}*|{L}+|{T}+"
_EMOJI = "{picture}(?:{Extend}*{ZWJ}{picture})*"
_CONJUNCT = "{consonant}(?:{mark}*{linker}{mark}*{consonant})+"
_CORE = f"(?:{_HANGUL}|{{RI}}{{RI}}|{_EMOJI}|{_CONJUNCT}|{{other}})"
_GRAPHEME = f"\r\n|{{control}}|{{prefix}}*{_CORE}{{suffix}}*"
"""An extended grapheme cluster, as in Unicode's annex 29."""
_ACUTE = "\u0301"


def _joining(context: str) -> CharSet:
    """The characters that, put in `context`, make its cluster of © and an acute a longer one.

    `regex` may follow a newer Unicode than `tokenizers`, so that is asked. With a map of © to
    nothing, it drops the acute only from a cluster that is short and starts with ©.
    """
    first, last = "©".encode()
    units = np.zeros(1024, "<u4")
    units[0] = 256 << 10
    units[256 ^ first] = first | (256 ^ first ^ 512) << 10
    units[512 ^ last] = last | 1 << 8 | (512 ^ last ^ 768) << 10
    units[768] = 1 << 31
    precompiled = units.nbytes.to_bytes(4, "little") + units.tobytes() + b"\0"
    normalize = characters.hf_package().normalizers.Precompiled(precompiled).normalize_str

    def is_joined(char: str) -> bool:
        text = context.format(char)
        return bool(normalize(text).count(_ACUTE) == text.count(_ACUTE))

    likely = characters.with_property(r"[\p{M}\p{S}\p{Cf}\p{ExtPict}]|\P{GCB=Other}")
    chars = map(chr, np.flatnonzero(likely))
    return characters.set_of("".join(x for x in chars if is_joined(x)))


@functools.cache
def _graphemes() -> bytes:
    having, suffix = characters.with_property, _joining(f"©{_ACUTE}{{}}")
    sets = {x: having(rf"\p{{GCB={x}}}") for x in ("L", "V", "T", "LV", "LVT", "RI", "ZWJ")}
    control = having(r"[\p{GCB=Control}\r\n]")
    sets |= {
        "control": control,
        "other": ~control,
        "prefix": _joining(f"{{}}©{_ACUTE}"),
        "suffix": suffix,
        "picture": _joining(f"{{}}\u200d©{_ACUTE}"),
        "Extend": having(r"\p{GCB=Extend}") & suffix,
        "consonant": having(r"\p{InCB=Consonant}"),
        "linker": having(r"\p{InCB=Linker}") & suffix,
        "mark": having(r"[\p{InCB=Extend}\p{InCB=Linker}]") & suffix,
    }
    text = _GRAPHEME.format_map({name: f"[{name}]" for name in sets})
    return automaton(patterns.parse(text, lambda bracket: sets[bracket[1:-1]]))


def _short_keys(precompiled: bytes) -> dict[bytes, bytes]:
    """Reads the double-array trie of Darts, which is followed by the replacements."""
    size = int.from_bytes(precompiled[:4], "little")
    units, pool = np.frombuffer(precompiled, "<u4", size // 4, 4), precompiled[4 + size :]
    offsets, labels = units >> 10 << ((units & 1 << 9) >> 6), units & (1 << 31 | 0xFF)
    every_byte = np.arange(1, 256)
    found, pending = {}, [(b"", int(offsets[0]))]
    for key, base in pending:
        for byte in every_byte[labels[base ^ every_byte] == every_byte].tolist():
            longer, child = key + bytes([byte]), base ^ byte
            inner = child ^ int(offsets[child])
            if units[child] >> 8 & 1:
                start = int(units[inner]) & 2**31 - 1
                found[longer] = pool[start : pool.index(0, start)]
            elif len(longer) < _LONGEST_KEY:  # The shortest key wins, so none below another counts.
                pending.append((longer, inner))
    return found


def grapheme_tables(encoded: str) -> bytes:
    replaced = _short_keys(base64.b64decode(encoded))
    numbers = {text: at for at, text in enumerate(dict.fromkeys(replaced.values()))}
    keys = tables.trie({key: numbers[text] for key, text in replaced.items()})
    return tables.strings(list(numbers)) + keys + _graphemes()
