"""Compiles a `tokenizer.json` into the tables that csrc/text/ runs on."""

NAMESPACE = "ingot_text"
"""That of its custom class and operators."""
