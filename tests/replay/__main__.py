"""Shows that the working tree generates the same code as a commit does.

Each tree runs its own `tests.replay.record`, so the two may differ in any private name.
"""

import argparse
import difflib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
MOST_LINES = 20


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.replay", description=__doc__)
    add = parser.add_argument
    add("commit", nargs="?", default="HEAD", help="default: HEAD")
    add("--workloads", default="*", metavar="PATTERN", help="default: all")
    add("--operators", type=int, default=100, metavar="N", help="so many OpInfos; default: 100")
    add("--seed", type=int, default=0, metavar="S")
    return parser.parse_args()


def start_recording(tree, out, options):
    settings = options.workloads, str(options.operators), str(options.seed)
    command = [sys.executable, "-m", "tests.replay.record", out, *settings]
    environment = os.environ | {"PYTHONPATH": str(tree / "src"), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, cwd=tree, env=environment)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text().splitlines() for path in paths}


def differences(before, after):
    """The start of a diff for each file that is not the same in two folders."""
    old, new = files_in(before), files_in(after)
    for name in sorted(old.keys() | new.keys()):
        sides = old.get(name, []), new.get(name, []), f"before/{name}", f"after/{name}"
        if lines := list(difflib.unified_diff(*sides, n=1, lineterm="")):
            yield "\n".join(lines[:MOST_LINES])


def main(options, scratch):
    tree, before, after = (scratch / name for name in ("tree", "before", "after"))
    tree.mkdir()
    archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "-i"], cwd=tree, check=True)
    recorders = [start_recording(tree, before, options), start_recording(ROOT, after, options)]
    if any([recorder.wait() for recorder in recorders]):  # noqa: C419
        return "a recording failed"
    found = list(differences(before, after))
    print(*found, f"{len(found)} of {len(files_in(after))} files differ", sep="\n\n")
    return bool(found)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(parse_arguments(), Path(folder)))
