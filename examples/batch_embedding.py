"""Embeds the lines of a file on a Dask cluster, whose workers need no PyTorch and no compiler.

python examples/batch_embedding.py sentences.txt embeddings.npy [--scheduler ADDRESS]
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, LocalCluster

import ingot

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def embed(tokens: dict[str, np.ndarray], model: ingot.Model) -> np.ndarray:
    """What a worker runs: the mean of each sentence's states, scaled to a length of 1."""
    states = model(**tokens)["last_hidden_state"]
    sums = (states * tokens["attention_mask"][..., None].astype(states.dtype)).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def embed_all(
    client: Client, model: ingot.Model, tokenizer: Any, lines: Sequence[str], batch: int = 32
) -> np.ndarray:
    # Scattered, the weights travel to each worker once, not with each task.
    shared = client.scatter(model, broadcast=True, hash=False)
    parts = (list(lines[start : start + batch]) for start in range(0, len(lines), batch))
    tokens = (tokenizer(x, padding=True, truncation=True, return_tensors="np") for x in parts)
    return np.concatenate(client.gather(client.map(embed, list(map(dict, tokens)), model=shared)))


def local_cluster(workers: int = 2) -> LocalCluster:
    """Only this machine can reach it."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )


if __name__ == "__main__":
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=NAME, help="A name on Hugging Face, or a folder.")
    parser.add_argument("--scheduler", help="Without one, two workers start on this machine.")
    options = parser.parse_args()
    lines = options.sentences.read_text(encoding="utf-8").splitlines()
    # Dask already gives each core a task.
    model = ingot.compile(f"hf:{options.model}", threads=1)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    with Client(options.scheduler or local_cluster()) as client:
        np.save(options.out, embed_all(client, model, tokenizer, lines))
    print(f"Wrote {len(lines)} embeddings to {options.out}")
