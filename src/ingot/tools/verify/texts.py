"""Verifies a task that writes text, against the greedy `generate` of the model's own package."""

import difflib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot.capture.hf.loading import Loaded, has_decoder
from ingot.errors import InputError
from ingot.runtime import Model
from ingot.tasks.texts import tokenizer_of
from ingot.tools.subject import Subject
from ingot.tools.verify.report import Comparison, Divergence, Verification
from ingot.tools.verify.tolerances import LOW_PRECISION_LIMITS, limit_for

_PROMPT = "Once upon a time, there was"
_GREEDY: dict[str, Any] = {"max_new_tokens": 32, "do_sample": False, "num_beams": 1}
_RIVALS = 100
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_DIFFERS = "the texts differ"


def text_verification(subject: Subject, loaded: Loaded, samples: Sequence[Any]) -> Verification:
    is_spoken = loaded.module.main_input_name != "input_ids"
    if is_spoken and not samples:
        raise InputError("a transcription is verified on speech; give some, as with --inputs")
    labelled = {f"inputs {number}": x for number, x in enumerate(samples)}
    limit = LOW_PRECISION_LIMITS.get(subject.options.precision, limit_for(torch.float32))
    rows = []
    for label, sample in (labelled or {"the example": _PROMPT}).items():
        with torch.no_grad():
            compare = _transcribed if is_spoken else _generated
            found, expected, error = compare(subject.model, loaded, sample)
        note = "" if found == expected else f"{found!r}, where eager has {expected!r}"
        problem = f"{_DIFFERS}: {note}" if error > limit else ""
        rows.append(Comparison("task", label, {}, "text", error, 0, limit, problem, note))
    passed, choices = not any(x.problem for x in rows), tuple(subject.choices)
    divergence = None if passed else Divergence(_DIFFERS)
    return Verification(passed, tuple(rows), divergence, (), (), choices, "Errors of the texts")


def _transcribed(model: Model, loaded: Loaded, samples: Any) -> tuple[str, str, float]:
    """The error is the share of the words that differ."""
    found, repository = model(samples, num_beams=1), loaded.repository
    extractor = repository.load(repository.transformers.AutoFeatureExtractor)
    is_long = len(samples) > extractor.n_samples
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    given = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt", **whole)
    settings = {"return_timestamps": is_long, "return_segments": True, "num_beams": 1}
    (segments,) = loaded.module.generate(given.input_features, **settings)["segments"]
    end, tokenizer = loaded.module.generation_config.eos_token_id, tokenizer_of(loaded)
    expected = "".join(tokenizer.decode(x["tokens"][x["tokens"] < end]) for x in segments)
    words = difflib.SequenceMatcher(None, found.split(), expected.split(), autojunk=False)
    return found, expected, 1 - words.ratio()


def _generated(model: Model, loaded: Loaded, prompt: Any) -> tuple[str, str, float]:
    if not isinstance(prompt, str):
        raise InputError(f"a sample for 'generate' is a text, not a {type(prompt).__name__}")
    found, tokenizer = model(prompt, **_GREEDY), tokenizer_of(loaded)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    made = loaded.module.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        output_scores=True,
        return_dict_in_generate=True,
        **_GREEDY,
    )
    tokens = made.sequences[0, 1 if has_decoder(loaded.module) else ids.shape[1] :].tolist()

    def decode(some: Sequence[int]) -> str:
        return str(tokenizer.decode(some, skip_special_tokens=True))

    expected, scores = decode(tokens), torch.cat(made.scores)
    return found, expected, 0 if found == expected else margin(found, tokens, scores, decode)


def margin(
    found: str, tokens: Sequence[int], scores: Tensor, decode: Callable[[Sequence[int]], str]
) -> float:
    """Two texts have nothing in common after they part, so only that choice can be judged.

    Returns by how much eager preferred its token to one that leads to `found`, over its top score.
    """
    expected, margins = decode(tokens), [math.inf]

    def is_on_the_way(text: str) -> bool:
        return found.startswith(text.rstrip(_UNFINISHED))

    for step, row in enumerate(scores):
        if not is_on_the_way(decode(tokens[:step])):
            break
        gaps = (row.max() - row) / row[row.isfinite()].abs().max()
        for token in gaps.argsort()[:_RIVALS]:
            text = decode([*tokens[:step], int(token)])
            parts = not expected.startswith(text) or text == found == decode(tokens[:step])
            if token != tokens[step] and parts and is_on_the_way(text):
                margins.append(float(gaps[token]))
    return min(margins)
