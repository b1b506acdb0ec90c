"""The parts of an Artifact that need no code: its hash, its weights and state, and its ports."""

from ingot.backends.artifact import Artifact, EntrySummary, PortSummary, Section
from ingot.ir import identity, sizes
from ingot.ir.plan import Plan, Procedure, Region


def without_code(plan: Plan) -> Artifact:
    return Artifact(
        {},
        frozenset(),
        identity.digest(plan),
        _section(plan.weights),
        _section(plan.state),
        tuple(map(_summary, plan.procedures)),
        has_sizes_from_data=any(procedure.capacities for procedure in plan.procedures),
        objects=tuple(instance.state for instance in plan.objects),
    )


def _section(region: Region) -> Section:
    placed = region.offsets.items()
    arrays = tuple((sizes.typical(at), x.contents.array) for x, at in placed if x.contents)
    return Section(sizes.typical(region.size), arrays)


def _summary(procedure: Procedure) -> EntrySummary:
    signature, inputs = procedure.signature, len(procedure.signature.inputs)
    ports = tuple(
        PortSummary(
            name,
            port.type.dtype.name,
            tuple(size if isinstance(size, int) else str(size) for size in port.type.shape),
            mutated=position in signature.mutated,
        )
        for position, (name, port) in enumerate(
            zip(signature.inputs + signature.outputs, procedure.ports, strict=True)
        )
    )
    ranges = {x.symbol.name: (x.symbol.low, x.symbol.high) for x in signature.bindings}
    ranges |= {symbol.name: (symbol.low, symbol.high) for symbol in procedure.capacities}
    return EntrySummary(signature.name, ports[:inputs], ports[inputs:], ranges)
