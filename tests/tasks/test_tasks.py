"""The tasks against the pipelines of `transformers`, from Python, from C and in a runtime."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import ingot
from ingot.cli.application import execute
from ingot.cli.flags import Flags
from ingot.cli.media import read_samples
from tests.helpers.support import exports_objects
from tests.helpers.tasks import LABELS, SIZES, add_modules, picture, run_example, saved
from tests.helpers.texts import random_texts

pytestmark = exports_objects

TEXTS = ["", "The object's identity never changes", *random_texts(70)]


def numbers(lines):
    return np.float32([line.split() for line in lines])


def assert_close(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """The source, its build, and the embedding of each of TEXTS."""
    folder = tmp_path_factory.mktemp("embedder")
    source, dense = saved(folder, "BertModel", **SIZES), torch.nn.Linear(96, 10)
    modes = ("cls_token", "max_tokens", "mean_tokens")
    add_modules(folder, {f"pooling_mode_{x}": True for x in modes}, dense)
    ingot.build(source, task="embed", out=folder / "out")
    tokenize = transformers.AutoTokenizer.from_pretrained(folder)
    encoder = transformers.AutoModel.from_pretrained(folder)

    @torch.no_grad()
    def embed(text):
        tokens = tokenize(text, truncation=True, max_length=24, return_tensors="pt")
        states = encoder(**tokens).last_hidden_state[0]
        pooled = torch.cat([states[0], states.amax(0), states.mean(0)])
        return functional.normalize(dense(pooled).tanh(), dim=0).numpy()

    return source, folder / "out", np.stack(list(map(embed, TEXTS)))


def test_texts_of_any_number_and_length_are_embedded(embedder):
    _, out, expected = embedder
    model = pickle.loads(pickle.dumps(ingot.load(out)))
    assert_close(model(TEXTS), expected)
    assert_close(model(TEXTS[1]), expected[1])
    assert_close(model(iter([""])), expected[:1])
    assert model([]).shape == (0, 10)
    assert_close(model("a " * 500_000), model("a " * 30))


@pytest.mark.parametrize(
    ("given", "said"), [([b"\xff"], "not UTF-8"), (["a", None], "text 1 is a NoneType"), (3, "int")]
)
def test_a_bad_text_is_named_and_leaves_the_model_usable(embedder, given, said):
    model = ingot.load(embedder[1])
    with pytest.raises(ingot.InputError, match=said):
        model(given)
    assert_close(model(TEXTS), embedder[2])


def test_the_c_program_and_the_command_read_lines_as_they_are_saved(embedder):
    _, out, expected = embedder
    lines = f"\ufeff{TEXTS[1]}\r\n\r\n{TEXTS[1]}".encode()
    assert_close(numbers(run_example(out, given=lines)), expected[[1, 0, 1]])
    assert_close(numbers(run_example(out, TEXTS[1], "")), expected[[1, 0]])
    script = (
        "import sys; from ingot.cli.application import execute; execute(sys.argv[1:]); "
        "assert not {'torch', 'transformers', 'tokenizers'} & sys.modules.keys()"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, "run", out, "-"], input=lines)
    assert_close(numbers(printed.decode().splitlines()), expected[[1, 0, 1]])


@pytest.mark.slow
def test_a_task_runs_in_a_runtime_for_its_file(embedder, tmp_path):
    _, out, expected = embedder
    command = [sys.executable, "-m", "ingot", "runtime", out / "model.ingot", "-o", tmp_path]
    subprocess.run(command, check=True)
    assert_close(ingot.load(out / "model.ingot", runtime=tmp_path)(TEXTS), expected)


@pytest.mark.slow
def test_a_task_is_verified_on_texts_in_a_lower_precision(embedder):
    report = ingot.verify(embedder[0], task="embed", precision="bfloat16", inputs=[TEXTS[:9]])
    assert report.passed and any(x.inputs == "inputs 0" for x in report.comparisons)


def test_calibration_files_hold_a_text_on_each_line_or_an_image(tmp_path):
    (texts := tmp_path / "typical.TXT").write_bytes("\ufeffé one\r\n \r\ntwo".encode())
    picture(4, 6).save(image := tmp_path / "typical.png")
    samples = Flags(task="classify", calibration=[texts, image]).keywords()["calibration"]
    assert list(samples)[:2] == ["é one", "two"]
    assert [x.size for x in read_samples([image])] == [(6, 4)]
    texts.write_text("one", encoding="utf-16")
    with pytest.raises(ingot.InputError, match=r"typical\.TXT is not UTF-8"):
        list(read_samples([texts]))


def in_order(scores):
    by_name = {x["label"]: x["score"] for x in scores}
    return [by_name[name] for name in LABELS.values()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("Bert", {}), ("Llama", {"problem_type": "multi_label_classification"})],
)
def test_texts_are_classified_and_none_is_cut(kind, settings, tmp_path):
    source = saved(tmp_path, f"{kind}ForSequenceClassification", **SIZES, **settings)
    ingot.build(source, task="classify", out=(out := tmp_path / "out"))
    model, texts = ingot.load(out), [text[:12] for text in TEXTS]
    pipeline = transformers.pipeline("text-classification", str(tmp_path), top_k=None)
    expected = pipeline(texts)
    assert model.labels == list(LABELS.values())
    assert_close(model(texts), list(map(in_order, expected)))
    assert run_example(out, texts[1])[0].split("\t")[1] == expected[1][0]["label"]
    with pytest.raises(ingot.InputError, match="more than 40 tokens"):
        model(["a", "a " * 39])


PROCESSORS = {
    "ViT": {"size": {"height": 32, "width": 32}},
    "ConvNext": {"size": {"shortest_edge": 32}, "crop_pct": 0.875, "resample": 3},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROCESSORS)
def test_an_image_of_any_size_is_classified(kind, tmp_path, capsys):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**PROCESSORS[kind])
    source = saved(
        tmp_path, "ViTForImageClassification", processor, image_size=32, patch_size=8, **SIZES
    )
    ingot.build(source, task="classify", out=(out := tmp_path / "out"))
    model = ingot.load(out)
    pipeline = transformers.pipeline(
        "image-classification", str(tmp_path), image_processor=processor
    )
    for image in (picture(*x) for x in ((32, 32), (9, 20), (200, 37), (701, 1003))):
        assert_close(model(np.asarray(image)), in_order(pipeline(image)))
    dot = picture(1, 1)
    assert_close(model(dot.convert("RGBA")), model(dot.resize((50, 50))))
    with pytest.raises(ingot.InputError, match=r"\[height, width, 3\]"):
        model(np.zeros((3, 9, 9), np.uint8))
    for name in ("image.ppm", "image.png"):
        image.save(tmp_path / name)
    (line,) = run_example(out, tmp_path / "image.ppm")
    assert line.split("\t")[1] == pipeline(image)[0]["label"]
    capsys.readouterr()
    assert not execute(["run", str(out), str(tmp_path / "image.png")])
    assert capsys.readouterr().out == f"{line}\n"


@pytest.mark.slow
@torch.no_grad()
def test_objects_are_found_in_the_pixels_of_the_image(tmp_path):
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 100})
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    halves = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
    sizes = {f"{side}_{k}": x for side in ("encoder", "decoder") for k, x in halves.items()}
    settings = {"backbone_config": backbone, "d_model": 16, "num_queries": 9, "init_std": 0.4}
    source = saved(tmp_path, "DetrForObjectDetection", processor, **settings, **sizes)
    ingot.build(source, task="detect", out=(out := tmp_path / "out"))
    model, eager = ingot.load(out), transformers.DetrForObjectDetection.from_pretrained(tmp_path)
    for image in (picture(*x) for x in ((64, 80), (300, 120), (21, 25))):
        outputs = eager(**processor(image, return_tensors="pt"))
        scores = processor.post_process_object_detection(outputs, 0)[0]["scores"].sort().values
        gap = scores.diff().argmax()
        threshold, sides = scores[gap : gap + 2].mean().item(), [image.size[::-1]]
        (expected,) = processor.post_process_object_detection(outputs, threshold, sides)
        found = model(image, threshold=threshold)
        assert found["labels"].tolist() == expected["labels"].tolist()
        assert_close(found["scores"], expected["scores"])
        assert_close(found["boxes"], expected["boxes"], 0.01)
    assert model(image, threshold=1)["boxes"].shape == (0, 4)
    image.save(tmp_path / "image.ppm")
    assert len(run_example(out, tmp_path / "image.ppm", str(threshold))) == len(found["labels"])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"task": "classify"}, "no head that classifies"),
        ({"task": "detect"}, "no head that detects"),
        ({"task": "translate"}, "use one of embed"),
        ({"task": "embed", "gradients": True}, "leave out"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(arguments, said, tmp_path):
    with pytest.raises(ingot.IngotError, match=said):
        ingot.compile(saved(tmp_path, "BertModel", **SIZES), **arguments)


def test_a_task_needs_a_model_by_name():
    with pytest.raises(ingot.IngotError, match="hf:org/name"):
        ingot.compile(torch.nn.ReLU(), task="embed")
