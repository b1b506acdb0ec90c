"""Prepares a model for another back end, which has a GELU kernel but none for SiLU or the norms."""

from collections import Counter

import torch
from torch import Tensor, nn

import ingot

aten = torch.ops.aten


@ingot.decomposition(aten.silu.default)
def silu(x: Tensor) -> Tensor:
    """This back end's tanh is faster than its sigmoid."""
    return x * (torch.tanh(x / 2) + 1) / 2


def operators(program: torch.export.ExportedProgram) -> str:
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    counts = Counter(str(node.target) for node in calls if hasattr(node.target, "namespace"))
    return "".join(f"\n  {count} {name}" for name, count in sorted(counts.items()))


def main() -> None:
    model = nn.Sequential(
        nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4), nn.SiLU()
    )
    example = torch.randn(2, 8)
    exported = torch.export.export(model.eval(), (example,))

    policy = ingot.Decompositions(disable=[aten.linear, aten.gelu])  # What the back end runs whole.
    prepared = exported.run_decompositions(policy.table())

    torch.testing.assert_close(prepared.module()(example), model(example))
    print(f"Exported:{operators(exported)}\nPrepared, with the same result:{operators(prepared)}")


if __name__ == "__main__":
    main()
