"""Times whole tasks, from text to the answer, and the tokenizers alone."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ingot
from benchmarks import (
    cold_start,
    embedders,
    footprint,
    generators,
    llama_cpp,
    machine,
    text,
    timing,
)
from benchmarks.report import table

TOKENIZERS = (
    "google-bert/bert-base-uncased",
    "openai-community/gpt2",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "openai/whisper-tiny",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
SPEECH = (
    "Good morning, everyone. Today we are going to talk about the history of the city. "
    "Many years ago, people came here because the river was full of fish. "
    "They built small houses near the water, and their children went to school in the morning."
)
ROUNDS = 5


def medians(calls: dict[str, Callable[[], Any]], rounds: int = ROUNDS) -> dict[str, float]:
    return {name: statistics.median(x) for name, x in timing.interleave(calls, rounds).items()}


def tokenizing(name: str) -> dict[str, str]:
    """Both take Python's strings, on one thread. The peer does not work out offsets."""
    ours, theirs = ingot.Tokenizer(name), embedders.library_tokenizer(name)
    sentences = 4 * embedders.sentences()
    calls = {
        "ours": lambda: ours(*ours.join(sentences)),
        "theirs": lambda: theirs.encode_batch_fast(sentences),
    }
    times, size = medians(calls, 3), sum(map(len, sentences)) / 1e6
    word = "".join(text.page().split())
    unbroken = [(word * 1000)[:length] for length in (100_000, 1_000_000)]
    short, long = medians({str(len(x)): lambda x=x: ours.encode(x) for x in unbroken}, 1).values()
    return {
        "Tokenizer": name,
        "Ingot, MB/s": f"{size / times['ours']:.1f}",
        "tokenizers, MB/s": f"{size / times['theirs']:.1f}",
        "Speed-up": f"{times['theirs'] / times['ours']:.1f}x",
        "1 MB without a space, ms": f"{long * 1e3:.0f}",
        "Over 0.1 MB": f"{long / short:.1f}",
    }


