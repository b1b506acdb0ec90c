"""Draws programs from the fragments, and writes them as Python files that stand alone."""

import dataclasses
import random
import re
import textwrap

from .fragments import FRAGMENTS, ONES, ZEROS

PATHS = ("compile", "jit", "torch.compile")
LARGEST_SIZE = 8
IMPORTS = {
    **{
        name: f"import {name}"
        for name in (
            *("collections", "contextvars", "dataclasses", "functools", "itertools"),
            *("math", "os", "random", "sys", "types"),
        )
    },
    "np": "import numpy as np",
    "torch": "import torch",
    "nn": "from torch import nn",
    "Dim": "from torch.export import Dim",
    "checkpoint": "from torch.utils.checkpoint import checkpoint",
}
ARGUMENTS = '''
def arguments(seed, rows, columns, same=False):
    """Small multiples of a quarter, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (rows, columns), (3,), (3,)
    x, v, w = (torch.randint(-8, 9, shape, generator=generator) / 4 for shape in shapes)
    return x, v{requires_grad}, v if same else w
'''
BACKWARD = """
def backward(results):
    leaves = list(results.values() if isinstance(results, dict) else results)
    losses = [each.sum() for each in leaves if getattr(each, "requires_grad", False)]
    if losses:
        sum(losses).backward()
    return results
"""


@dataclasses.dataclass(frozen=True)
class Home:
    """Where a variable lives: how code names it, and the lines that each section needs for it."""

    reference: str
    init: str = ""
    top: str = ""
    cells: str = ""
    members: str = ""
    declarations: str = ""


BOX = "self.{name}_box"
HOMES = {
    "attribute": Home("self.{name}", "self.{name} = {value}"),
    "buffer": Home("self.{name}", 'self.register_buffer("{name}", {value})'),
    "dict": Home(BOX + '["it"]', BOX + ' = {{"it": {value}}}'),
    "list": Home(BOX + "[0]", BOX + " = [{value}]"),
    "namespace": Home(BOX + ".it", BOX + " = types.SimpleNamespace(it={value})"),
    "child": Home(BOX + ".it", f"{BOX} = nn.Module()\n{BOX}.it = {{value}}"),
    "shared_grandchild": Home(
        BOX + ".left.it",
        f"{BOX} = nn.Module()\n{BOX}.left = {BOX}.right = nn.Module()\n{BOX}.left.it = {{value}}",
    ),
    "slots": Home(
        BOX + ".it",
        BOX + " = Box_{name}({value})",
        top="@dataclasses.dataclass(slots=True)\nclass Box_{name}:\n    it: object",
    ),
    "property": Home(
        "self.{name}",
        "self._{name} = {value}",
        members="@property\ndef {name}(self):\n    return self._{name}\n\n"
        "@{name}.setter\ndef {name}(self, value):\n    self._{name} = value",
    ),
    "global": Home("{name}", top="{name} = {value}", declarations="global {name}"),
    "cell": Home("{name}", cells="{name} = {value}", declarations="nonlocal {name}"),
    "class": Home("Net.{name}", members="{name} = {value}"),
    "class_default": Home("self.{name}", members="{name} = {value}"),
}
SECTIONS = ("init", "top", "cells", "members", "declarations")


@dataclasses.dataclass(frozen=True)
class Part:
    """A fragment with all its choices made."""

    name: str
    result: str
    body: str
    sections: dict[str, list[str]]
    reads: list[str]
    resets: list[str]
    changes: dict[int, str]  # by the number of the call that they come before


@dataclasses.dataclass(frozen=True)
class Call:
    entry: str
    sizes: tuple[int, int]
    same: bool  # whether `v` is `w`


