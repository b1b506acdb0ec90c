"""Tasks that generate text, as each tool's users run them: greedily. It imports no PyTorch."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import embedders, llama_cpp

WHISPER, T5 = "openai/whisper-tiny", "google-t5/t5-small"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = (
    "translate English to German: The house at the end of the street has a small garden, "
    "where the children play every afternoon until it gets dark."
)
MESSAGES = [{"role": "user", "content": "Why is the sky blue? Explain it to a curious child."}]
TURN = 64
"""The tokens of an answer."""
Call = Callable[[], str]


def _ingot(file: str, threads: int) -> Any:
    from ingot import load

    return load(file, threads=threads)


def _without_converters() -> None:
    """CTranslate2 would import these for its converters, which would count as its memory."""
    for name in ("torch", "transformers"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def ingot_whisper(file: str, threads: int, arrays: Sequence[Any]) -> Call:
    model = _ingot(file, threads)
    return lambda: model(arrays[0], language="en")


def ctranslate2_whisper(file: str, threads: int, arrays: Sequence[Any]) -> Call:
    _without_converters()
    from faster_whisper import WhisperModel

    model = WhisperModel(file, "cpu", cpu_threads=threads, compute_type=Path(file).suffix[1:])
    plain = {"beam_size": 1, "temperature": 0, "without_timestamps": True}
    return lambda: "".join(x.text for x in model.transcribe(arrays[0], "en", **plain)[0])


def ingot_t5(file: str, threads: int, _: Sequence[Any]) -> Call:
    model = _ingot(file, threads)
    return lambda: model(SENTENCE, max_new_tokens=TURN)


def ctranslate2_t5(file: str, threads: int, _: Sequence[Any]) -> Call:
    _without_converters()
    from ctranslate2 import Translator

    model = Translator(file, intra_threads=threads, compute_type=Path(file).suffix[1:])
    tokenizer = embedders.library_tokenizer(T5)

    def translate() -> str:
        source = tokenizer.encode(SENTENCE).tokens
        (found,) = model.translate_batch([source], beam_size=1, max_decoding_length=TURN)
        return tokenizer.decode(list(map(tokenizer.token_to_id, found.hypotheses[0])))

    return translate


def ingot_chat(file: str, threads: int, _: Sequence[Any]) -> Call:
    model = _ingot(file, threads)

    def turn() -> str:
        model.stream("x")  # It begins another text, or the cache would still hold the prompt.
        return model(MESSAGES, max_new_tokens=TURN, min_new_tokens=TURN)

    return turn


def llama_cpp_chat(file: str, threads: int, arrays: Sequence[Any]) -> Call:
    """It gets the prompt's tokens and gives no text, so it is spared a little of the work."""
    prompt = arrays[0].tolist()
    context = llama_cpp.Context(Path(file), threads, len(prompt) + TURN)

    def turn() -> str:
        context.begin(prompt)
        for _ in range(TURN - 1):
            context.read([int(np.argmax(context.logits()))])
        return ""

    return turn


LOADERS = (ingot_whisper, ctranslate2_whisper, ingot_t5, ctranslate2_t5, ingot_chat, llama_cpp_chat)
