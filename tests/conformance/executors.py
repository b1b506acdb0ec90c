"""The ways to run a model. Each takes a model and example inputs, and gives a callable."""

import ingot
from tests.support import Interpreted, import_source


def compiled(model, inputs):
    return ingot.compile(model, inputs, threads=1)


def interpreted(model, inputs):
    return Interpreted(import_source(model, inputs))


EXECUTORS = {"compiled": compiled, "interpreted": interpreted}