@dataclasses.dataclass(frozen=True)
class Program:
    title: str
    path: str
    form: str  # "module", "method" or "function"
    mode: str  # "no_grad", "grad", "backward" or "checkpoint"
    second: str | None  # what a second entry point does to the state: "read" or "reset"
    results: str  # "tuple", "list" or "dict"
    smallest: tuple[int, ...]  # for each dynamic axis
    example: Call
    calls: tuple[Call, ...]
    parts: tuple[Part, ...]

    def __str__(self):
        differentiated = self.mode in ("backward", "checkpoint")
        blocks = [
            *self.section("top"),
            self.maker(),
            ARGUMENTS.format(requires_grad=".requires_grad_()" if differentiated else ""),
            BACKWARD if differentiated else "",
            self.driver(),
        ]
        code = "\n\n\n".join(block.strip() for block in blocks if block)
        imports = [line for name, line in IMPORTS.items() if re.search(rf"\b{name}[.(]", code)]
        return f"# {self.title}\n" + "\n".join(imports) + f"\n\n\n{code}\n"

    def section(self, name):
        return [text for part in self.parts for text in part.sections[name]]

    def function(self, header, lines):
        code = "\n".join(lines) or "pass"
        declared = [x for x in self.section("declarations") if x.split()[1] in code]
        return f"def {header}:\n" + indented("\n".join([*declared, code]))

    def entry_points(self):
        receiver = "" if self.form == "function" else "self, "
        names = [part.result for part in self.parts]
        results = {
            "tuple": f"({', '.join(names)},)",
            "list": f"[{', '.join(names)}]",
            "dict": "{" + ", ".join(f'"{name}": {name}' for name in names) + "}",
        }[self.results]
        bodies = [f"# {part.name}\n{part.body}" for part in self.parts]
        yield self.function(f"forward({receiver}x, v, w)", [*bodies, f"return {results}"])
        if self.second == "read":
            reads = ["v * 2", *(read for part in self.parts for read in part.reads)]
            yield self.function(f"second({receiver}x, v, w)", [f"return [{', '.join(reads)}]"])
        elif self.second == "reset":
            resets = [line for part in self.parts for line in part.resets]
            yield self.function(f"second({receiver}x, v, w)", [*resets, "return [v * 2]"])

    def changes(self):
        found = {}
        for part in self.parts:
            for number, line in part.changes.items():
                found.setdefault(number, []).append(line)
        return dict(sorted(found.items()))

    def maker(self):
        """`make`, which returns the object, its entry points, and the changes from outside."""
        is_module, is_function = self.form == "module", self.form == "function"
        init = ["super().__init__()"] * is_module + self.section("init")
        members = [*self.section("members"), self.function("__init__(self)", init)]
        entry_points = list(self.entry_points())
        names = ["forward", "second"][: len(entry_points)]
        sources = names if is_function else [f"self.{name}" for name in names]
        if is_module:
            sources = ["self", *sources[1:]]
        entries = ", ".join(f'"{x}": {y}' for x, y in zip(names, sources, strict=True))
        changes = ", ".join(f"{number}: change{number}" for number in self.changes())
        blocks = [
            *self.section("cells"),
            ("class Net(nn.Module):\n" if is_module else "class Net:\n")
            + indented("\n\n".join(members + ([] if is_function else entry_points))),
            "torch.manual_seed(0)\nself = Net()" + (".eval()" if is_module else ""),
            *(entry_points if is_function else []),
            *(self.function(f"change{at}()", lines) for at, lines in self.changes().items()),
            f"return self, {{{entries}}}, {{{changes}}}",
        ]
        return "def make():\n" + indented("\n\n".join(blocks))

    def driver(self):
        """`session`, which makes the calls, and for `compile` the example and its axes."""

        def arguments(seed, call):
            return f"arguments({seed}, {call.sizes[0]}, {call.sizes[1]}{', True' * call.same})"

        lines = []
        for number, call in enumerate(self.calls):
            if number in self.changes():
                lines.append(f"changes[{number}]()")
            entry = f'entries["{call.entry}"]'
            result = {
                "backward": f"backward({entry}(*args))",
                "checkpoint": f"backward(checkpoint({entry}, *args, use_reentrant=False))",
            }.get(self.mode, f"{entry}(*args)")
            lines.append(f"yield (args := {arguments(number, call)}), {result}")
        text = self.function("session(entries, changes)", lines)
        text += f"\n\n\nGRAD_ENABLED = {self.mode != 'no_grad'}"
        if self.path == "compile":
            axes = ", ".join(
                f'{axis}: Dim("{("rows", "columns")[axis]}", min={low}, max={LARGEST_SIZE})'
                for axis, low in enumerate(self.smallest)
            )
            text += f"\nEXAMPLE = {arguments(99, self.example)}"
            text += f"\nDYNAMIC_SHAPES = {f'({{{axes}}}, None, None)' if axes else None}"
        return text


def indented(text):
    return textwrap.indent(text, "    ")


def chosen(rng, text):
    return re.sub(r"<<(.*?)>>(?!>)", lambda match: rng.choice(match[1].split("|")), text)


def reading(reference, value):
    """An expression that depends on a variable, if its first value tells how to write one."""
    if value in (ZEROS, ONES) or re.fullmatch(r"[\d.]+|True|False", value):
        return f"v + {reference}"
    if value == "None":
        return f"v + ({reference} is None)"
    if value.startswith(("[", "{", "collections.", "set(")):
        return f"v + len({reference})"
    return None


def draw_home(rng, fragment, value, form):
    possible = dict(HOMES)
    if form != "module" or not value.startswith("torch."):
        del possible["buffer"]
    if any("$" in each for each in fragment.state.values()):
        # These values may name one another, so they are all made in order, in `__init__`.
        possible = {name: home for name, home in possible.items() if home.init}
    weights = [{"attribute": 12, "buffer": 5}.get(name, 1) for name in possible]
    return rng.choices(list(possible.values()), weights)[0]


