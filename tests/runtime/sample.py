"""The Artifact and Conventions of sample_program.c."""

from pathlib import Path

import numpy as np

from ingot.backends.artifact import Artifact, EntrySummary, PortSummary, Section
from ingot.ir.convention import Convention, Fixed, Leaf

WEIGHT = np.array([1, 2, 3, 4], np.float32)

CONVENTIONS = {
    "forward": Convention((("x", Leaf()),), 1, Leaf()),
    "lookup": Convention((("index", Leaf()),), 1, Leaf()),
    "bump": Convention((("target", Leaf()), ("step", Leaf())), 2, Fixed(None)),
    "tally": Convention((("n", Leaf(scalar=True)),), 1, Leaf(scalar=True)),
    "halves": Convention((), 0, Leaf()),
    "swap": Convention((("h", Leaf()),), 1, Leaf()),
}


def artifact(*, bias=1, state=False, weight=WEIGHT):
    """`bias` is compiled in, so it is also what tells one Plan from another."""
    state_bytes = 64 if state else 0
    header = f"#define BIAS {bias}\n#define PLAN {bias}\n#define STATE_BYTES {state_bytes}\n"
    program = Path(__file__).with_name("sample_program.c").read_text()
    forward = EntrySummary(
        "forward",
        (PortSummary("x", "float32", ("rows", 4)),),
        (PortSummary("y", "float32", ("rows", 4)),),
        {"rows": (0, 100000)},
    )
    return Artifact(
        sources={"sample.c": program, "sample.h": header},
        kernel_files=frozenset(),
        plan_hash=bytes([bias]).ljust(32, b"\0"),
        weights=Section(16, ((0, weight),)),
        state=Section(state_bytes, ((0, np.array(5, np.int64)),) if state else ()),
        entries=(forward,),
    )


def rows(count):
    return np.arange(count * 4, dtype=np.float32).reshape(count, 4)
