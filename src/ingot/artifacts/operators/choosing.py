"""Works out what a runtime must offer, from lists of operators and from packed models."""

import re
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field, replace

from ingot.artifacts.folder.size_report import BASE, Blame
from ingot.artifacts.operators import dependencies
from ingot.artifacts.operators.dependencies.mentions import Reader
from ingot.artifacts.operators.dependencies.needs import ALWAYS
from ingot.artifacts.operators.dependencies.primitives import emitted
from ingot.artifacts.operators.operator_list import OperatorList
from ingot.backends.artifact import CodePart
from ingot.backends.bytecode import kernel_table as offers
from ingot.backends.bytecode.assemble import Assembly
from ingot.backends.bytecode.encoding import Bytecode
from ingot.backends.bytecode.kernel_table import CustomClass, CustomFunction, MapLoop, TableEntry
from ingot.backends.bytecode.print_runtime import RuntimeSource, generate_runtime
from ingot.backends.bytecode.specialized import Specialized
from ingot.capture.usage import SCALAR_TYPES
from ingot.custom_ops.definitions import CLASSES, NATIVES
from ingot.custom_ops.functions import CFunction
from ingot.errors import IngotError, warn_user
from ingot.ir.dtypes import DType
from ingot.ir.primitives import Pointwise
from ingot.lower.lowering import OpOverload
from ingot.lower.ops import LOWERINGS
from ingot.lower.policy.policy import Policy

_NAMED = {name: dtype for dtype, name in SCALAR_TYPES.items()} | {
    "ComplexHalf": DType.float16,
    "ComplexFloat": DType.float32,
    "ComplexDouble": DType.float64,
}
_PRECISIONS = {f"precision={dtype}": dtype for dtype in (DType.bfloat16, DType.int8)}
"""As `build_features`."""
_EVERY = "__ALL__"


def of_precision(precision: str) -> OperatorList:
    return OperatorList(build_features=frozenset(_PRECISIONS) & {f"precision={precision}"})


def with_dtypes(listing: OperatorList, dtypes: Set[DType]) -> OperatorList:
    """These are added for all its operators, and take the place of "every dtype"."""
    if not dtypes:
        return listing
    added = OperatorList(kernel_metadata={BASE: frozenset(SCALAR_TYPES[x] for x in dtypes)})
    return replace(listing, include_all_non_op_selectives=False) | added


def reasons(listing: OperatorList) -> dict[str, str]:
    found = {_EVERY: "every operator was asked for"} if listing.include_all_operators else {}
    for name, use in listing.operators.items():
        role = "a root" if use.is_root_operator else "in a decomposition"
        found[name] = f"{role} of {', '.join(sorted(use.debug_info)) or 'a list'}"
    return found