def draw_part(rng, fragment, index, form, detached, change_points):
    rows = ["w.detach()", "v.detach() * 2"] if detached else ["v", "w", "v * 2", "v + w"]
    references = {"row": rng.choice([*rows, "x.sum().repeat(3)"])}
    if " + " in references["row"]:
        references["row"] = f"({references['row']})"

    def written(text):
        text = chosen(rng, text)
        return re.sub(r"\$(\w+)", lambda x: references.get(x[1], f"{x[1]}{index}"), text)

    sections = {name: [] for name in SECTIONS}
    for name in ("top", "init"):
        if text := getattr(fragment, name):
            sections[name].append(written(text))
    reads, resets = [], []
    for variable, template in fragment.state.items():
        name, value = f"{variable}{index}", written(template)
        home = draw_home(rng, fragment, value, form)
        for section in SECTIONS:
            if text := getattr(home, section):
                sections[section].append(text.format(name=name, value=value))
        references[variable] = reference = home.reference.format(name=name)
        resets.append(f"{reference} = {value}")
        if read := reading(reference, value):
            reads.append(read)
    possible = [*fragment.changes * 3, *(["\n".join(resets)] if resets else [])]
    count = rng.choice([0, 1, 1, 2]) if possible and change_points else 0
    changes = {rng.choice(change_points): written(rng.choice(possible)) for _ in range(count)}
    body = written(fragment.body)
    return Part(fragment.name, f"out{index}", body, sections, reads, resets, changes)


def fits(fragment, path, form, mode):
    differentiated = mode in ("backward", "checkpoint")
    allowed = {
        "module": form == "module",
        "gradients": differentiated,
        "no_gradients": not differentiated,
        "no_dynamo": path != "torch.compile",
    }
    if mode == "checkpoint" and "pure" not in fragment.tags:
        return False
    return all(allowed.get(tag, True) for tag in fragment.tags)


def draw_sizes(rng, smallest):
    sizes = [rng.choice([low, 1, 1, 2, 3, 5]) for low in smallest]
    return (*sizes, *(2, 3)[len(sizes) :])


def draw(seed, number, path, names=()):
    """The program of that number, from the fragments in `names` if those are given."""
    rng = random.Random(f"{seed}/{number}/{path}")
    is_jit = path != "compile"
    modes = {"no_grad": 8, "grad": 5, "backward": 5, "checkpoint": 1} if is_jit else {"no_grad": 1}
    table = [FRAGMENTS[name] for name in names or FRAGMENTS]
    for _ in range(1000):
        form = rng.choice(["module", "module", "module", "method", "function"])
        mode = rng.choices(list(modes), list(modes.values()))[0]
        if possible := [x for x in table if fits(x, path, form, mode)]:
            break
    else:
        raise ValueError(f"none of {names} is for the path {path}")
    # One fragment that is refused hides the others, so most programs have few.
    weights = [3 if x.tags & {"gradients", "identity"} else 1 + bool(x.changes) for x in possible]
    fragments = rng.choices(possible, weights, k=rng.choice([1, 2, 2, 2, 3, 3, 4]))
    tags = {tag for fragment in fragments for tag in fragment.tags}

    axes = rng.choice([0, 1, 1, 1, 1, 2, 2] if "sizes" in tags else [0, 0, 0, 1])
    smallest = tuple(rng.choice([0, 1]) for _ in range(axes))
    has_state = any(fragment.state for fragment in fragments)
    second = rng.choice([None, None, None, "read", "reset"]) if has_state else None
    same_share = 0.4 if "identity" in tags else 0.05 * is_jit
    calls, sizes = [], draw_sizes(rng, smallest)
    for _ in range(rng.randint(6, 10)):
        # A JIT runs compiled code only once a kind of call comes again.
        if rng.random() < (0.35 if is_jit else 0.8):
            sizes = draw_sizes(rng, smallest)
        entry = "second" if second and rng.random() < 0.25 else "forward"
        calls.append(Call(entry, sizes, rng.random() < same_share))
    example = Call("forward", draw_sizes(rng, smallest), rng.random() < same_share / 2)

    change_points = range(3, len(calls)) if is_jit else ()
    parts = tuple(
        draw_part(rng, fragment, index, form, mode == "backward", change_points)
        for index, fragment in enumerate(fragments)
    )
    title = f"--seed {seed} --only {number} --paths {path}"
    title += f" --fragments {' '.join(names)}" if names else ""
    results = rng.choice(["tuple", "tuple", "list", "dict"])
    return Program(title, path, form, mode, second, results, smallest, example, tuple(calls), parts)
