"""A program while it is drawn. Each line is run eagerly at once, and dropped if that fails."""

import itertools
import math
import re

from hypothesis import strategies as st

from ingot import InputError

from .programs import DYNAMIC, LAYOUTS, SCOPE, Input, Program

SIZES = (3, 2, 5, 1, 4, 7, 8, 16, 17, 33, 6, 1, 0)
DTYPES = ("float32",) * 10 + ("float64", "int64", "int32", "uint8", "bool", "bfloat16", "float16")
MOST_ELEMENTS = 40_000


def _names_in(text):
    return set(compile(text, "", "exec").co_names)


class Drawing:
    def __init__(self, draw):
        self._draw, self.scope = draw, dict(SCOPE)
        self.inputs, self.lines, self.names, self.read = [], [], [], set()
        self._numbers, self.exact = itertools.count(), set()
        """The values that no order of evaluation can round differently."""
        self.n, self.has_dynamic = self.choose((9, 11, 19)), self.choose((False, True))

    def choose(self, options):
        return options[self._draw(st.integers(0, len(options) - 1))]

    def size(self):
        return self.choose(SIZES + (self.n,) * 4 * self.has_dynamic)

    def new(self, shape=None, dtype=None):
        if shape is None:
            shape = [self.size() for _ in range(self.choose((2, 3, 1, 4, 0)))]
        while math.prod(shape) > MOST_ELEMENTS:
            shape = shape[1:]
        name = f"x{len(self.inputs)}"
        spelt = tuple(DYNAMIC if self.has_dynamic and x == self.n else x for x in shape)
        self.inputs.append(Input(name, spelt, dtype or self.choose(DTYPES), self.choose(LAYOUTS)))
        self.scope[name] = self.inputs[-1].make(self.n)
        self.exact.add(name)
        self.names.append(name)
        return name

    def pick(self):
        return self.choose(self.names[:-4:-1] * 4 + self.names) if self.names else self.new()

    def dtype(self, x):
        return str(self.scope[x].dtype).removeprefix("torch.")

    def axis(self, x):
        rank = max(1, self.scope[x].ndim)
        return self.choose(range(-rank, rank))

    def alike(self, x):
        return self.choose([y for y in self.names if self.scope[y].shape == self.scope[x].shape])

    def partner(self, x):
        """Something that broadcasts with it."""
        way = self.choose(("old", "new", "new", "number"))
        if way == "new":
            sizes = self.scope[x].shape[self.choose((0, 0, 1)) :]
            return self.new([self.choose((size, size, 1)) for size in sizes])
        return self.alike(x) if way == "old" else self.choose(("2", "0.5", "-3", "True"))

    def fill(self, template, x):
        """`(:1|2:)` is a choice. A name in braces is drawn once, where it first appears."""
        makers = {
            "x": lambda: x,
            "y": lambda: self.partner(x),
            "alike": lambda: self.alike(x),
            "a": lambda: self.axis(x),
            "b": lambda: self.axis(x),
            "size": self.size,
            "indices": lambda: self.new(self.scope[x].shape, "int64"),
            "list": lambda: self.new([self.size()], "int64"),
        }
        text = re.sub(r"\(:(.*?):\)", lambda found: self.choose(found[1].split("|")), template)
        holes = dict.fromkeys(re.findall(r"\{(\w+)\}", text))
        return text.format(**{hole: makers[hole]() for hole in holes})

    def _runs(self, line):
        try:
            exec(line, self.scope)
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError, InputError):
            return False
        return True

    def add(self, expression, jumps=False, rounds=False):
        """What jumps, in value or in gradient, takes only exact values."""
        name = self.fresh_name()
        used = _names_in(expression) & set(self.names)
        self.define(name, f"{name} = {expression}", used, jumps, rounds)

    def fresh_name(self):
        return f"v{next(self._numbers)}"

    def block(self, steps, x):
        """Draws steps from `x` on, out of sight of later lines. Gives their text and last value."""
        count, older = len(self.lines), set(self.names)
        for step in steps:
            before = len(self.lines)
            step(self, x)
            x = self.names[-1] if len(self.lines) > before else x
        self.names = [name for name in self.names if name in older or name[0] == "x"]
        lines, self.lines = self.lines[count:], self.lines[:count]
        return lines, x

    def define(self, name, line, used, jumps=False, rounds=False):
        """Adds a statement that computes `name` from the values in `used`."""
        if (jumps and not used <= self.exact) or not self._runs(line):
            return
        value = self.scope[name].double()
        if value.numel() > MOST_ELEMENTS or not value.abs().le(1e4).all():
            return
        self.lines.append(line)
        self.names.append(name)
        self.read |= used
        fits = (value * 64).frac().eq(0).all() and value.abs().le(256).all()
        # Eager rounds each narrow value, and a fused kernel only those that it stores.
        is_narrow = self.dtype(name) in ("bfloat16", "float16")
        if used <= self.exact and fits and not (rounds or is_narrow):
            self.exact.add(name)

    def write(self, statement, target):
        if target in self.exact and self._runs(statement):
            self.lines.append(statement)
            self.read.discard(target)

    def finished(self, has_control):
        computed = [name for name in self.names if name[0] == "v"]
        results = [x for x in computed if x not in self.read or self.choose(range(8)) == 7]
        used = _names_in("\n".join(self.lines))
        inputs = [x for x in self.inputs if x.name in used]
        return Program(tuple(inputs), tuple(self.lines), tuple(results), self.n, has_control)
