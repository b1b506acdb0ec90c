"""llama.cpp at 8 bits, where its `llama-bench` is on the PATH."""

import json
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any


def decoder(
    model: Any, folder: Path, threads: int, depth: int, count: int
) -> Callable[[], float] | None:
    """What gives the seconds that it takes for a token, after a prompt of `depth`."""
    if not (program := shutil.which("llama-bench")):
        return None
    _write(model, folder / "model.gguf")
    flags = {"m": folder / "model.gguf", "t": threads, "p": 0, "d": depth, "n": count, "r": 1}
    command = [program, "-o", "json", *(str(x) for k, v in flags.items() for x in (f"-{k}", v))]

    def seconds() -> float:
        printed = subprocess.run(command, capture_output=True, check=True).stdout
        return 1 / json.loads(printed)[0]["avg_ts"]

    return seconds


def _write(model: Any, file: Path) -> None:
    """Enough to be timed: it has no vocabulary, and its rotary pairs are not reordered."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for path, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        values = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(path, try_suffixes=(".weight",)), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
