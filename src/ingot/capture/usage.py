"""The operators, dtypes and classes that a captured model uses."""

from collections.abc import Container, Iterator

from ingot.artifacts.folder.size_report import BASE
from ingot.artifacts.operators.operator_list import (
    SCALAR_TYPES,
    OperatorList,
    OperatorUse,
    listed_name,
    united,
)
from ingot.capture.program import Capture
from ingot.ir.custom import Instance


def usage(
    captured: Capture, model: str, is_trained: bool, roots: Container[str] | None = None
) -> OperatorList:
    """The model's operator list, or only the part that comes from the operators in `roots`.

    The model's own calls are root operators, and the calls of their decompositions are not.
    """
    debug_info = frozenset([model])

    def uses() -> Iterator[tuple[str, OperatorUse]]:
        for decision in captured.decisions:
            if roots is None or decision.origin.operator in roots:
                use = OperatorUse(decision.depth == 0, is_trained, False, debug_info)
                yield listed_name(str(decision.operator)), use

    operators, entries = united(uses()), captured.program.entries
    used = united(
        (node.origin.operator, frozenset(SCALAR_TYPES[x.dtype] for x in node.inputs + node.outputs))
        for entry in entries
        for node in entry.graph.walk()
    )
    dtypes = {name: x for key, x in used.items() if (name := listed_name(key)) in operators}
    # Reading a number from a tensor, and computing with it, belongs to no operator.
    unlisted = used.keys() - {str(decision.operator) for decision in captured.decisions}
    if others := frozenset().union(*map(used.__getitem__, unlisted)).difference(*dtypes.values()):
        dtypes[BASE] = others
    state = (weight for entry in entries for weight in entry.signature.state)
    return OperatorList(
        debug_info=debug_info,
        operators=operators,
        kernel_metadata=dtypes,
        custom_classes=frozenset(x.kind.name for x in state if isinstance(x, Instance)),
    )
