"""Compares both doors of the JIT with eager PyTorch: results, gradients and inputs afterwards."""

import re

import torch
from torch.utils._pytree import tree_leaves

import ingot
from tests.helpers.support import assert_same


def through_torch_compile(function, dynamic=False, **options):
    options = {"fallback": False, **options}
    return torch.compile(
        function, backend="ingot", options=options, dynamic=dynamic, fullgraph=True
    )


def through_jit(function, dynamic=False, **options):
    strategy = [("dynamic", 4)] if dynamic else None
    return ingot.jit(function, strategy=strategy, **{"fallback": False, **options})


DOORS = {"torch.compile": through_torch_compile, "ingot.jit": through_jit}


def outcome(function, inputs, parameters=()):
    """All that a call does."""
    result = function(*inputs)
    tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
    leaves = [x for x in (*tree_leaves(inputs), *parameters) if getattr(x, "requires_grad", False)]
    roots, generator = [x for x in tensors if x.requires_grad], torch.Generator().manual_seed(1)
    vectors = [torch.randn(x.shape, dtype=x.dtype, generator=generator).to(x.device) for x in roots]
    return {
        "result": result,
        "strides": [
            [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1 and x.numel()]
            for x in tensors
        ],
        "requires_grad": [x.requires_grad for x in tensors],
        "gradients": torch.autograd.grad(roots, leaves, vectors, allow_unused=True)
        if roots
        else (),
        "inputs afterwards": inputs,
    }


def assert_agrees(fast, eager, make_inputs, **tolerances):
    """Compares the second call too, since `ingot.jit` runs the first eagerly."""
    parameters = list(eager.parameters()) if isinstance(eager, torch.nn.Module) else []
    before = sum(x.hits for x in getattr(fast, "specializations", ()))
    for seed in (0, 1):
        outcomes = []
        for function in (fast, eager):
            torch.manual_seed(seed)
            outcomes.append(outcome(function, make_inputs(), parameters))
        assert_same(*outcomes, **tolerances)
    if hasattr(fast, "specializations"):
        assert sum(x.hits for x in fast.specializations) > before


def kernel_counts(dump):
    """The calls of kernels in each segment that was dumped, by its role."""
    counts = {}
    for folder in sorted(dump.iterdir()):
        calls = len(re.findall(r"IG_(?:CALL|ROW)\(", (folder / "program.c").read_text()))
        counts.setdefault(folder.name.partition("-")[2], []).append(calls)
    return counts
