"""llama.cpp with narrow weights. pip compiles llama-cpp-python for the CPU that installs it."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import instructions


class Context:
    def __init__(self, file: Path, threads: int, capacity: int) -> None:
        import llama_cpp as llama

        llama.llama_backend_init()
        features = re.findall(r"(\w+) = 1", llama.llama_print_system_info().decode())
        instructions.require_fair(instructions.widest_in(features) or instructions.SETS[0])
        loaded = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = threads
        settings.n_ctx = capacity
        self._llama, self._context = llama, llama.llama_init_from_model(loaded, settings)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded))

    def begin(self, prompt: list[int]) -> None:
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), True)
        self.read(prompt)

    def read(self, tokens: list[int]) -> None:
        llama = self._llama
        array = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(self._context, llama.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp could not decode")
        llama.llama_synchronize(self._context)

    def logits(self) -> Any:
        last = self._llama.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(last, (self._vocabulary,))


def decoder(
    model: Any, file: Path, threads: int, prompt: list[int], count: int
) -> Callable[[], float]:
    """What gives the seconds that it takes for a token, after the prompt. It writes `file`."""
    write(model, file)
    context = Context(file, threads, len(prompt) + count)

    def seconds() -> float:
        context.begin(prompt)
        start = time.perf_counter()
        for token in range(count):
            context.read([token])
        return (time.perf_counter() - start) / count

    return seconds


def write(model: Any, file: Path) -> None:
    """Enough to be timed: it has no vocabulary, and its rotary pairs are not reordered.

    The file's stem names the format, such as Q8_0.
    """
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
        narrow = "Q8_0" if "embed_tokens" in path and file.stem != "F32" else file.stem
        kind = gguf.GGMLQuantizationType[narrow if weight.ndim == 2 else "F32"]
        values = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(path, try_suffixes=(".weight",)), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
