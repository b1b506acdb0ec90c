"""What a list of operators may need of a runtime, derived from the lowerings and rules."""

import contextlib

from ingot import pipeline, torch_compat
from ingot.artifacts.operators.dependencies.graph import DependencyGraph
from ingot.artifacts.operators.dependencies.listed import meanings
from ingot.artifacts.operators.dependencies.mentions import Reader
from ingot.artifacts.operators.dependencies.needs import Needs
from ingot.artifacts.operators.dependencies.primitives import EVERYTHING, LIBRARY, emitted
from ingot.artifacts.operators.operator_list import OperatorList
from ingot.errors import warn_user
from ingot.lower import arithmetic, control_flow
from ingot.lower.importer import Importer
from ingot.lower.policy.policy import Policy

__all__ = ["Needs", "base", "closure"]


def base() -> Needs:
    """What passes, control flow and arithmetic on run-time numbers emit. No list names those."""
    reader = Reader()
    # Only the JIT meets the other functions of `math`: export refuses them.
    refused = {x for name, x in torch_compat.SYMBOLIC_MATH.items() if name != "sqrt"}
    numbers = emitted(reader, [x for key, x in arithmetic.ARITHMETIC.items() if key not in refused])
    passes = reader.reachable([pipeline.optimized], pipeline.__name__.__eq__, lambda _: ())
    others = emitted(reader, [*passes.objects, control_flow.HIGHER_ORDER, Importer._assert])
    # These only keep or change the library calls and the dtypes that operators have brought.
    return numbers | Needs(others.primitives - LIBRARY)


def closure(listing: OperatorList, policy: Policy, gradients: bool = False) -> dict[str, Needs]:
    """By each listed name. One that needs no kernel, or cannot be compiled, needs nothing."""
    graph, named = DependencyGraph(policy), meanings(listing.operators)
    with contextlib.closing(graph):
        found = {name: graph.needs(operators, gradients) for name, operators in named.items()}
    graph.warn_of_unsupported(named)
    if unknown := ", ".join(k for k, x in found.items() if x.primitives >= EVERYTHING.primitives):
        warn_user(
            f"it cannot be derived what these call, so they get every primitive: {unknown}; "
            "leave them out, or give a rule of your own `emits`"
        )
    return found