def onnx_files(folder: Path) -> tuple[dict[str, Path], Any]:
    """The encoder in float32 and in int8, with ONNX Runtime's fusions; and eager's embeddings."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModel, AutoTokenizer

    from benchmarks.workloads import Pretrained

    names = ["input_ids", "attention_mask"]
    model = AutoModel.from_pretrained(embedders.NAME, attn_implementation="eager")
    module = Pretrained(model, *names).eval()
    batch = AutoTokenizer.from_pretrained(embedders.NAME)(
        embedders.sentences(), padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    inputs, axes = [batch[x] for x in names], {x: {0: "texts", 1: "tokens"} for x in names}
    files = {x: folder / f"{x}.onnx" for x in ("plain", "float32", "int8")}
    example = tuple(x[:2] for x in inputs)
    torch.onnx.export(
        module, example, files["plain"], input_names=names, dynamic_axes=axes, dynamo=False
    )
    optimize_model(str(files["plain"]), "bert", 12, 384).save_model_to_file(str(files["float32"]))
    quantize_dynamic(files["float32"], files["int8"], extra_options={"DefaultTensorType": 1})
    return files, embedders.pooled(module(*inputs).numpy(), inputs[1].numpy())


def embedding(folder: Path) -> list[dict[str, str]]:
    (files, exact), threads, rows = onnx_files(folder), machine.cores(), []
    for precision in ("float32", "int8"):
        out = folder / precision
        ingot.build(f"hf:{embedders.NAME}", task="embed", precision=precision, out=out)
        ways = {"Ingot": ("ingot_task", out, 0)}
        for file in [files[precision], *[files["plain"]] * (precision == "float32")]:
            ways |= {f"{file.stem} {x}": ("onnxruntime_task", file, x) for x in (8, 16, 32)}
        calls = {k: cold_start.LOADERS[x](str(y), threads, [z]) for k, (x, y, z) in ways.items()}
        times = medians(calls)
        best = min(list(ways)[1:], key=times.__getitem__)
        for name, way in (("Ingot", "Ingot"), ("ONNX Runtime", best)):
            tool, file, batch = ways[way]
            peak = cold_start.measure(tool, file, threads, [np.array(batch)])["peak_bytes"]
            code = footprint.stripped_size(out / "libmodel.so") if way == "Ingot" else 0
            rows.append(
                {
                    "256 sentences": f"{name}, {precision}",
                    "ms": f"{times[way] * 1e3:.0f}",
                    "Speed-up": f"{times[best] / times[way]:.2f}x",
                    "Lowest cosine": f"{(calls[way]() * exact).sum(1).min():.4f}",
                    "Peak, MB": f"{peak / 1e6:.0f}",
                    "Library, KB": f"{code / 1e3:.0f}" if code else "",
                }
            )
    return rows


def spoken(folder: Path) -> Any:
    """It is from the synthesizer espeak-ng, and fits one window."""
    import soundfile
    import soxr

    subprocess.run(["espeak-ng", "-s", "150", "-w", folder / "speech.wav", SPEECH], check=True)
    samples, rate = soundfile.read(folder / "speech.wav", dtype="float32")
    return soxr.resample(samples, rate, 16000)


def for_ctranslate2(name: str, folder: Path, precision: str) -> Path:
    from ctranslate2.converters import TransformersConverter

    file = folder / f"{name.split('/')[1]}.{precision}"
    TransformersConverter(name, copy_files=["tokenizer.json"]).convert(file, quantization=precision)
    return file


def for_llama_cpp(name: str, folder: Path, precision: str) -> Path:
    from transformers import AutoModelForCausalLM

    file = folder / {"float32": "F32.gguf", "int8": "Q8_0.gguf"}[precision]
    llama_cpp.write(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), file)
    return file


def generation(kind: str, folder: Path) -> Iterator[dict[str, str]]:
    from transformers import AutoTokenizer

    name, task, peer, convert = {
        "whisper": (generators.WHISPER, "transcribe", "ctranslate2", for_ctranslate2),
        "t5": (generators.T5, "generate", "ctranslate2", for_ctranslate2),
        "chat": (generators.CHAT, "generate", "llama_cpp", for_llama_cpp),
    }[kind]
    arrays, threads = [spoken(folder)] if kind == "whisper" else [], machine.cores()
    if kind == "chat":
        chat = AutoTokenizer.from_pretrained(name).apply_chat_template
        arrays = [np.array(chat(generators.MESSAGES, add_generation_prompt=True).input_ids)]
    for precision in ("float32", "int8"):
        out = folder / f"{kind}-{precision}"
        ingot.build(f"hf:{name}", task=task, precision=precision, out=out)
        files = {f"ingot_{kind}": out, f"{peer}_{kind}": convert(name, folder, precision)}
        calls = {x: cold_start.LOADERS[x](str(file), threads, arrays) for x, file in files.items()}
        (ours, theirs), texts = medians(calls).values(), [call() for call in calls.values()]
        print(*texts, sep="\n")
        peaks = (cold_start.measure(*way, threads, arrays)["peak_bytes"] for way in files.items())
        yield {
            "Task": f"{kind}, {precision}",
            "Ingot, ms": f"{ours * 1e3:.0f}",
            "Peer, ms": f"{theirs * 1e3:.0f}",
            "Speed-up": f"{theirs / ours:.2f}x",
            "Peak, MB: Ingot, peer": ", ".join(f"{x / 1e6:.0f}" for x in peaks),
            "Library, KB": f"{footprint.stripped_size(out / 'libmodel.so') / 1e3:.0f}",
        }


def main() -> None:
    parts = ("tokenizers", "embed", "whisper", "t5", "chat")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr), torch.no_grad():
            if part == "tokenizers":
                rows = list(map(tokenizing, TOKENIZERS))
            else:
                folder = Path(scratch)
                rows = embedding(folder) if part == "embed" else list(generation(part, folder))
        print(table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
