"""The text form of Kernels and Plans."""

from collections.abc import Iterable, Iterator, Mapping

from ingot.ir.layout import row_major
from ingot.ir.plan import (
    Buffer,
    Call,
    CheckSizes,
    Choose,
    Copy,
    Kernel,
    Leave,
    Plan,
    Procedure,
    ReadSize,
    Region,
    Repeat,
    Step,
)
from ingot.ir.text import ValueNames, graph_lines, signature_lines


def kernel_text(kernel: Kernel, name: str) -> str:
    names, body = ValueNames(), kernel.body
    lines = list(graph_lines(body, name, names))
    if kernel.overwrites:
        lines.append("    in place")
    if kernel.custom_node:
        return "".join(f"{line}\n" for line in lines)
    lines.append(f"    loop over {list(kernel.domain)} in order {list(kernel.nesting)}")
    for result, position in zip(kernel.stored, kernel.positions, strict=True):
        lines.append(f"    store {names(result)}{list(position)}")
    values = [*body.params, *(node.output for node in body.nodes)]
    for value in values:
        if value in kernel.staged:
            lines.append(f"    stage {names(value)} along {list(kernel.staged[value])}")
        if kernel.orders[value] != row_major(value.shape):
            lines.append(f"    {names(value)} lies in order {list(kernel.orders[value])}")
    return "".join(f"{line}\n" for line in lines)


def plan_text(plan: Plan) -> str:
    kernels = {kernel: f"kernel{number}" for number, kernel in enumerate(plan.kernels)}
    parts = [kernel_text(kernel, name) for kernel, name in kernels.items()]
    shared: dict[Buffer, str] = {}
    for title, region in (("weights", plan.weights), ("state", plan.state)):
        parts.append("\n".join(_region_lines(title, region, shared)) + "\n")
    for procedure, arena in zip(plan.procedures, plan.arenas, strict=True):
        lines = _procedure_lines(procedure, arena, dict(shared), kernels)
        parts.append("\n".join(lines) + "\n")
    return "\n".join(parts)


def _region_lines(title: str, region: Region, names: dict[Buffer, str]) -> Iterator[str]:
    yield f"{title}: {region.size} bytes"
    for number, (buffer, offset) in enumerate(region.offsets.items()):
        names[buffer] = f"{title[0]}{number}"
        note = repr(buffer.contents.name) if buffer.contents else buffer.reason
        comment = f"  # {note}" if note else ""
        yield f"    {names[buffer]}: {buffer.type} at {offset}{comment}"


def _procedure_lines(
    procedure: Procedure,
    arena: Region,
    names: dict[Buffer, str],
    kernels: Mapping[Kernel, str],
) -> Iterator[str]:
    def listed(buffers: Iterable[Buffer]) -> str:
        return ", ".join(names[buffer] for buffer in buffers)

    def step_lines(steps: Iterable[Step], indent: str) -> Iterator[str]:
        for step in steps:
            match step:
                case Call(kernel, reads, writes, origins):
                    comment = f"  # {origins[-1]}" if origins[-1].operator else ""
                    yield f"{indent}{listed(writes)} = {kernels[kernel]}({listed(reads)}){comment}"
                case Copy(source, target, offset):
                    yield f"{indent}{names[target]}[{offset}:] = {names[source]}"
                case Repeat(counter, inner):
                    head = (
                        "loop" if counter is None else f"for {counter} in range({counter.extent})"
                    )
                    yield from (f"{indent}{head}:", *step_lines(inner, indent + "    "))
                case ReadSize(symbol, source):
                    capacity = procedure.capacities[symbol]
                    yield f"{indent}{symbol} = {names[source]}  # room for {capacity}"
                case CheckSizes(margin):
                    yield f"{indent}require {margin} >= 0"
                case Leave(unless):
                    yield f"{indent}if not {names[unless]}: break"
                case Choose(condition, then, otherwise):
                    yield from (
                        f"{indent}if {names[condition]}:",
                        *step_lines(then, indent + "    "),
                    )
                    yield from (f"{indent}else:", *step_lines(otherwise, indent + "    "))

    names.update((port, f"p{number}") for number, port in enumerate(procedure.ports))
    yield from _region_lines("arena", arena, names)
    yield from signature_lines(procedure.signature)
    ports = ", ".join(f"{names[port]}: {port.type}" for port in procedure.ports)
    yield f"def {procedure.signature.name}({ports}):"
    yield from step_lines(procedure.steps, "    ")
