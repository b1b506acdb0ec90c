"""Tells which models can take over each other's saved state.

The digest covers only the user's model, so saved state outlasts a change in the compiler.
"""

import hashlib

import numpy as np

from ingot.ir.custom import Instance
from ingot.ir.primitives import Constant
from ingot.ir.program import Program


def identify_state(source: Program) -> bytes:
    """A digest of the state's names and types, and of the model's weights."""
    digest = hashlib.sha256()
    state = {weight for entry in source.entries for weight in entry.signature.state}
    ops = (node.op for entry in source.entries for node in entry.graph.walk()) if state else ()
    weights = {op.weight for op in ops if isinstance(op, Constant) and op.weight.role}
    for weight in sorted(state | weights, key=lambda weight: weight.name):
        kind = weight.kind.name if isinstance(weight, Instance) else str(weight.type)
        digest.update(f"{weight.name}\0{kind}\0".encode(errors="replace"))
        if weight not in state:
            digest.update(np.ascontiguousarray(weight.array).reshape(-1).view(np.uint8).data)
    return digest.digest()
