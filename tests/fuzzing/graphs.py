"""Random Graphs, to compare generated C with the interpreter.

`python -m tests.fuzzing.graphs FIRST LAST [WAY]` checks the seeds in that range.
"""

import random
import sys

import numpy as np

from ingot import in_process
from ingot.ir import convention, indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.control import Branch, While
from ingot.ir.dtypes import DType, storage
from ingot.ir.functions import COMBINERS
from ingot.ir.graph import TensorType, Weight
from ingot.ir.hot import Conv, Depthwise, Matmul, Window
from ingot.ir.interpret import interpret
from ingot.ir.primitives import Argsort, Bitcast, Gather, Scan, Scatter, concrete
from ingot.ir.program import Binding, Entry, Program, Signature
from ingot.pipeline import compile_program
from tests.helpers.runtimes import executed

F32 = DType.float32
LENGTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 32, 35)


class Generator:
    """All data are small whole numbers, so that every order of summing gives the same result."""

    def __init__(self, seed, left_out=()):
        self.left_out = left_out
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.builder, self.values, self.extra = Builder(), [], []
        self.top = self.builder
        count = self.random.choice([0, 0, 1, 2])
        self.symbols = [sizes.Symbol(x, self.random.choice([0, 1, 2]), 40) for x in "nm"[:count]]
        for symbol in self.symbols:
            self.input((symbol,), F32)

    def length(self):
        return self.random.choice([*LENGTHS, *self.symbols * 4])

    def data(self, shape, dtype):
        return np.asarray(self.numbers.integers(-3, 4, shape)).astype(storage(dtype))

    def input(self, shape, dtype):
        if all(isinstance(size, int) for size in shape) and self.random.random() < 0.25:
            return self.builder.constant(Weight("w", dtype, self.data(shape, dtype)))
        return self.top.param(TensorType(dtype, shape))

    def pick(self):
        if not self.values or self.random.random() < 0.08:
            shape = tuple(self.length() for _ in range(self.random.randint(0, 4)))
            while sizes.bounds(sizes.product(shape))[1] > 60_000:
                shape = shape[1:]
            return self.input(shape, F32)
        return self.random.choice(self.values[-3:] if self.random.random() < 0.8 else self.values)

    def like(self, x):
        """Something of the dtype of `x` that broadcasts to it."""
        fitting = [y for y in self.values if y.type == x.type]
        if fitting and self.random.random() < 0.6:
            return self.random.choice(fitting)
        return self.input(tuple(self.random.choice([1, n, n]) for n in x.shape), x.dtype)

    def axis(self, x):
        return self.random.randrange(x.rank)

    def tamed(self, x):
        """Keeps numbers small."""
        b = self.builder
        return b.pointwise("max", b.pointwise("min", x, 9), -9)

    def grow(self, steps):
        for _ in range(steps):
            x = self.pick()
            moves = ANY_RANK + (WITH_AXES if x.rank else [])
            result = self.random.choice([x for x in moves if x not in self.left_out])(
                self, self.builder, x
            )
            if result and sizes.bounds(result.type.numel)[1] <= 200_000:
                self.values.append(result)


def arithmetic(g, b, x):
    name = g.random.choice(["add", "sub", "max", "mul"])
    result = b.pointwise(name, x, g.like(x))
    return g.tamed(result) if name == "mul" else result


def costly(g, b, x):
    return b.pointwise("round", b.pointwise("mul", b.pointwise("tanh", x), 5))


def choose(g, b, x):
    test = b.pointwise(g.random.choice(["lt", "eq"]), x, g.like(x))
    if x.rank and g.random.random() < 0.3:
        test = b.reduce(g.random.choice(["or", "and"]), test, [g.axis(x)], keep_axes=True)
    return b.pointwise("where", test, g.like(x), x)


def other_dtype(g, b, x):
    dtype = g.random.choice([DType.int64, DType.int8, DType.float64, DType.float16, DType.bool])
    y = b.cast(x, dtype)
    if dtype in (DType.int64, DType.int8):
        y = b.pointwise(g.random.choice(["floor_divide", "remainder", "xor"]), y, 3)
    if x.rank and dtype in (DType.int64, DType.float64) and g.random.random() < 0.5:
        y = b.pointwise("sub", y, b.reduce("add", y, [g.axis(x)], keep_axes=True))
    g.extra.append(y)
    return g.tamed(b.cast(y, F32))


def counted(g, b, x):
    formula = sizes.total(g.random.randint(0, 3) * axis for axis in indexing.axes(x.shape))
    return b.pointwise("add", x, b.iota(x.shape, formula % 5, F32))


