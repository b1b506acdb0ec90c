"""Compares eager PyTorch with Ingot on random programs with branches, loops and sizes from data.

All values are small whole numbers, so both sides compute exactly and must take the same paths.
"""

import argparse
import gc
import random
import sys
import warnings
from collections import Counter

from .__main__ import restart_under_sanitizers

HEAD = """\
def program(x, y):
    a, b, v, s = x + 1, y.clone(), x[x > 0], y.sum()
    i, k = 0, 1
    items, pieces, table = [s], [y], {"p": x * 2}
"""
RESULT = "return a, b, v, s, i + k, torch.stack(items), torch.cat(pieces), table['p']"
TESTS = (
    "bool(s > {n})",
    "bool(a.sum() > b.sum())",
    "bool(a[0] > 0)",
    "bool((b == {n}).any())",
    "len(v) > {m}",
    "v.numel() == 0",
    "len(v) > 0 and bool(v.max() > {n})",
    "i > k",
    "(i + k) % 2 == 0",
    "len(items) > {m}",
    "x.shape[0] > 3 + {m}",
    "x.shape[0] % 2 == 0",
    "{n} < int(s) < 4",
)
STEPS = (
    "a = (a * 2 + s) % 7 - 3",
    "a = a.flip(0) - x",
    "a = torch.where(a > {n}, x, -a)",
    "b = (b + a.sum()) % 5 - 2",
    "b = b.roll(1)",
    "b.neg_()",
    "b[{m}] = s",
    "b[1:] += 1",
    "b[(i + k) % 4] -= 1",
    "a[0] = float(k)",
    "v = v[v > {n}]",
    "v = a[a > {n}]",
    "v = v[1:]",
    "v = torch.cat([v[:4], b[:{m}]])",
    "v = v + s",
    "v = v[:0]",
    "v = a[: int(s) % 3] * 1",
    "v = v.unique()",
    "v = v.unique_consecutive()",
    "v = v.sort().values",
    "v = v.cumsum(0) % 5 - 2",
    "v = (v > {n}).nonzero()[:, 0].float()",
    "v = b.masked_select(b != s)",
    "v = torch.bincount(v.long() % 4).float()",
    "v = b.repeat_interleave(b.long() % 3)",
    "v = torch.arange(k % 4).float()",
    "v = (v[:, None] * v[:2]).sum(1) % 3",
    "a[a > {n}] = s",
    "s = (s + v.sum()) % 5 - 2",
    "s = a.max() if {test} else b.min()",
    "s = b[k % 4] * 1",
    "i += 1",
    "i = len(v)",
    "k = int(s) % 3",
    "i, k = k, i",
    "k = [3, 0, 2][int(s) % 3]",
    "s = [a, b, v][k % 3].sum() % 5 - 2",
    "items.append(s + 1)",
    "items.append(items[-1] - 1)",
    "pieces.append(v * 1)",
    "table['p'] = table['p'].flip(0) + 1",
    "a, table['p'] = table['p'] * 1, a * 1",
)
SHARING = (
    "table['p'] = a",
    "a = table['p']",
    "a = a if {test} else table['p']",
    "a = a.flip(0) - x",
    "table['p'] = table['p'] + 1",
    "a += 1",
    "a[0] = s",
    "table['p'].neg_()",
    "s = (s + a.sum()) % 5 - 2",
)
"""The steps of every fourth program. Many of those are refused, but none may be wrong."""
ROUNDS = ("range({m} + 2)", "range(len(v))", "range(x.shape[0])", "range(k % 4)", "range(6)")
ITEMS = ("v[:4] * 1", "v.tolist()")
MOST_DEPTH, MOST_BLOCKS = 2, 4


