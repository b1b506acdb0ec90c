"""The operators, dtypes and classes that a captured model uses."""

from collections.abc import Container, Iterator

from ingot.artifacts.folder.size_report import BASE
from ingot.artifacts.operators.operator_list import OperatorList, OperatorUse, united
from ingot.capture.program import Capture
from ingot.ir.custom import Instance
from ingot.ir.dtypes import DType

SCALAR_TYPES = {
    **{DType.bool: "Bool", DType.uint8: "Byte", DType.int8: "Char", DType.int16: "Short"},
    **{DType.int32: "Int", DType.int64: "Long", DType.float16: "Half", DType.bfloat16: "BFloat16"},
    **{DType.uint16: "UInt16", DType.uint32: "UInt32", DType.uint64: "UInt64"},
    **{DType.float32: "Float", DType.float64: "Double"},
}
"""What the lists call each dtype."""


def listed_name(operator: str) -> str:
    """Turns `aten.add.Tensor` into `aten::add.Tensor`."""
    return operator.replace(".", "::", 1).removesuffix(".default")


def usage(
    captured: Capture, model: str, is_trained: bool, roots: Container[str] | None = None
) -> OperatorList:
    """The model's own calls are roots, and those of their rules are not. `roots` keeps some."""
    needs = frozenset([model])

    def uses() -> Iterator[tuple[str, OperatorUse]]:
        for decision in captured.decisions:
            if roots is None or decision.origin.operator in roots:
                use = OperatorUse(decision.depth == 0, is_trained, False, needs)
                yield listed_name(str(decision.operator)), use

    operators, entries = united(uses()), captured.program.entries
    used = united(
        (node.origin.operator, frozenset(SCALAR_TYPES[x.dtype] for x in node.inputs + node.outputs))
        for entry in entries
        for node in entry.graph.walk()
    )
    dtypes = {name: x for key, x in used.items() if (name := listed_name(key)) in operators}
    # Reading a number from a tensor, and computing with it, is no operator's doing.
    unlisted = used.keys() - {str(decision.operator) for decision in captured.decisions}
    if others := frozenset().union(*map(used.__getitem__, unlisted)).difference(*dtypes.values()):
        dtypes[BASE] = others
    state = (weight for entry in entries for weight in entry.signature.state)
    return OperatorList(
        debug_info=needs,
        operators=operators,
        kernel_metadata=dtypes,
        custom_classes=frozenset(x.kind.name for x in state if isinstance(x, Instance)),
    )