@dataclass
class Selection:
    policy: Policy
    listing: OperatorList = field(default_factory=OperatorList)
    offers: dict[TableEntry, frozenset[str]] = field(default_factory=dict)
    """With the operators that need each."""
    compiled: dict[Specialized, frozenset[str]] = field(default_factory=dict)

    def add_model(self, assembly: Assembly, compiles: bool) -> None:
        """Just what this model runs. Its list adds what others with its operators may need."""
        for offer, operators in assembly.offers.items():
            self._add([offer], *operators)
        self.compiled |= assembly.compiled if compiles else {}

    def add_file(self, name: str, plan: Bytecode) -> None:
        """As `add_model`, by the names of what it needs."""
        known = {offer.name: offer for offer in _everything(frozenset(DType))}
        needs = [need for need in plan.needs if need.options]
        if unknown := sorted({need.options for need in needs if need.name not in known}):
            raise IngotError(
                f"{name} needs custom code that is not defined, or not as it was: "
                f"{', '.join(unknown)}; pass its --library, or name the model's source"
            )
        for need in needs:
            self._add([known[need.name]], *re.findall(r"--op (\S+)", need.options))

    def add_list(self, listing: OperatorList, gradients: bool = False) -> None:
        self.listing |= listing
        if unknown := frozenset().union(*listing.kernel_metadata.values()) - _NAMED.keys():
            warn_user(
                f"left out, since Ingot has no such dtypes: {', '.join(sorted(unknown))}; "
                f"a list calls them {', '.join(_NAMED)}"
            )
        every = ALWAYS | _dtypes(listing, None)
        if listing.include_all_operators:
            every |= emitted(Reader(), LOWERINGS.values()).dtypes  # What they compute in.
            self._add(_everything(every), _EVERY)
        classes = {*listing.custom_classes, *(listing.operators.keys() & CLASSES.keys())}
        operators = {name: use for name, use in listing.operators.items() if name not in classes}
        closed = dependencies.closure(replace(listing, operators=operators), self.policy, gradients)
        for name, needs in closed.items():
            dtypes = ALWAYS | _dtypes(listing, name) | needs.dtypes
            every |= dtypes
            self._add(_for_primitives(needs.primitives, dtypes), name)
            for operator in needs.custom:
                self._add(found := list(_for_custom(operator)), name)
                if not found and not any(name in users for users in self.offers.values()):
                    warn_user(
                        f"{name} is an expression with an integer argument, which is compiled in; "
                        "name a model that calls it"
                    )
        if operators or listing.include_all_operators:
            base = dependencies.base()
            self._add(offers.for_views(), BASE)
            self._add(_for_primitives(base.primitives, every | base.dtypes), BASE)
        for feature in listing.build_features & _PRECISIONS.keys():
            self._add(offers.for_precision(_PRECISIONS[feature]), feature)
        for name in sorted(classes):
            if name in CLASSES:
                self._add([CustomClass(CLASSES[name]._kind.export())], name)
            else:
                warn_user(f"no --library defines the class {name}; it is left out")

    def generate(self) -> tuple[RuntimeSource, Blame]:
        made, parts = generate_runtime(self.offers, self.compiled), dict[CodePart, frozenset[str]]()
        for offer, operators in self.offers.items():
            part = made.parts[offer.name]
            parts[part] = parts.get(part, frozenset()) | operators
        # The library kernels that these call are charged to the operators of their generic forms.
        parts |= {CodePart(made.parts[x.name].symbol): users for x, users in self.compiled.items()}
        asked = dict.fromkeys(self.listing.build_features & _PRECISIONS.keys(), "it was asked for")
        return made, Blame(parts, asked | reasons(self.listing))

    def _add(self, added: Iterable[TableEntry], *operators: str) -> None:
        for offer in added:
            self.offers[offer] = self.offers.get(offer, frozenset()).union(operators)


def _dtypes(listing: OperatorList, operator: str | None) -> frozenset[DType]:
    """A tag that names no operator, as PyTorch's do not, counts for all of them."""
    tags = listing.kernel_metadata
    if listing.include_all_non_op_selectives or not tags:
        return frozenset(DType)
    counted = (
        x for x in tags if x == operator or operator not in tags or x not in listing.operators
    )
    return frozenset(_NAMED[name] for tag in counted for name in tags[tag] & _NAMED.keys())


def _everything(dtypes: frozenset[DType]) -> Iterator[TableEntry]:
    yield from offers.for_everything(dtypes)
    yield from (offer for operator in NATIVES for offer in _for_custom(operator))
    yield from (CustomClass(each._kind.export()) for each in CLASSES.values())


def _for_primitives(names: Iterable[str], dtypes: frozenset[DType]) -> Iterator[TableEntry]:
    return (offer for name in names for offer in offers.for_primitive(name, dtypes))


def _for_custom(operator: OpOverload) -> Iterator[TableEntry]:
    native = NATIVES[operator]
    if isinstance(native, CFunction):
        export = native.export()
        yield CustomFunction(export)
        yield from (CustomClass(x.owner) for x in export.parameters if x.owner)
    else:
        for function in native.functions():
            yield from (MapLoop(Pointwise(function), x) for x in DType if function.template(x))
