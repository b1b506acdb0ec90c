"""The ways to run a model. Each takes what `ingot.compile` does, and gives a callable."""

import ingot
from ingot import api
from ingot.capture.usage import usage
from tests.helpers.runtimes import executed, offered_for
from tests.helpers.support import Interpreted, backends, can_interpret, import_source


def compiled(model, inputs, dynamic_shapes):
    return ingot.compile(model, inputs, dynamic_shapes=dynamic_shapes, threads=1)


def interpreted(model, inputs, dynamic_shapes):
    captured = import_source(model, inputs, dynamic_shapes)
    return Interpreted(captured) if can_interpret(captured) else backends(captured)["compiled"]


def packed(model, inputs, dynamic_shapes):
    """On generic kernels. It fails if a runtime for the bare names of the roots would lack one."""
    captured = import_source(model, inputs, dynamic_shapes)
    restructure = {k: api.restructurer(x) for k, x in captured.results.items() if not x.plain}
    roots = {
        name for name, use in usage(captured, "", False).operators.items() if use.is_root_operator
    }
    offers = offered_for(frozenset(roots))
    return executed(captured.program, captured.conventions, restructure, threads=1, within=offers)


EXECUTORS = {"compiled": compiled, "interpreted": interpreted, "packed": packed}
