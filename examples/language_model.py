"""Builds a language model whose cache is state, and has a C program generate text with it.

It shows the parts. For a whole program from text to text, there is the task `generate`.

python examples/language_model.py out "Why is the sky blue?" [--precision int8]
"""

import argparse
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ingot
from ingot.capture.hf.cache import CacheView, KeysAndValues, cached_layers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Generator(nn.Module):
    """A causal model of `transformers`, with its keys and values in buffers."""

    def __init__(self, model: Any, capacity: int = 2048) -> None:
        super().__init__()
        self.model, self.capacity = model.eval(), capacity
        layers = cached_layers(model, model(torch.zeros(1, 1, dtype=torch.int64), use_cache=True))
        self.cache = KeysAndValues(layers, 1, capacity)
        self.register_buffer("length", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens: Tensor) -> Tensor:
        """Appends tokens [1, n] to the text, and gives the logits [1, vocabulary] of the next."""
        positions = self.length + torch.arange(tokens.shape[1])
        visible = torch.arange(self.capacity) <= positions[:, None]
        logits = self.model(
            tokens,
            attention_mask=visible[None, None],
            position_ids=positions[None],
            past_key_values=CacheView(self.cache, positions[None], self.capacity),
            logits_to_keep=1,
        ).logits
        self.length += tokens.shape[1]
        return logits[:, 0]

    def entry_points(self) -> dict[str, Any]:
        """The arguments of `ingot.build` or `ingot.compile`."""
        some, one = torch.zeros(1, 8, dtype=torch.int64), torch.zeros(1, 1, dtype=torch.int64)
        length = torch.export.Dim("length", min=1, max=self.capacity)
        return {
            "source": {"prefill": self, "decode": self},
            "example_inputs": {"prefill": (some,), "decode": (one,)},
            "dynamic_shapes": {"prefill": ({1: length},)},
        }


def load(name: str = NAME) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)


def prompt_tokens(tokenizer: Any, question: str) -> list[int]:
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def build(model: Any, out: Path, precision: str = "float32") -> Path:
    """Gives the program, which takes the weights, a count and tokens, and prints more tokens."""
    ingot.build(**Generator(model).entry_points(), out=out, precision=precision)
    compiler, program = shlex.split(os.environ.get("CC") or "cc"), out / "generate"
    sources = [Path(__file__).with_suffix(".c"), out / "libmodel.a"]
    subprocess.run(
        [*compiler, "-O2", f"-I{out}", *sources, "-lm", "-pthread", "-o", program], check=True
    )
    return program


def generate(program: Path, prompt: list[int], count: int) -> list[int]:
    command = [program, program.with_name("model.ingot"), *map(str, (count, *prompt))]
    return list(map(int, subprocess.check_output(command).split()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("question")
    parser.add_argument("--precision", default="float32")
    options, (model, tokenizer) = parser.parse_args(), load()
    program = build(model, options.out.resolve(), options.precision)
    tokens = generate(program, prompt_tokens(tokenizer, options.question), 128)
    print(tokenizer.decode(tokens).partition(tokenizer.eos_token)[0])
