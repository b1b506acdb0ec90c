"""Defines the tokenizer's C as a custom class, as a user would."""

from typing import Any

import torch

from ingot.custom_ops.public import Library
from ingot.tasks.tokenizer import NAMESPACE
from ingot.toolchain.sources import CSRC

_library = Library(NAMESPACE, sources=CSRC / "text" / "tokenizer.c")

Tables: Any = _library.define_class(
    "Tokenizer(Tensor tables)", c="tokenizer", dtypes=torch.uint8, constant=True
)
_library.define(
    "Tokenizer.encode(Tensor text, Tensor lengths, Tensor? plain, SymInt room, int limit, "
    "bool has_template) -> (Tensor, Tensor)",
    c="tokenizer_encode",
    dtypes={"text": torch.uint8, "lengths": torch.int64, "plain": torch.bool},
    shape=lambda self, text, lengths, plain, room, *_: (lengths.new_empty(room), lengths),
)
_library.define(
    "Tokenizer.decode(Tensor ids, SymInt room, bool keeps_special, bool is_partial) "
    "-> (Tensor, int)",
    c="tokenizer_decode",
    dtypes=torch.int64,
    shape=lambda self, ids, room, *_: ids.new_empty(room, dtype=torch.uint8),
)
