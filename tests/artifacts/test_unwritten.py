"""What a plan does not write comes back as zeros, whatever the memory held before.

fixtures/version1_runtime.tar.xz is the first release's runtime of no operators, without libraries.
"""

import ctypes
import json
import pickle
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

import ingot
from ingot import api
from ingot.artifacts.file import standalone
from ingot.backends.bytecode import encoding
from ingot.backends.bytecode.encoding import (
    ARENA,
    FIRST_PARAMETER,
    FIRST_PORT,
    Action,
    FormulaRecord,
    InstructionRecord,
    Need,
    Operation,
    ParameterRecord,
    PlaceRecord,
    Routine,
    StepRecord,
)
from ingot.ir.dtypes import DType
from ingot.options import Options
from ingot.runtime.model import program_of
from ingot.runtime.shared_library import Tensor
from tests.helpers.paths import FIXTURES
from tests.toolchain.targets import kit

X, GARBAGE = np.float32([1, 2, 3, 4]), 77
INPUT, FIRST, SECOND = range(FIRST_PORT, FIRST_PORT + 3)
FLOAT32 = DType.float32.value
NEEDS = (
    *("absent", "map", "fold", "reduce_add.float32", "matmul.float32", "conv.float32"),
    *("depthwise", "attention"),
)


def copy(source, start, target, at, count):
    """Here the number of a formula is also its value."""
    places = PlaceRecord(source, 4 * start), PlaceRecord(target, 4 * at)
    return StepRecord(Action.COPY, amount=4 * count, places=places)


def move(count, stride=1, start=0, source=0):
    """An instruction that copies elements from parameter `source` to parameter 1."""
    grid = 2, 2, 1, count, 0, stride, 0, 1
    places = PlaceRecord(FIRST_PARAMETER + 1, 4 * start), PlaceRecord(FIRST_PARAMETER + source, 0)
    return InstructionRecord(NEEDS.index("map"), 0, (*grid, FLOAT32, FLOAT32, 0), places)


def of_nothing(kernel, operand_count, *sizes):
    """A kernel that has four results, and no terms for any."""
    places = PlaceRecord(FIRST_PARAMETER + 1, 0), *[PlaceRecord(FIRST_PARAMETER, 0)] * operand_count
    return (
        (call(INPUT, FIRST),),
        (InstructionRecord(NEEDS.index(kernel), 0, sizes, places),),
        [0] * 4,
    )


def call(source, target):
    return StepRecord(Action.CALL, places=(PlaceRecord(source, 0), PlaceRecord(target, 0)))


# The steps, the body of the one routine, and the first output. The second is always zeros.
COPIES = {
    "nothing": ((), (), [0, 0, 0, 0]),
    "the start": ((copy(INPUT, 0, FIRST, 0, 2),), (), [1, 2, 0, 0]),
    "the middle": ((copy(INPUT, 0, FIRST, 1, 2),), (), [0, 1, 2, 0]),
    "both ends": ((copy(INPUT, 3, FIRST, 3, 1), copy(INPUT, 0, FIRST, 0, 1)), (), [1, 0, 0, 4]),
    "a copy onto itself": ((copy(FIRST, 0, FIRST, 0, 4),), (), [0, 0, 0, 0]),
    "a read before the write": (
        (copy(FIRST, 0, SECOND, 0, 4), copy(INPUT, 0, FIRST, 0, 4)),
        (),
        [1, 2, 3, 4],
    ),
    "a jump": ((StepRecord(Action.JUMP, target=2), copy(INPUT, 0, FIRST, 0, 4)), (), [0, 0, 0, 0]),
    "the workspace": ((copy(ARENA, 0, FIRST, 0, 4),), (), [0, 0, 0, 0]),
}
CALLS = {
    "a whole call": ((call(INPUT, FIRST),), (move(4),), [1, 2, 3, 4]),
    "an empty routine": ((call(INPUT, FIRST),), (), [0, 0, 0, 0]),
    "a short call": ((call(INPUT, FIRST),), (move(2, start=1),), [0, 1, 2, 0]),
    "a stride of two": ((call(INPUT, FIRST),), (move(2, stride=2),), [1, 0, 2, 0]),
    "a stride of zero": ((call(INPUT, FIRST),), (move(4, stride=0),), [4, 0, 0, 0]),
    "one parameter in place": ((call(INPUT, FIRST),), (move(4, source=1),), [0, 0, 0, 0]),
    "two parameters in place": ((call(FIRST, FIRST),), (move(4),), [0, 0, 0, 0]),
}
MATRIX, AXIS, EMPTY_AXIS = (FLOAT32, 0, 0, 0, 4, 1), (1, 1, 0, 1, 1, 1, 0), (0, 1, 0, 1, 1, 1, 0)
SUM = -1 - NEEDS.index("reduce_add.float32")
EMPTY_SUMS = {
    "fold": of_nothing("fold", 1, 2, 2, 4, 0, 1, 0, 0, 1, SUM),
    "matmul": of_nothing("matmul.float32", 2, 4, 1, 1, 1, 0, 4, *MATRIX, *MATRIX),
    "no channels": of_nothing("conv.float32", 2, 4, 1, 0, *AXIS * 3, 1, 0, 4, *MATRIX),
    "no pixels": of_nothing("conv.float32", 2, 4, 1, 0, *EMPTY_AXIS * 3, 1, 1, 4, *MATRIX),
    "depthwise": of_nothing("depthwise", 2, 4, 1, 0, *EMPTY_AXIS * 3, 4, 1),
    "attention": of_nothing("attention", 3, 4, 1, 1, 1, 1, 0, 4, 4, *[0] * 15),
}
PLANS = COPIES | CALLS | EMPTY_SUMS


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    """Gives a file whose `forward` has that plan, and whose `dirty` writes all that it can."""
    sources = dict.fromkeys(("forward", "dirty"), lambda x: (x + 1, x + 2))
    examples = dict.fromkeys(sources, (torch.ones(4),))
    honest = api.pack_in_memory(api.Request(sources, examples, None, Options()), "pair", len)
    formulas = tuple(FormulaRecord(Operation.CONSTANT, value) for value in range(65))
    everywhere = tuple(copy(INPUT, 0, target, 0, 4) for target in (FIRST, SECOND, ARENA))

    def pack(name):
        steps, body, _ = PLANS[name]
        parameters = ParameterRecord(FLOAT32, 0, 16), ParameterRecord(FLOAT32, 1, 16)
        routines = (Routine(parameters, InstructionRecord(0, 0, (), ()), 0, body),)
        common = {"formulas": formulas, "dims": (4, 4, 4), "arena_bytes": 64, "routines": routines}
        entries = tuple(
            replace(entry, steps=steps if entry.name == "forward" else everywhere, **common)
            for entry in honest.assembly.plan.entries
        )
        needs = tuple(Need(need, "") for need in NEEDS)
        plan = encoding.encode(replace(honest.assembly.plan, needs=needs, entries=entries))
        file = tmp_path_factory.mktemp("packed") / "m.ingot"
        artifact = replace(honest.artifact, bytecode=plan)
        standalone.write(artifact, honest.conventions, file, embed=False)
        return file

    return pack


