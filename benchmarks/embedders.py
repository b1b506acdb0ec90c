"""Sentence embeddings as a user of ONNX Runtime computes them. It imports no PyTorch."""

from typing import Any

import numpy as np

from benchmarks import text

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def sentences() -> list[str]:
    return [*text.sentences(), *text.sentences(text.for_calibration())][:256]


def library_tokenizer(name: str) -> Any:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def pooled(states: Any, mask: Any) -> Any:
    sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def in_batches(session: Any, tokenizer: Any, texts: list[str], size: int) -> Any:
    """Sorted by their tokens, so that little of a batch is padding."""
    tokens = [x.ids for x in tokenizer.encode_batch_fast(texts)]
    order, rows = np.argsort([-len(x) for x in tokens]), np.empty((len(texts), 384), np.float32)
    for start in range(0, len(texts), size):
        chosen = order[start : start + size]
        ids = np.zeros((len(chosen), len(tokens[chosen[0]])), np.int64)
        for row, at in zip(ids, chosen, strict=True):
            row[: len(tokens[at])] = tokens[at]
        mask = (ids != 0).astype(np.int64)
        rows[chosen] = pooled(
            session.run(None, {"input_ids": ids, "attention_mask": mask})[0], mask
        )
    return rows
