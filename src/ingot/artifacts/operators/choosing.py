"""Chooses the kernels of a runtime, from lists of operators and from packed models."""

import re
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field, replace

from ingot.artifacts.folder.size_report import BASE, Blame
from ingot.artifacts.operators.dependencies import (
    EVERYTHING,
    LOWERINGS,
    DependencyGraph,
    dtypes_in,
    primitives_in,
)
from ingot.artifacts.operators.operator_list import SCALAR_TYPES, OperatorList
from ingot.backends.artifact import CodePart
from ingot.backends.bytecode import kernel_table
from ingot.backends.bytecode.assemble import Assembly
from ingot.backends.bytecode.encoding import Bytecode
from ingot.backends.bytecode.kernel_table import TableEntry
from ingot.backends.bytecode.print_runtime import RuntimeSource, generate_runtime
from ingot.backends.bytecode.specialized import Specialized
from ingot.errors import IngotError, warn_user
from ingot.ir.dtypes import DType
from ingot.ir.program import LOWER_PRECISIONS

BASE_DTYPES = frozenset({DType.bool, DType.int64, DType.float32})
"""The dtypes of masks, indices and plain arithmetic, which every operator gets."""
_DTYPES_BY_NAME = {name: dtype for dtype, name in SCALAR_TYPES.items()} | {
    "ComplexHalf": DType.float16,
    "ComplexFloat": DType.float32,
    "ComplexDouble": DType.float64,
}
_PRECISIONS = {f"precision={name}": name for name in LOWER_PRECISIONS}
"""By the entry of `build_features` that asks for each."""


def of_precision(precision: str) -> OperatorList:
    """The list that asks for the kernels of a precision, and for nothing else."""
    return OperatorList(build_features=frozenset(_PRECISIONS) & {f"precision={precision}"})


def with_dtypes(listing: OperatorList, dtypes: Set[DType]) -> OperatorList:
    """Adds these dtypes for all operators. They replace a request for every dtype."""
    if not dtypes:
        return listing
    added = OperatorList(kernel_metadata={BASE: frozenset(SCALAR_TYPES[x] for x in dtypes)})
    return replace(listing, include_all_non_op_selectives=False) | added


def reasons(listing: OperatorList) -> dict[str, str]:
    """Why each operator is listed, for the size report."""
    found = {EVERYTHING: "every operator was asked for"} if listing.include_all_operators else {}
    for name, use in listing.operators.items():
        role = "a root" if use.is_root_operator else "in a decomposition"
        found[name] = f"{role} of {', '.join(sorted(use.debug_info)) or 'a list'}"
    return found