def repeat(g, b, x):
    at = g.random.randint(0, x.rank)
    wider = b.reshape(x, (*x.shape[:at], 1, *x.shape[at:]))
    return b.broadcast(wider, (*x.shape[:at], g.length(), *x.shape[at:]))


def permute(g, b, x):
    return b.permute(x, g.random.sample(range(x.rank), x.rank))


def reshape(g, b, x):
    at = g.axis(x)
    size = sizes.product(x.shape[at : at + 2])
    factor = g.random.choice([f for f in (1, 2, 3, 4, 16, *g.symbols) if size % f == 0])
    middle = (size,) if factor == 1 else tuple(g.random.sample([factor, size // factor], 2))
    return b.reshape(x, (*x.shape[:at], *middle, *x.shape[at + 2 :]))


def cut(g, b, x):
    axis, step = g.axis(x), g.random.choice([1, 1, 2, 3, -1])
    size = x.shape[axis]
    start = sizes.minimum(g.random.choice([0, 1, 2, size // 2]), size)
    length = sizes.ceil_divide(size - start, abs(step))
    return b.slice(x, axis, start if step > 0 else size - 1 - start, length, step)


def join(g, b, x):
    axis = g.axis(x)
    others = [
        g.like(x) if g.random.random() < 0.5 else costly(g, b, x)
        for _ in range(g.random.randint(1, 3))
    ]
    pieces = [
        b.broadcast(y, (*x.shape[:axis], y.shape[axis], *x.shape[axis + 1 :])) for y in others
    ]
    return b.concat([x, *pieces], axis)


def pad(g, b, x):
    return b.pad(x, g.axis(x), g.random.randint(0, 2), g.random.randint(0, 3), -1)


def pool(g, b, x):
    axis, step = g.axis(x), g.random.randint(1, 2)
    padded = b.pad(x, axis, 1, 2, -9)
    shape = (*x.shape[:axis], x.shape[axis] // step + 1, *x.shape[axis + 1 :], 3)
    *index, tap = indexing.axes(shape)
    index[axis] = index[axis] * step + tap
    return b.reduce("max", b.view(padded, shape, tuple(index)), [x.rank])


def reduce(g, b, x, keep_axes=False):
    axes = g.random.sample(range(x.rank), g.random.randint(1, min(x.rank, 2)))
    return g.tamed(b.reduce(g.random.choice(["add", "add", "max", "min"]), x, axes, keep_axes))


def normalize(g, b, x):
    return costly(g, b, b.pointwise("sub", x, reduce(g, b, x, keep_axes=True)))


def scan(g, b, x):
    return g.tamed(b.apply(Scan(COMBINERS[g.random.choice(["add", "max"])], g.axis(x)), x))


def indexed(g, b, x):
    axis = g.axis(x)
    if not sizes.at_most(1, x.shape[axis]):
        return None
    shape = (*x.shape[:axis], g.length(), *x.shape[axis + 1 :])
    given = g.input(tuple(g.random.choice([1, size]) for size in shape), DType.int64)
    limit = b.iota((), x.shape[axis])
    indices = b.broadcast(b.pointwise("fmod", given, limit), shape)
    picks = tuple(None if n == axis else at for n, at in enumerate(indexing.axes(shape)))
    if g.random.random() < 0.6:
        return b.apply(Gather(picks, True), x, indices)
    combiner = g.random.choice([None, COMBINERS["add"]])
    return b.apply(Scatter(picks, True, combiner), x, g.input(shape, F32), indices)


def multiply(g, b, x):
    depth, columns = x.shape[-1], g.length()
    left = b.reshape(x, (1, 1, sizes.product(x.shape[:-1]), depth))
    right = b.permute(g.input((1, 1, columns, depth), F32), (0, 1, 3, 2))
    result = b.reshape(b.apply(Matmul(), left, right), (*x.shape[:-1], columns))
    return g.tamed(b.pointwise("add", result, g.like(result)))


def convolve(g, b, x):
    if x.rank not in (3, 4) or not isinstance(channels := x.shape[1], int) or channels == 0:
        return None
    image = b.permute(x, (0, *range(2, x.rank), 1))
    windows = (Window(3, g.random.randint(1, 2), 1, 1, 2),) * (x.rank - 2)
    taps = 3 ** len(windows)
    if g.random.random() < 0.4:
        result = b.apply(Depthwise(windows), image, g.input((taps, channels), F32))
    else:
        filters = g.input((1, taps * channels, g.random.choice(LENGTHS)), F32)
        result = b.apply(Conv(windows), image, filters)
    result = b.permute(result, (0, x.rank - 1, *range(1, x.rank - 1)))
    for name in g.random.choices(["add", "mul"], k=2):
        result = b.pointwise(name, result, g.input((result.shape[1], *[1] * len(windows)), F32))
    return g.tamed(result)


def recur(g, b, x):
    if b is not g.top or x.shape[0] == 0:
        return None

    def step(body, counter, carried):
        outer, extra = g.values, g.extra
        g.builder, g.extra = body, []
        mixed = g.tamed(body.pointwise("add", carried[0], body.select(x, 0, counter)))
        g.values = [*outer, carried[0], mixed]
        g.grow(3)
        results = [mixed, g.values[-1]]
        g.builder, g.values, g.extra = b, outer, extra
        return results

    last, stack = b.loop(x.shape[0], [b.full(x.shape[1:], 1, F32)], step)
    g.values.append(last)
    return stack


def order(g, b, x):
    axis = g.axis(x)
    keep = sizes.minimum(g.random.choice([1, 3, 99]), x.shape[axis])
    bits = b.apply(Bitcast(DType.int32), b.pointwise("add", x, 1000))
    return g.tamed(b.cast(b.apply(Argsort(axis, keep), b.cast(bits, DType.int64)), F32))


def branch(g, b, x):
    def arm(name):
        return b.body([], lambda inner, _: [inner.pointwise(name, x, 1), x])

    total = b.reduce("add", x, range(x.rank))
    return b.emit(Branch(arm("add"), arm("sub")), b.pointwise("lt", total, 0))[0]


def count_up(g, b, x):
    start = [x, g.tamed(b.reduce("add", x, range(x.rank)))]
    test = b.body(start, lambda inner, v: [inner.pointwise("lt", v[1], 3)])
    body = b.body(start, lambda c, v: [c.pointwise("sub", x, v[0]), c.pointwise("add", v[1], 2)])
    return b.emit(While(test, body), *start)[0]


ANY_RANK = [arithmetic, arithmetic, costly, choose, other_dtype, counted, repeat, branch, count_up]
WITH_AXES = [permute, permute, reshape, reshape, cut, join, pad, pool, reduce, normalize]
WITH_AXES += [normalize, scan, indexed, multiply, convolve, recur, order]


def random_program(seed, left_out=()):
    g = Generator(seed, left_out)

    while len(g.values) < 2:
        g.grow(g.random.randint(2, 16))
    candidates = g.values + g.extra
    graph = g.builder.finish([g.values[-1], *g.random.sample(candidates, g.random.randint(0, 2))])
    signature = Signature(
        "forward",
        tuple(f"x{n}" for n in range(len(graph.params))),
        tuple(f"y{n}" for n in range(len(graph.results))),
        bindings=tuple(Binding(symbol, n, 0) for n, symbol in enumerate(g.symbols)),
        conditions=tuple(g.builder.conditions),
    )
    return g, Program((Entry(signature, graph),))


def conventions(program):
    signature, leaf = program.entries[0].signature, convention.Leaf()
    calling = convention.Convention(
        tuple((name, leaf) for name in signature.inputs),
        len(signature.inputs),
        convention.Sequence((leaf,) * len(signature.outputs)),
    )
    return {"forward": calling}


def compiled(program, dump=None):
    artifact = compile_program(program, dump=dump, progress=lambda _: None)
    return in_process.build_model(
        artifact, conventions(program), threads=2, dump=dump, tensors_by_default=False
    )


def generic(program, dump=None):
    return executed(program, conventions(program), threads=2, in_torch=False)


def in_its_runtime(program, dump=None):
    return executed(program, conventions(program), threads=2, in_torch=False, compiles=True)


WAYS = {way.__name__: way for way in (compiled, generic, in_its_runtime)}


def check(seed, dump=None, way="compiled"):
    g, program = random_program(seed)
    (entry,) = program.entries
    model, signature = WAYS[way](program, dump), entry.signature
    for _ in range(5 if g.symbols else 1):
        known = {s: g.random.choice([s.low, s.low + 1, 3, 16, 19, s.high]) for s in g.symbols}
        inputs = [g.data(concrete(x.shape, known), x.dtype) for x in entry.graph.params]
        if any(sizes.evaluate(x.margin, known.__getitem__) < 0 for x in signature.conditions):
            continue
        for actual, expected in zip(
            model(*inputs), interpret(entry.graph, inputs, known), strict=True
        ):
            np.testing.assert_array_equal(actual, expected, f"seed {seed}, {known}", strict=True)


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        print(number, end=" ", flush=True)
        check(number, way=sys.argv[3] if sys.argv[3:] else "compiled")