def run_in_c(model, inputs, outputs, workspace):
    """Runs twice through the C interface, each time with garbage in all that it lends."""
    program = program_of(model)
    library, session = program.library, program.library.create("session_create", program.address, 1)
    arrays = *inputs, *outputs
    ports = [Tensor(x.ctypes.data, DType[x.dtype.name].value, x.ndim, x.shape) for x in arrays]
    given, results = (Tensor * len(inputs))(*ports[: len(inputs)]), ports[len(inputs) :]
    start = workspace.ctypes.data + -workspace.ctypes.data % 64
    lent = ctypes.c_void_p(session), ctypes.c_void_p(start), ctypes.c_size_t(workspace.nbytes - 64)
    try:
        for _ in range(2):
            assert not library._handle["runtime_set_workspace"](*lent, None)
            for array in (*outputs, workspace):
                array.fill(GARBAGE)
            made = (Tensor * len(results))(*results)
            library.call("run", session, 0, given, len(given), made, len(made))
    finally:
        library.functions["session_destroy"](session)


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANS)
def test_in_c(pack, runtime, name):
    model = ingot.load(pack(name), runtime=runtime(":everything", "--generic-only"))
    outputs = np.empty((2, 4), np.float32)
    run_in_c(model, [X], outputs, np.empty(1 << 16, np.float32))
    assert outputs.tolist() == [PLANS[name][2], [0] * 4]


@pytest.mark.parametrize("kernels", [(), ("--generic-only",)])
def test_an_output_that_a_kernel_fills_is_not_cleared_first(runtime, run, kernels):
    """Only a kernel that fails at once can show it."""
    run("pack", ":lookup", "-o", "m.ingot")
    model = ingot.load("m.ingot", runtime=runtime(":lookup", *kernels))
    output = np.empty((3, 4), np.float32)
    with pytest.raises(ingot.InputError, match="out of bounds"):
        run_in_c(model, [np.int64([99] * 3)], [output], np.empty(1 << 16, np.float32))
    assert (output[-1] == GARBAGE).all()


@pytest.fixture(scope="module")
def first_runtime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    archive = FIXTURES / "version1_runtime.tar.xz"
    subprocess.run(["tar", "-xf", archive], cwd=folder, check=True)
    kit.run("make", "libruntime.so", "ARCH_FLAGS=", "CFLAGS=-O0", cwd=folder / "runtime")
    return folder / "runtime"


@pytest.mark.parametrize("release", ["first", "this"])
def test_in_python(pack, runtime, first_runtime, release):
    folder = first_runtime if release == "first" else runtime(":mlp", "--generic-only")
    for name, (_, _, expected) in COPIES.items():
        if name == "the workspace":
            continue  # It holds what `dirty` left there.
        loaded = ingot.load(pack(name), runtime=folder)
        twin = pickle.loads(pickle.dumps(ingot.load(pack(name), runtime=folder, mapped=True)))
        for model in (loaded, twin):
            for x in (X, torch.tensor(X)):
                model["dirty"](x)  # Its outputs are freed, and their memory is used again.
                assert [y.tolist() for y in model(x)] == [expected, [0] * 4], name


IN_NODE = """
const model = await (await import(process.argv[1])).load({ file: process.argv[2] });
const x = [{ data: [1, 2, 3, 4], shape: [4] }];
model.run(x, "dirty");
console.log(JSON.stringify(Object.values(model.run(x)).map(({ data }) => [...data])));
"""


def test_in_javascript(pack, run, tmp_path):
    kit.zig(), kit.need("node")
    with kit.without_cc():
        run("runtime", "--target", "wasm32", "-o", "wasm")
    file = pack("the middle")
    command = "node", "--input-type=module", "-e", IN_NODE, tmp_path / "wasm/runtime.mjs", file
    assert json.loads(kit.run(*command).stdout) == [[0, 1, 2, 0], [0] * 4]

    run("pack", ":lookup", "-o", file)
    packed = bytearray(file.read_bytes())
    packed[-1] ^= 0x40
    file.write_bytes(packed)
    assert "the weights do not match their checksum" in kit.run(*command, status=1).stderr
