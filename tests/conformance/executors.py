"""The ways to run a model. Each takes what `ingot.compile` does, and gives a callable."""

import ingot
from tests.support import Interpreted, backends, can_interpret, import_source


def compiled(model, inputs, dynamic_shapes):
    return ingot.compile(model, inputs, dynamic_shapes=dynamic_shapes, threads=1)


def interpreted(model, inputs, dynamic_shapes):
    captured = import_source(model, inputs, dynamic_shapes)
    return Interpreted(captured) if can_interpret(captured) else backends(captured)["compiled"]


EXECUTORS = {"compiled": compiled, "interpreted": interpreted}