class Drawing:
    def __init__(self, seed):
        self.random, self.blocks = random.Random(seed), 0
        self.steps = SHARING if seed % 8 > 5 else STEPS
        self.most_blocks = self.random.randint(1, MOST_BLOCKS)

    def filled(self, options):
        choose, template = self.random.randint, self.random.choice(options)
        test = self.test() if "{test}" in template else ""
        return template.format(n=choose(-2, 2), m=choose(0, 3), test=test)

    def test(self):
        form = self.random.choice(("{}", "{}", "{}", "not ({})", "{} and {}", "{} or {}"))
        return form.format(self.filled(TESTS), self.filled(TESTS))

    def block(self, depth, in_loop, least=1):
        count = self.random.randint(least, least + 2)
        return [f"    {x}" for _ in range(count) for x in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        is_full = depth >= MOST_DEPTH + in_loop or self.blocks == self.most_blocks
        if is_full or self.random.random() < 0.55:
            return [self.filled(self.steps)]
        self.blocks += 1
        kind, name = self.random.random(), f"n{self.blocks}"
        if kind < 0.6 or depth >= MOST_DEPTH:
            jumps = ["", "", RESULT, *(["break", "continue"] if in_loop else [])]
            lines = [f"if {self.test()}:", *self.block(depth + 1, in_loop)]
            lines += [f"    {jump}" for jump in [self.random.choice(jumps)] if jump]
            has_else = self.random.random() < 0.4
            return lines + (["else:", *self.block(depth + 1, in_loop)] if has_else else [])
        if kind < 0.65:
            head = [f"for {name} in {self.filled(ITEMS)}:", f"    s = (s + {name}) % 5 - 2"]
        elif kind < 0.8:
            head = [f"for {name} in {self.filled(ROUNDS)}:", f"    k = (k + {name}) % 5"]
        else:
            head = [f"{name} = 0", f"while {name} < 4 and ({self.test()}):", f"    {name} += 1"]
        return head + self.block(depth + 1, in_loop=True)


def drawn(seed):
    drawing = Drawing(seed)
    while not drawing.blocks:
        lines = drawing.block(0, in_loop=False, least=3)
    return HEAD + "\n".join([*lines, f"    {RESULT}"]) + "\n"


def check(seed, is_scripted):
    """Raises if any back end disagrees with eager. Odd seeds have a dynamic size."""
    import torch

    from tests.helpers.support import assert_same, backends, import_source

    from .programs import function_of

    function = function_of(drawn(seed), f"program{seed}.py")
    generator = torch.Generator().manual_seed(seed)

    def sample(size):
        return tuple(torch.randint(-3, 4, (x,), generator=generator).float() for x in (size, 4))

    axes = ({0: torch.export.Dim("n", min=2, max=9)}, None) if seed % 2 else None
    try:
        source = torch.jit.script(function) if is_scripted else function
    except RuntimeError:
        return "beyond TorchScript"
    models = backends(import_source(source, sample(5), axes))
    for call in range(40):
        inputs = sample(2 + call % 8 if axes else 5)
        for name, model in models.items():
            assert_same(model(*inputs), function(*inputs), f"{name} on {inputs}", rtol=0, atol=0)
    return "right"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzzing.control", description=__doc__)
    parser.add_argument("--programs", type=int, default=100, metavar="N")
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--scripted", action="store_true", help="by way of TorchScript")
    parser.add_argument("--no-sanitizers", action="store_true")
    options, tally = parser.parse_args(), Counter()
    if not options.no_sanitizers:
        restart_under_sanitizers()
    import torch

    import ingot

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.set_threshold(50_000)
    for seed in range(options.first, options.first + options.programs):
        try:
            outcome, detail = check(seed, options.scripted), ""
        except Exception as error:
            outcome = "refused" if isinstance(error, ingot.UnsupportedError) else "failed"
            detail = f"{type(error).__name__}: {error}\n{drawn(seed)}"
        tally[outcome] += 1
        print(f"seed {seed}: {outcome} {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(tally.items())))
    return bool(tally["failed"])


if __name__ == "__main__":
    sys.exit(main())
