"""Puts a tokenizer's tables together, in the order in which csrc/text/tokenizer.c reads them."""

import json
from typing import Any

from ingot.errors import UnsupportedError
from ingot.tasks.tokenizer import characters, tables
from ingot.tasks.tokenizer.steps import Settings, step_tables
from ingot.tasks.tokenizer.vocabulary import model_tables, spelling_tables

_VERSION = 1


def compile_tokenizer(
    original: Any, name: str, *, keeps_end: bool, decodes: bool, cleans_up: bool
) -> bytes:
    """`original` is a tokenizer of `tokenizers`. With `keeps_end`, truncation cuts the start."""
    # Its own text has every default filled in, and none of the older forms.
    settings = json.loads(original.to_str())
    try:
        model, steps = model_tables(settings), step_tables(settings, original.normalizer)
        spellings = spelling_tables(settings if decodes else None, original, cleans_up)
        before, after = _template(settings)
    except UnsupportedError as part:
        raise UnsupportedError(
            f"the tokenizer of {name} has {part}, which Ingot does not support; "
            "tokenize outside the model, and pass it the ids"
        ) from None
    head = tables.number(_VERSION) + tables.number(len(steps))
    template = tables.words(before) + tables.words(after) + tables.number(keeps_end)
    return b"".join([head, model, *steps, template, spellings])


def _template(settings: Settings) -> tuple[list[int], list[int]]:
    """The tokens that the post-processor puts before and after a single text."""
    one_word = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    made = characters.loaded(model=one_word, post_processor=settings["post_processor"]).encode("a")
    if made.special_tokens_mask.count(0) != 1:
        raise UnsupportedError("a template that does not hold its text exactly once")
    at = made.special_tokens_mask.index(0)
    return made.ids[:at], made.ids[at + 1 :]
