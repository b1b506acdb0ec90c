"""The task `transcribe` against Whisper's `generate`, on a tiny model with random weights."""

import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ingot
from ingot.tasks.transcription.features import LogMel
from tests.helpers.support import exports_objects
from tests.helpers.tasks import SIZES, run_example, saved

pytestmark = exports_objects

RATE, WINDOW = 16000, 2
"""A window has this many seconds, not 30."""
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "transcribe", "notimestamps"]
END, START, ENGLISH, GERMAN, TRANSCRIBE, NO_TIMES = range(256, 262)


def extractor():
    return transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=WINDOW)


def sound(seconds):
    """Tones that change five times a second."""
    noise, count = np.random.default_rng(int(seconds * 100)), int(seconds * RATE)
    pitches = noise.uniform(0.02, 1.5, count // 3200 + 1).repeat(3200)[:count]
    return (0.4 * np.sin(pitches.cumsum()) + noise.normal(0, 0.01, count)).astype(np.float32)


def features(samples):
    is_long = len(samples) > WINDOW * RATE
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    return extractor()(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features


def whisper(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({token: at for at, token in enumerate(alphabet)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    made.add_special_tokens([f"<|{name}|>" for name in SPECIAL])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=made)
    halves = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
    sizes = {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in halves.items()}
    sizes |= {"max_source_positions": 50 * WINDOW, "max_target_positions": 24, "d_model": 32}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), END)
    ids |= {"decoder_start_token_id": START, "begin_suppress_tokens": [END]}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        vocab_size=NO_TIMES + 2 + 50 * WINDOW, num_mel_bins=20, init_std=0.4, **sizes, **ids
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **ids,
        max_length=24,
        suppress_tokens=[3, START],
        no_timestamps_token_id=NO_TIMES,
        max_initial_timestamp_index=10,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"transcribe": TRANSCRIBE},
        forced_decoder_ids=[[1, None], [2, TRANSCRIBE]],
    )
    for part in (model, tokenizer, extractor()):
        part.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize("seconds", [0.001, 1.3, 2, 2.005, 4.7])
def test_features(seconds):
    samples, made = torch.from_numpy(sound(seconds)), LogMel(extractor())
    expected = torch.nn.functional.pad(features(samples.numpy()), (0, made.window))
    for first in (0, int(made.frames(samples)) - 30):
        found = made(samples, torch.tensor(first), made.loudest(samples))
        torch.testing.assert_close(found, expected[..., first : first + made.window])


def test_a_model_of_text_is_refused(tmp_path):
    with pytest.raises(ingot.UnsupportedError, match="is not of Whisper's kind"):
        ingot.compile(saved(tmp_path, "BertModel", **SIZES), task="transcribe")


@pytest.mark.slow
def test_text_segments_files_and_bad_input(tmp_path):
    """One build serves them all, since it takes long."""
    eager, tokenizer = whisper(tmp_path)
    ingot.build(f"hf:{tmp_path}", task="transcribe", out=tmp_path / "out")
    model = ingot.load(tmp_path / "out")
    assert model.sample_rate == RATE

    def expected(samples, timestamps=False, **settings):
        given = features(samples)
        settings["return_timestamps"] = timestamps or given.shape[2] > 100 * WINDOW
        for x in eager.generate(given, return_segments=True, **settings)["segments"][0]:
            text = tokenizer.decode([token for token in x["tokens"].tolist() if token < END])
            yield {"start": round(float(x["start"]), 2), "end": round(float(x["end"]), 2)} | {
                "text": text
            }

    for samples in (np.zeros(1, np.float32), sound(0.8), sound(2.005), sound(7.3), sound(5)):
        for settings in ({}, {"language": "de"}, {"language": "English", "num_beams": 3}):
            assert model(samples, timestamps=True, **settings) == list(
                expected(samples, True, **settings)
            )
            text = "".join(x["text"] for x in expected(samples, **settings))
            assert model(samples, **settings) == text
    refuses(model)
    reads_files(model, tmp_path)


@pytest.mark.sweep
def test_it_runs_in_a_runtime_and_in_node(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    whisper(tmp_path)
    source, samples, file = f"hf:{tmp_path}", sound(3), tmp_path / "model.ingot"
    ingot.build(source, task="transcribe", target="wasm32", out=tmp_path / "wasm")
    script = f"""
        const model = await (await import("./wasm/model.mjs")).load();
        const segments = model.transcribe({samples.tolist()}, {{ language: "de" }});
        console.log(JSON.stringify([model.sampleRate, ...segments]));"""
    printed = subprocess.check_output(
        ["node", "--input-type=module"], input=script.encode(), cwd=tmp_path
    )
    ingot.pack(source, task="transcribe", out=file)
    command = [sys.executable, "-m", "ingot", "runtime", file, "-o", tmp_path / "runtime"]
    subprocess.run(command, check=True)
    model = ingot.load(file, runtime=tmp_path / "runtime")
    assert json.loads(printed) == [RATE, *model(samples, "de", True)]


@pytest.mark.sweep
def test_verify_compares_the_words(tmp_path):
    whisper(tmp_path)
    report = ingot.verify(f"hf:{tmp_path}", task="transcribe", inputs=[sound(1), sound(5)])
    assert report.passed and [x.note for x in report.comparisons] == ["", ""]


def refuses(model):
    usual = model(sound(1))
    for samples, settings, message in (
        (np.zeros(0, np.float32), {}, "one channel of float samples"),
        (np.zeros(9, np.int16), {}, "from -1 to 1 at 16000 Hz, not int16"),
        (np.zeros((9, 2)), {}, "one channel"),
        ("sound.wav", {}, "not a str"),
        (np.full(9, np.nan), {}, "not finite"),
        (sound(1), {"language": "fr"}, "knows no such language"),
        (sound(1), {"timestamps": "word"}, "give True or False"),
        (sound(1), {"num_beams": 6}, "from 1 to 5"),
    ):
        with pytest.raises((ingot.InputError, ValueError), match=message):
            model(samples, **settings)
    assert model(sound(1)) == usual


def reads_files(model, folder):
    """The C program and the command line give the lines that Python does."""
    path, out = folder / "a sound.wav", folder / "out"
    samples = (sound(3) * 64).round() / 128  # Exact in every format.
    segments = model(samples, "de", True)
    lines = "".join(f"{x['start']:.2f}\t{x['end']:.2f}\t{x['text']}\n" for x in segments)
    for kind, subtype in (("WAV", "PCM_U8"), ("WAVEX", "PCM_24"), ("WAV", "FLOAT")):
        channels = np.stack([samples + 0.25, samples - 0.25], 1)
        soundfile.write(path, channels, RATE, subtype, format=kind)
        assert run_example(out, path, "--timestamps", "--language=de") == lines.splitlines()
    soundfile.write(path, samples, RATE, "PCM_24")
    whole = path.read_bytes()
    path.write_bytes(whole[:34] + bytes([20]) + whole[35:])  # 20 bits, in 3 bytes.
    assert run_example(out, path, "--timestamps", "--language=de") == lines.splitlines()
    command = [sys.executable, "-m", "ingot", "run", out, path, "--set", "language=de"]
    assert subprocess.check_output([*command, "--set", "timestamps=true"]).decode() == lines
    path.write_bytes(path.read_bytes()[:30])
    for failing in (command, [out / "example", out / "model.ingot", path]):
        done = subprocess.run(failing, capture_output=True, text=True, check=False)
        assert done.returncode == 1 and "sound.wav" in done.stderr
