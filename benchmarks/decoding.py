"""Times the decoding of examples/language_model.py, and measures its perplexity."""

import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

import ingot
from benchmarks import llama_cpp, machine, text, timing
from benchmarks.limits import Probes
from benchmarks.report import table
from examples import language_model
from ingot.options import PRECISIONS

TOKENS, ROUNDS, PAGE, SAMPLES = 64, 5, 512, 16


def ours(model: ingot.Model, prompt: list[int]) -> tuple[float, list[int]]:
    """Seconds for a token, and the greedy tokens."""
    model.reset()
    token = model["prefill"](torch.tensor([prompt]).numpy()).argmax(1)
    tokens, decode, start = [token.item()], model["decode"], time.perf_counter()
    for _ in range(TOKENS - 1):
        token = decode(token[None]).argmax(1)
        tokens.append(token.item())
    return (time.perf_counter() - start) / (TOKENS - 1), tokens


def eager(module: Any, prompt: list[int]) -> tuple[float, list[int]]:
    """As `ours`: the time for the prompt is taken off."""
    times = []
    for count in (1, TOKENS):
        start, greedy = time.perf_counter(), {"do_sample": False, "eos_token_id": None}
        tokens = module.generate(torch.tensor([prompt]), max_new_tokens=count, **greedy)
        times.append(time.perf_counter() - start)
    return (times[1] - times[0]) / (TOKENS - 1), tokens[0, len(prompt) :].tolist()


def perplexity(model: ingot.Model, page: torch.Tensor) -> float:
    model.reset()
    logits = torch.cat([model["decode"](token.view(1, 1)) for token in page[:-1]])
    return math.exp(torch.nn.functional.cross_entropy(logits, page[1:]))


@torch.no_grad()
def measure(folder: Path) -> list[dict[str, str]]:
    (module, tokenizer), threads, probes = language_model.load(), machine.cores(), Probes()
    prompt = language_model.prompt_tokens(tokenizer, "Why is the sky blue?")
    page = tokenizer(text.page(), return_tensors="pt").input_ids[0, :PAGE]
    exact = math.exp(module(page[None], labels=page[None]).loss)
    runs: dict[str, Callable[[], float]] = {"eager generate": lambda: eager(module, prompt)[0]}
    sizes = {"eager generate": sum(weight.nbytes for weight in module.parameters())}
    losses = {"eager generate": exact}
    other = tokenizer(text.for_calibration(), return_tensors="pt").input_ids[:, : SAMPLES * PAGE]
    for precision in PRECISIONS:
        name, out = f"Ingot, {precision}", folder / precision
        generator = language_model.Generator(module)
        samples = [{"prefill": (x,)} for x in other.split(PAGE, 1)] if precision == "int4" else None
        ingot.build(**generator.entry_points(), out=out, precision=precision, calibration=samples)
        model = ingot.load(out, threads=threads)
        if precision == "float32" and ours(model, prompt)[1] != eager(module, prompt)[1]:
            raise RuntimeError("the greedy tokens are not those of transformers")
        runs[name] = lambda model=model: ours(model, prompt)[0]
        sizes[name], losses[name] = (out / "model.ingot").stat().st_size, perplexity(model, page)
    for kind in ("Q8_0", "Q4_0"):
        name, file = f"llama.cpp, {kind}", folder / f"{kind}.gguf"
        runs[name] = llama_cpp.decoder(module, file, threads, prompt, TOKENS)
        sizes[name] = file.stat().st_size

    rounds: dict[str, list[float]] = {name: [] for name in runs}
    rates: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            time.sleep(timing.PAUSE_SECONDS)
            rounds[name].append(run())
            time.sleep(timing.PAUSE_SECONDS)
            rates[name].append(probes.read_bandwidth(threads, sizes[name]))
    times = {name: statistics.median(each) for name, each in rounds.items()}
    limits = {name: statistics.median(each) for name, each in rates.items()}
    return [
        {
            "SmolLM2-135M": name,
            "Tokens a second": f"{1 / seconds:.1f}",
            "Over eager": f"{times['eager generate'] / seconds:.1f}x",
            "Weights, MB": f"{sizes[name] / 1e6:.0f}",
            "Read GB/s": f"{limits[name] / 1e9:.1f}",
            "Share of that": f"{sizes[name] / seconds / limits[name]:.0%}",
            "Perplexity": f"{losses[name]:.2f}" if name in losses else "",
        }
        for name, seconds in times.items()
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        rows = measure(Path(scratch))
    print(table(rows))
