"""Random Graphs on a GPU, against the interpreter.

Half get random teams in place of good ones, since any team must give the same results.
"""

import ctypes
import math
import mmap

import numpy as np
import pytest
import torch

from ingot.backends.c.elements import scalar_expression
from ingot.backends.c.syntax import function, value_type
from ingot.backends.gpu import schedule
from ingot.backends.gpu.program import SizedProgram, constant_bytes
from ingot.backends.gpu.tasks import Team
from ingot.dump import Dump
from ingot.ir import sizes
from ingot.ir.dtypes import DType, storage
from ingot.ir.functions import FUNCTIONS
from ingot.ir.interpret import interpret
from ingot.ir.primitives import Bitcast, Cast, Pointwise, Scatter, concrete
from ingot.pipeline import GPU, make_plan
from tests.fuzzing import graphs
from tests.helpers.sweeps import sampled

BY_PYTORCH = (graphs.multiply, graphs.convolve, graphs.order)
CONTROL_FLOW = (graphs.recur, graphs.repeat, graphs.branch, graphs.count_up)


def fenced(size, alignment):
    """Bytes that end where a page that faults begins, as nearly as their alignment allows."""
    end = -(-max(1, size + alignment) // mmap.PAGESIZE) * mmap.PAGESIZE + mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    for fence in (0, end):
        address = ctypes.c_void_p(block.ctypes.data + fence)
        assert not ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0)
    start = (end - size) // alignment * alignment
    return torch.from_numpy(block[start : start + size])


def placed(gpu, size, alignment, array=None):
    is_real = gpu.device.type != "cpu"
    memory = torch.empty(size, dtype=torch.uint8, device=gpu.device) if is_real else None
    memory = fenced(size, alignment) if memory is None else memory
    if array is None or not size:
        return memory.fill_(0x7F)
    return memory.copy_(torch.frombuffer(bytearray(array.tobytes()), dtype=torch.uint8))


def run(gpu, plan, inputs, known, is_aligned):
    program = SizedProgram(plan, gpu.opened, known, is_aligned, Dump())
    types = [port.type for port in plan.procedures[0].ports[len(inputs) :]]
    shapes = [(concrete(x.shape, known), storage(x.dtype)) for x in types]
    given = [placed(gpu, x.nbytes, 16 if is_aligned else x.itemsize, x) for x in inputs]
    outputs = [placed(gpu, math.prod(shape) * dtype.itemsize, 16) for shape, dtype in shapes]
    constants = constant_bytes(plan)
    others = placed(gpu, program.workspace_bytes, 16), placed(gpu, constants.size, 16, constants)
    program.run([x.data_ptr() for x in (*given, *outputs, *others)], 0)
    found = (x.cpu().numpy().tobytes() for x in outputs)
    return [np.frombuffer(x, t).reshape(shape) for x, (shape, t) in zip(found, shapes, strict=True)]


def check(seed, gpu, monkeypatch):
    g, program = graphs.random_program(seed, BY_PYTORCH + CONTROL_FLOW)
    (entry,) = program.entries
    scatters = (node.op for node in entry.graph.nodes if isinstance(node.op, Scatter))
    if any(None in op.picks and not op.combiner for op in scatters):
        # Where two updates meet, either may win.
        g, program = graphs.random_program(seed, (*BY_PYTORCH, *CONTROL_FLOW, graphs.indexed))
        (entry,) = program.entries

    def any_team(task, known):
        if not task.sweeps:
            return Team()
        parts = 1 if any(x.after for x in task.sweeps) else g.random.choice([1, 1, 2, 4])
        units = sizes.evaluate(schedule.tasks.count(task.counters), known.__getitem__)
        size = g.random.choice([1, 2, 4, 8, *[32, 64, 128, 256] * (units < 200)])
        return Team(size, g.random.random() < 0.5, parts)

    plan = make_plan(program, Dump(), GPU)
    for _ in range(2 if g.symbols else 1):
        known = {s: g.random.choice([s.low, s.low + 1, 3, 16, 19, s.high]) for s in g.symbols}
        inputs = [g.data(concrete(x.shape, known), x.dtype) for x in entry.graph.params]
        if any(sizes.evaluate(x.margin, known.__getitem__) < 0 for x in entry.signature.conditions):
            continue
        with monkeypatch.context() as patch:
            if seed % 2:
                patch.setattr(schedule, "choose_team", any_team)
            results = run(gpu, plan, inputs, known, is_aligned=g.random.random() < 0.8)
        for actual, expected in zip(results, interpret(entry.graph, inputs, known), strict=True):
            np.testing.assert_array_equal(actual, expected, f"seed {seed}, {known}", strict=True)


def every_function():
    """A kernel with each C template of each pointwise function, and each cast."""
    rows = [(Pointwise(f), x) for f in FUNCTIONS.values() for x in DType if f.template(x)]
    rows += [(Cast(x), y) for x in DType for y in DType if x is not y]
    rows += [(Bitcast(DType.int16), DType.float16), (Bitcast(DType.float64), DType.int64)]
    lines = [f"const {value_type(x)} *{x}s = (const {value_type(x)} *)given;" for x in DType]
    for at, (op, dtype) in enumerate(rows):
        arity = op.function.arity if isinstance(op, Pointwise) else 1
        text = scalar_expression(op, [f"{dtype}s[{n}]" for n in range(arity)], dtype, on_gpu=True)
        lines.append(f"found[{at}] = {text};")
    includes = '#include "gpu.h"\n#include "special.h"\n'
    return includes + function("IG_KERNEL every(void *given, double *found)", lines)


@pytest.mark.parametrize("seed", sampled(range(1000), 67))
def test_a_random_graph(seed, gpu, monkeypatch):
    check(seed, gpu, monkeypatch)


def test_pieces_whose_loops_have_one_counter(one_gpu, monkeypatch):
    check(160, one_gpu, monkeypatch)
