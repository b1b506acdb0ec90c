"""llama.cpp with narrow weights. pip compiles llama-cpp-python for the CPU that installs it."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import instructions


def decoder(
    model: Any, file: Path, threads: int, prompt: list[int], count: int
) -> Callable[[], float]:
    """What gives the seconds that it takes for a token, after the prompt.

    It writes `file`, whose stem names the format, such as Q8_0.
    """
    import llama_cpp as llama

    llama.llama_backend_init()
    features = re.findall(r"(\w+) = 1", llama.llama_print_system_info().decode())
    instructions.require_fair(instructions.widest_in(features) or instructions.SETS[0])
    _write(model, file)
    loaded = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = threads
    settings.n_ctx = len(prompt) + count
    context = llama.llama_init_from_model(loaded, settings)

    def decode(tokens: list[int]) -> None:
        array = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp could not decode")
        llama.llama_synchronize(context)

    def seconds() -> float:
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        decode(prompt)
        start = time.perf_counter()
        for token in range(count):
            decode([token])
        return (time.perf_counter() - start) / count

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
        # For a tied table of this width, llama-quantize keeps 8 bits too.
        narrow = "Q8_0" if "embed_tokens" in path else file.stem
        kind = gguf.GGMLQuantizationType[narrow if weight.ndim == 2 else "F32"]
        values = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(path, try_suffixes=(".weight",)), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
