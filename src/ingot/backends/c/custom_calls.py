"""Prints the call of a user's C function as the body of a kernel."""

from collections.abc import Iterator, Mapping

from ingot.backends.c import syntax
from ingot.backends.c.syntax import literal, size_declarations, size_text
from ingot.ir.custom import Argument, Custom, Element, Numbers, Tensors
from ingot.ir.dtypes import DType
from ingot.ir.graph import Node
from ingot.ir.sizes import Expr, Size


def declaration(op: Custom) -> str:
    return f"ig_function IG_CORE_NAME({op.function.symbol});\n"


def call_lines(node: Node, op: Custom, slots: Mapping[str, int]) -> Iterator[str]:
    operands, formulas = (*node.inputs, *node.outputs), list[Size]()

    def size(formula: Size) -> str:
        formulas.append(formula)
        return size_text(formula)

    def tensor(at: int) -> str:
        value = operands[at]
        shape = ", ".join(map(size, value.shape)) or "0"
        return (
            f"{{call->operands[{at}], INGOT_{value.dtype.name.upper()}, {value.rank}, {{{shape}}}}}"
        )

    def initializer(argument: Argument) -> str:
        match argument:
            case None:
                return "NULL, 0"
            case str():
                return f"(char *){syntax.string(argument)}, 1"
            case Element(at):
                return f"call->operands[{at}], 1"
            case Tensors(places):
                kind, items = "ingot_tensor", list(map(tensor, places))
            case Numbers(dtype, values):
                kind = "_Bool" if dtype is DType.bool else syntax.value_type(dtype)
                items = [size(x) if isinstance(x, Expr) else literal(x, dtype) for x in values]
        array = f"({kind}[]){{{', '.join(items)}}}" if items else f"&({kind}){{0}}"
        return f"{array}, {len(items)}"

    lines = []
    for read, written in op.copies:
        source, target = (f"call->operands[{at}]" for at in (read, len(node.inputs) + written))
        length = size(node.inputs[read].type.nbytes)
        lines.append(f"if ({target} != {source}) ig_copy({target}, {source}, {length});")
    lines += [
        "const ig_argument arguments[] = {",
        *(f"  {{{initializer(x)}}}," for x in op.arguments),
    ]
    if not op.arguments:
        lines.append("  {NULL, 0},")  # C has no empty arrays.
    yield from size_declarations(formulas, slots, "call->sizes")
    yield from (*lines, "};", "ingot_error *error = &call->run->failure;", "*error->message = 0;")
    yield f"int status = IG_CORE_NAME({op.function.symbol})(arguments, error);"
    yield "return status ? ig_fail(call, IG_FAULT_CUSTOM, status, 0) : 0;"