@dataclass
class Selection:
    """The generic and the compiled kernels of a runtime, each with the operators that need it."""

    graph: DependencyGraph
    listing: OperatorList = field(default_factory=OperatorList)
    entries: dict[TableEntry, frozenset[str]] = field(default_factory=dict)
    compiled: dict[Specialized, frozenset[str]] = field(default_factory=dict)

    def add_model(self, assembly: Assembly, compiles: bool) -> None:
        """Adds only the kernels that a model runs. `add_list` adds what similar ones may need."""
        for entry, operators in assembly.table_entries.items():
            self._add([entry], *operators)
        if compiles:
            self.compiled |= assembly.compiled

    def add_file(self, name: str, plan: Bytecode) -> None:
        """Adds the generic kernels that a packed model names."""
        known = {entry.name: entry for entry in self._every_entry(set(DType))}
        needs = [need for need in plan.needs if need.options]
        if unknown := sorted({need.options for need in needs if need.name not in known}):
            raise IngotError(
                f"{name} needs custom code that is not defined, or not as it was: "
                f"{', '.join(unknown)}; pass its --library, or name the model's source"
            )
        for need in needs:
            self._add([known[need.name]], *re.findall(r"--op (\S+)", need.options))

    def add_list(self, listing: OperatorList, gradients: bool = False) -> None:
        """Adds the generic kernels that any model with these operators and classes can need."""
        self.listing |= listing
        if unknown := frozenset().union(*listing.kernel_metadata.values()) - _DTYPES_BY_NAME.keys():
            warn_user(
                f"left out, since Ingot has no such dtypes: {', '.join(sorted(unknown))}; "
                f"a list calls them {', '.join(_DTYPES_BY_NAME)}"
            )
        classes = {*listing.custom_classes, *(listing.operators.keys() & self.graph.custom_classes)}
        operators = {name: use for name, use in listing.operators.items() if name not in classes}
        if operators or listing.include_all_operators:
            self._add_operators(replace(listing, operators=operators), gradients)
        for feature in listing.build_features & _PRECISIONS.keys():
            self._add(kernel_table.for_precision(_PRECISIONS[feature]), feature)
        for name in sorted(classes):
            if name in self.graph.custom_classes:
                self._add(self.graph.custom_entries(name), name)
            else:
                warn_user(f"no --library defines the class {name}; it is left out")

    def generate(self) -> tuple[RuntimeSource, Blame]:
        source = generate_runtime(self.entries, self.compiled)
        parts: dict[CodePart, frozenset[str]] = {}
        for entry, operators in self.entries.items():
            part = source.parts[entry.name]
            parts[part] = parts.get(part, frozenset()) | operators
        # The hot kernels that compiled kernels call are charged to their generic forms.
        for kernel, operators in self.compiled.items():
            parts[CodePart(source.parts[kernel.name].symbol)] = operators
        asked = dict.fromkeys(self.listing.build_features & _PRECISIONS.keys(), "it was asked for")
        return source, Blame(parts, asked | reasons(self.listing))

    def _add_operators(self, listing: OperatorList, gradients: bool) -> None:
        """Adds the closure of each operator, and the base in all the dtypes that those use."""
        all_dtypes = _listed_dtypes(listing, None)
        if listing.include_all_operators:
            all_dtypes |= dtypes_in(self.graph.row(LOWERINGS).forward)
            self._add(self._every_entry(all_dtypes), EVERYTHING)
        resolved = self.graph.resolve(listing.operators)
        closures = {name: self.graph.closure(roots, gradients) for name, roots in resolved.items()}
        for name, closure in closures.items():
            dtypes = _listed_dtypes(listing, name) | dtypes_in(closure)
            self._add_closure(name, closure, dtypes)
            all_dtypes |= dtypes
        base = closures[BASE] = self.graph.closure({BASE})
        self._add(kernel_table.for_views(), BASE)
        self._add_closure(BASE, base, all_dtypes | dtypes_in(base))
        if unknown := ", ".join(name for name in closures if EVERYTHING in closures[name]):
            warn_user(
                f"it is not known what these call, so they get every primitive: {unknown}; "
                "leave them out, or give a rule of your own `emits`"
            )

    def _add_closure(self, name: str, closure: Set[str], dtypes: Set[DType]) -> None:
        for primitive in primitives_in(closure):
            self._add(kernel_table.for_primitive(primitive, dtypes), name)
        for operator in closure & self.graph.custom_operators:
            entries = self.graph.custom_entries(operator)
            self._add(entries, name)
            if not entries and not any(name in users for users in self.entries.values()):
                warn_user(
                    f"{name} is an expression with an integer argument, which is compiled in; "
                    "name a model that calls it"
                )

    def _every_entry(self, dtypes: Set[DType]) -> Iterator[TableEntry]:
        yield from kernel_table.for_everything(dtypes)
        for name in (*self.graph.custom_operators, *self.graph.custom_classes):
            yield from self.graph.custom_entries(name)

    def _add(self, entries: Iterable[TableEntry], *operators: str) -> None:
        for entry in entries:
            self.entries[entry] = self.entries.get(entry, frozenset()).union(operators)


def _listed_dtypes(listing: OperatorList, operator: str | None) -> frozenset[DType]:
    """The dtypes that a list asks for, for one operator or for any.

    A tag that names no operator, as PyTorch's do not, counts for all of them. An operator without
    a tag of its own gets the dtypes of all tags.
    """
    tags = listing.kernel_metadata
    if listing.include_all_non_op_selectives or not tags:
        return frozenset(DType)
    counted = (
        x for x in tags if x == operator or operator not in tags or x not in listing.operators
    )
    names = {name for tag in counted for name in tags[tag]}
    return BASE_DTYPES | {dtype for name, dtype in _DTYPES_BY_NAME.items() if name in names}
