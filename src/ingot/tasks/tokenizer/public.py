"""`ingot.Tokenizer`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ingot.capture.file_kinds import HUB
from ingot.capture.hf.loading import reported
from ingot.capture.hf.repository import Repository
from ingot.errors import FormatError, IngotError, UnsupportedError
from ingot.lower.diagnostics import first_line
from ingot.runtime.texts import joined_texts
from ingot.tasks.sizes import size_from
from ingot.tasks.tokenizer import characters
from ingot.tasks.tokenizer.compiling import compile_tokenizer
from ingot.tasks.tokenizer.library import Tables
from ingot.tasks.tokenizer.steps import rewritten_special_tokens

_FILE = "tokenizer.json"


class Tokens(NamedTuple):
    input_ids: Tensor
    attention_mask: Tensor


class Tokenizer(nn.Module):
    """A tokenizer that compiles along with the module that holds it. Text is UTF-8, as uint8.

    `source` is a model's name or folder, a `tokenizer.json`, or a tokenizer of `tokenizers` or
    `transformers`. It cuts a text to `max_length` tokens, by default as that file says. The tables
    for `decode` can be left out.
    """

    def __init__(
        self,
        source: Any,
        *,
        max_length: int | Literal["saved"] | None = "saved",
        decodes: bool = True,
    ) -> None:
        super().__init__()
        if max_length not in ("saved", None) and (type(max_length) is not int or max_length < 1):
            raise IngotError(f"max_length is {max_length!r}; give a number of tokens, or None")
        is_named = isinstance(source, str | os.PathLike)
        name = os.fspath(source) if is_named else getattr(source, "name_or_path", "") or "the model"
        original = _read(name) if is_named else getattr(source, "backend_tokenizer", source)
        if not isinstance(original, characters.hf_package().Tokenizer):
            raise UnsupportedError(
                f"a {type(source).__name__} has no {_FILE}; give a model's name or folder, "
                "or tokenize outside the model"
            )
        truncation = original.truncation or {}
        side = getattr(source, "truncation_side", truncation.get("direction"))
        cleans_up = getattr(source, "clean_up_tokenization_spaces", False)
        cleans_up = cleans_up and type(original.model).__name__ != "BPE"
        tables = compile_tokenizer(
            original, name, keeps_end=side == "left", decodes=decodes, cleans_up=cleans_up
        )
        self.tables = Tables(torch.frombuffer(bytearray(tables), dtype=torch.uint8))
        self._rewritten = rewritten_special_tokens(json.loads(original.to_str()))
        self.max_length = truncation.get("max_length") if max_length == "saved" else max_length
        self.pad_id = getattr(source, "pad_token_id", 0) or (original.padding or {}).get(
            "pad_id", 0
        )

    @staticmethod
    def join(texts: Sequence[str | bytes]) -> tuple[Tensor, Tensor]:
        """Gives the bytes of all the texts, and the length of each."""
        text, lengths = joined_texts(texts)
        return torch.tensor(text), torch.tensor(lengths)

    def forward(self, text: Tensor, lengths: Tensor) -> Tokens:
        """Encodes joined texts, and pads them on the right to the longest."""
        ids, counts = self.encode_joined(text, lengths)
        longest = size_from(torch.cat([counts, counts.new_zeros(1)]).max(), 0, self.max_length)
        return padded(ids, counts.cumsum(0) - counts, counts, longest, self.pad_id)

    def encode(
        self, text: Tensor | str, *, template: bool = True, plain: Tensor | None = None
    ) -> Tensor:
        """Gives the ids of one text. Where `plain` is set, its bytes give no special token."""
        text = text if isinstance(text, Tensor) else self.join([text])[0]
        lengths = torch.full((1,), text.numel(), dtype=torch.int64)
        ids, counts = self.encode_joined(text, lengths, template=template, plain=plain)
        return (
            ids.narrow(0, 0, size_from(counts[0], 0, self.max_length)) if self.max_length else ids
        )

    def encode_joined(
        self, text: Tensor, lengths: Tensor, *, template: bool = True, plain: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Gives the ids of all texts, which zeros may follow, and the count of each."""
        if plain is not None and self._rewritten:
            raise UnsupportedError(
                f"the special token {self._rewritten[0]!r} is normalized, so it cannot be told "
                f'from the same text in a message; set its "normalized" to false in {_FILE}'
            )
        limit = self.max_length or 0
        room = limit * lengths.numel()
        if not limit:
            room = size_from(self.tables.encode(text, lengths, plain, 0, 0, template)[1].sum())
        ids, counts = self.tables.encode(text, lengths, plain, room, limit, template)
        return ids, counts

    def decode(self, ids: Tensor, *, special: bool = False, partial: bool = False) -> Tensor:
        """Gives the text of some ids, with the `special` tokens or without.

        If `partial`, it holds back the end of the text where more ids could still change that.
        """
        size = self.tables.decode(ids, 0, special, partial)[1]
        torch._check(size >= 0)  # type: ignore[no-untyped-call,unused-ignore]
        text: Tensor = self.tables.decode(ids, size, special, partial)[0]
        return text


def padded(ids: Tensor, starts: Tensor, counts: Tensor, longest: int, pad_id: int) -> Tokens:
    """Gives a row to each stretch of `ids`."""
    places = torch.arange(longest)
    is_token = places < counts[:, None]
    rows = ids[torch.where(is_token, starts[:, None] + places, 0)]
    return Tokens(torch.where(is_token, rows, pad_id), is_token.long())


def _read(name: str) -> Any:
    path = Path(name.removeprefix(HUB)).expanduser()
    if not path.is_file():
        repository = Repository.named(name)
        with reported(repository, "the tokenizer of "):
            if not repository.has_any(_FILE):
                made = repository.load(repository.transformers.AutoTokenizer)
                return getattr(made, "backend_tokenizer", made)
            path = repository.path(_FILE)
    try:
        return characters.hf_package().Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except IngotError:
        raise
    except Exception as error:  # `tokenizers` raises plain exceptions.
        raise FormatError(f"cannot read {path} as a {_FILE} ({first_line(error)})") from None
