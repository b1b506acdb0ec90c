"""Tiny models with random weights, saved as on the hub, and what runs their builds."""

import json
import subprocess

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from tests.helpers.tokenizers import KINDS

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 48, "initializer_range": 0.3}
LABELS = {0: 'a "quoted" */ label', 1: "naïve", 2: "100%s"}


def saved(folder, kind, processor=None, **settings):
    """Returns the source. Without an image processor, the model gets a tokenizer."""
    torch.manual_seed(0)
    if processor is None:
        processor = transformers.PreTrainedTokenizerFast(
            tokenizer_object=KINDS["bert"](), pad_token="<unk>"
        )
        settings = {"vocab_size": len(processor), "max_position_embeddings": 40} | settings
    model = getattr(transformers, kind)
    model(model.config_class(id2label=LABELS, **settings)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return f"hf:{folder}"


def add_modules(folder, pooling, dense):
    """Makes it a model of sentence-transformers, which ends with `dense`, tanh and a norm."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3": "Normalize"}
    sizes = {"in_features": dense.in_features, "out_features": dense.out_features, "bias": True}
    files = {
        "modules.json": [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{x}"}
            for at, (path, x) in enumerate(kinds.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 24, "do_lower_case": False},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, **pooling},
        "2_Dense/config.json": sizes | {"activation_function": "torch.nn.modules.activation.Tanh"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    weights = {f"linear.{name}": x for name, x in dense.state_dict().items()}
    save_file(weights, folder / "2_Dense/model.safetensors")


def picture(height, width):
    """Smooth blobs with a little noise."""
    noise = np.random.default_rng(height)
    blobs = Image.fromarray(noise.integers(240, size=(5, 7, 3), dtype=np.uint8))
    smooth = np.asarray(blobs.resize((width, height), Image.BILINEAR))
    return Image.fromarray(smooth + noise.integers(16, size=smooth.shape, dtype=np.uint8))


def run_example(out, *arguments, given=b""):
    """The lines that the build's C program prints."""
    if not (out / "example").exists():
        command = [
            "cc",
            "-Wall",
            "-Wextra",
            "-Werror",
            "example.c",
            "libmodel.a",
            "-lm",
            "-pthread",
        ]
        subprocess.run([*command, "-o", "example"], cwd=out, check=True)
    command = [out / "example", out / "model.ingot", *arguments]
    return subprocess.check_output(command, input=given).decode().splitlines()
