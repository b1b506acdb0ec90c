"""Feeds the tokenizer mutants of texts and of its tables, with libFuzzer under ASan and UBSan."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, normalizers

from ingot.tasks.tokenizer.compiling import compile_tokenizer
from ingot.toolchain.sources import CSRC
from tests.helpers.texts import random_texts
from tests.helpers.tokenizers import KINDS

SANITIZERS = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]


def with_graphemes():
    from huggingface_hub import hf_hub_download

    made, t5 = KINDS["albert"](), hf_hub_download("google-t5/t5-small", "tokenizer.json")
    made.normalizer = normalizers.Sequence([Tokenizer.from_file(t5).normalizer])
    return made


def write_corpus(folder, kinds):
    folder.mkdir(exist_ok=True)
    for number, kind in enumerate(kinds):
        made = (KINDS | {"graphemes": with_graphemes})[kind]()
        tables = compile_tokenizer(
            made, kind, keeps_end=number % 2 == 1, decodes=True, cleans_up=number % 3 == 0
        )
        for at, text in enumerate(random_texts(6, ["<mask>", "<|end|>", "The"], number)):
            encoded = text[:60].encode()
            head = bytes([at * 37 % 256, len(encoded)]) + encoded.ljust(255)
            (folder / f"{kind}{at}").write_bytes(head + tables)


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.fuzzing.tokenizers", description=__doc__)
    parser.add_argument("--seconds", type=int, default=1200)
    parser.add_argument("--kinds", nargs="+", default=[*KINDS, "graphemes"])
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        fuzzer, corpus = Path(scratch, "fuzzer"), Path(scratch, "corpus")
        write_corpus(corpus, options.kinds)
        includes = [f"-I{CSRC / folder}" for folder in ("core", "text")]
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["clang", "-O1", "-g", *SANITIZERS, *includes, source, "-o", fuzzer], check=True
        )
        flags = [f"-max_total_time={options.seconds}", "-timeout=20", "-rss_limit_mb=6000"]
        return subprocess.run([fuzzer, *flags, corpus]).returncode


if __name__ == "__main__":
    sys.exit(main())
