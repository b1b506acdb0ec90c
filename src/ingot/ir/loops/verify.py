"""Checks that loops keep the rules of the loop IR."""

from collections.abc import Set

from ingot.ir import loops
from ingot.ir.graph import InvalidIRError, require
from ingot.ir.loops import Block, For, Variable


def verify_loops(block: Block, given: Set[Variable], in_lanes: bool = False) -> set[Variable]:
    """Checks that each variable is defined once, before its uses. Returns all that is in scope."""
    scope = set(given)
    for statement in block:
        visible = scope
        if isinstance(statement, For):
            require(not (in_lanes and statement.vector), "a vector loop is inside another")
            require(statement.counter not in scope, "a counter is in use")
            lanes = in_lanes or statement.vector
            visible = verify_loops(statement.body, scope | {statement.counter}, lanes)
            if statement.fold:
                verify_loops(statement.after, visible | {statement.fold.result}, lanes)
        if missing := loops.uses(statement) - visible:
            raise InvalidIRError(f"{', '.join(sorted(map(str, missing)))} is not defined here")
        if (result := loops.result_of(statement)) is not None:
            require(result not in scope, "a variable is defined twice")
            scope.add(result)
    return scope
