"""Runs the Python of each page, in a process of its own. The guides' commands are in `targets/`."""

import re
import subprocess
import sys

import pytest

from tests.helpers.paths import ROOT
from tests.helpers.support import exports_objects

PAGES = [
    str(page.relative_to(ROOT))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]
COMMON = """
import collections, json, multiprocessing, torch, ingot
from pathlib import Path
from torch.export import Dim
layers = {"body": torch.nn.Linear(8, 8), "gelu": torch.nn.GELU(), "head": torch.nn.Linear(8, 2)}
module = torch.nn.Sequential(collections.OrderedDict(layers)).eval()
x, real_batch, target = torch.randn(4, 8), torch.randn(6, 8), torch.randn(4, 2)
inputs, shapes, batches = (x,), ({0: Dim("rows", max=9)},), [x[:1].numpy()] * 3
"""
TEXT = """
from transformers import AutoTokenizer, BertConfig, BertForMaskedLM
tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
sentences = ["one text", "and another"]
ids, _, mask = tokenizer(sentences, return_tensors="pt").values()
small = BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
bert = BertForMaskedLM(small).eval()
"""
CACHE = """
class Cache(torch.nn.Module):
    def step(self, x): return self.total.add_(x) * 1
    def read(self): return self.total * 1
(cache := Cache().eval()).register_buffer("total", torch.zeros(4, 8))
"""
TAKEN_FOR_GRANTED = {
    "tokenizer(sentences": TEXT,
    "tokenizer([": TEXT + "module = bert",
    "cache.step": CACHE,
}
"""What an example that holds those words needs, beyond the common names."""
SCALE = """
int scale(const ingot_tensor *x, double factor, ingot_tensor *y, ingot_error *error) { return 0; }
"""
RELEASE = "ed7ee91"


def in_release(*command):
    return subprocess.run(["git", *command], cwd=ROOT, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "page", [pytest.param(x, marks=exports_objects) if "tasks" in x else x for x in PAGES]
)
def test_the_python_of_a_page_runs(page, tmp_path):
    run_examples((ROOT / page).read_text(), tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "page", in_release("grep", "-l", "```python", RELEASE, "--", "*.md").split()
)
def test_the_python_of_the_last_release_runs(page, tmp_path):
    run_examples(in_release("show", page), tmp_path)


def run_examples(text, tmp_path):
    (tmp_path / "scale.c").write_text(SCALE)
    for source, name in re.findall(r"```c\n(/\* (\S+) \*/\n.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(source + (ROOT / "examples/echo.c").read_text())
    blocks = []
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        blocks += [COMMON, *(x for words, x in TAKEN_FOR_GRANTED.items() if words in example)]
        blocks.append(example)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    # Staging reads the file. It is not the main script, which spawned workers would run again.
    command = [sys.executable, "-c", "exec(compile(open('page.py').read(), 'page.py', 'exec'))"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}
            assert not anchor or anchor in anchors, f"{page.name} links to {file}#{anchor}"
