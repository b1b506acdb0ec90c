"""The listings of docs/architecture.md are what the compiler writes today."""

import re
import runpy

from tests.helpers.paths import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
LISTING = re.compile(r"<!-- (\S+) -->\n```\w+\n(.*?)\n```", re.DOTALL)
LEFT_OUT = re.compile(r"  # aten\..*|;  \w.* = None| +# File: .*")
"""Each node's place in the model, and FX's clean-up of its variables."""


def without_layout(text):
    return " ".join(text.split())


def test_each_listing_is_an_excerpt_of_the_dump(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "model.py").write_text(example)
    runpy.run_path("model.py")
    listings = LISTING.findall(PAGE)
    assert {"aten.txt", "graph.txt", "plan.txt", "loops.txt", "kernels0.c"} <= dict(listings).keys()
    for name, listing in listings:
        (file,) = tmp_path.glob(f"stages/*{name}")
        written = LEFT_OUT.sub("", file.read_text())
        pattern = ".*".join(re.escape(without_layout(part)) for part in listing.split("..."))
        assert re.search(pattern, without_layout(written)), f"{name} is now:\n{written}"
