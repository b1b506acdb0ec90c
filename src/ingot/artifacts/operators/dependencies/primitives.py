"""The primitives and dtypes that lowerings and passes can emit, read from their code."""

import re
from collections.abc import Iterable, Iterator

from ingot.artifacts.operators.dependencies.mentions import Reader, functions_of
from ingot.artifacts.operators.dependencies.needs import ALWAYS, Needs
from ingot.ir import hot_ops, primitives
from ingot.ir.builder import Builder, representable
from ingot.ir.dtypes import DType
from ingot.ir.functions import FUNCTIONS
from ingot.lower.complex_values import Complex
from ingot.lower.draws import Draws
from ingot.lower.lowering import Context
from ingot.lower.ops.terms import Term

_CLASSES = {
    kind: kind.__name__.lower()
    for module in (primitives, hot_ops)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, primitives.Primitive)
    if not kind.__subclasses__() and kind is not primitives.Pointwise
}
WITHOUT_KERNEL = frozenset({"view", "concat", "full", "iota", "constant"})
LIBRARY = frozenset(name for kind, name in _CLASSES.items() if issubclass(kind, hot_ops.HotOp))
EVERYTHING = Needs(
    frozenset({*FUNCTIONS, *_CLASSES.values()}) - WITHOUT_KERNEL, frozenset(DType) - ALWAYS
)

_TOOLS = (Builder, Term, Context, Complex)
"""Every lowering has these, so only the methods that it names count."""


def emitted(reader: Reader, roots: Iterable[object]) -> Needs:
    found = reader.reachable(roots, _builds_graphs, _methods, closed=[*_TOOLS, representable])
    if not found.is_complete:
        return EVERYTHING
    names = {x for x in found.objects if isinstance(x, str) and x in FUNCTIONS}
    names |= {_CLASSES[x] for x in found.objects if isinstance(x, type) and x in _CLASSES}
    for pattern in found.patterns:
        if re.search("[a-z]", pattern):
            names.update(filter(re.compile(pattern).fullmatch, FUNCTIONS))
    dtypes = frozenset(x for x in found.objects if isinstance(x, DType))
    return Needs(frozenset(names) - WITHOUT_KERNEL, dtypes - ALWAYS)


def _builds_graphs(module: str) -> bool:
    is_front = module.startswith(("ingot.lower.", "ingot.capture.")) and not module.startswith(
        "ingot.lower.policy"
    )
    return is_front or module.startswith(("ingot.passes.", Builder.__module__))


def _methods(name: str) -> Iterator[object]:
    reflected = f"__r{name[2:]}" if name.startswith("__") else name
    for kind in _TOOLS:
        yield from (*functions_of(kind, name), *functions_of(kind, reflected))
    if name == "random_bits":  # The importer fills this field of the Context.
        yield Draws
