"""Compares what Ingot makes of a function or module with eager PyTorch."""

import copy
import dataclasses
from collections.abc import Mapping

import numpy as np
import pytest
import torch

from ingot import api, in_process
from ingot.capture.program import capture
from ingot.dump import Dump
from ingot.errors import InputError
from ingot.ir import sizes
from ingot.ir.custom import Custom
from ingot.ir.interpret import interpret
from ingot.ir.primitives import Pointwise, concrete
from ingot.ir.verify import verify_program
from ingot.lower.policy.policy import Policy
from ingot.lower.policy.user import IMPLEMENTED
from ingot.lower.tensors import array_of, torch_dtype
from ingot.pipeline import compile_program, make_plan
from ingot.runtime import trees
from tests.helpers.runtimes import executed

exports_objects = pytest.mark.skipif(
    torch.__version__ < (2, 13), reason="this PyTorch cannot export a custom object"
)


def import_source(source, inputs=None, dynamic_shapes=None, policy=None):
    """The verified Capture of a source."""
    captured = capture(source, inputs, dynamic_shapes, policy or Policy(custom=IMPLEMENTED))
    verify_program(captured.program)
    return captured


class Interpreted:
    """Runs a Capture in NumPy, behind the interface of `ingot.Model`."""

    def __init__(self, captured):
        self.captured = captured
        self.entries = {entry.signature.name: entry for entry in captured.program.entries}
        self.state = {w: w.array for entry in self.entries.values() for w in entry.signature.state}

    def __call__(self, *args, **kwargs):
        return self["forward"](*args, **kwargs)

    def __getitem__(self, name):
        return lambda *args, **kwargs: self._run(name, args, kwargs)

    def _run(self, name, args, kwargs):
        convention = self.captured.conventions[name]
        given = trees.flatten_arguments(convention, args, kwargs)
        inputs = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in given]
        entry = self.entries[self.captured.serving(name, [x.shape for x in inputs])]
        signature, graph = entry.signature, entry.graph
        known = bound_sizes(signature, graph, inputs)
        arrays = [array_of(x.clone()) for x in inputs] + [self.state[w] for w in signature.state]
        try:
            results = interpret(graph, arrays, known)
        except (IndexError, ZeroDivisionError, ValueError) as error:
            raise InputError(str(error)) from error
        tensors = []
        for array, value in zip(results, graph.results, strict=True):
            assert array.shape == concrete(value.shape, known)
            tensors.append(torch.from_numpy(np.array(array)).view(torch_dtype(value.dtype)))
        count = len(signature.outputs)
        for position, new in zip(signature.updated, tensors[count:], strict=True):
            if position < len(inputs):
                inputs[position].copy_(new)
            else:
                self.state[signature.state[position - len(inputs)]] = array_of(new)
        leaves = [leaf for leaf in trees.leaves(convention.result) if hasattr(leaf, "scalar")]
        outputs = [as_leaf(leaf, x) for leaf, x in zip(leaves, tensors, strict=False)]
        return self.captured.results[name].rebuild(outputs)


def as_leaf(leaf, port):
    if leaf.complex:
        return torch.view_as_complex(port.clone(memory_format=torch.contiguous_format))
    return port.item() if leaf.scalar else port


def bound_sizes(signature, graph, inputs):
    """The value of each dynamic size, once the inputs have passed the entry point's checks."""
    known = {
        b.symbol: (inputs[b.input].shape[b.axis] - b.offset) // b.scale for b in signature.bindings
    }
    for symbol, value in known.items():
        if not symbol.low <= value <= symbol.high:
            raise InputError(f"{symbol} is {value}, outside {symbol.low}..{symbol.high}")
    for name, tensor, param in zip(signature.inputs, inputs, graph.params, strict=False):
        if (tensor.dtype, tensor.shape) != (torch_dtype(param.dtype), concrete(param.shape, known)):
            raise InputError(f"input '{name}' is not {param.type}")
    for condition in signature.conditions:
        if sizes.evaluate(condition.margin, known.__getitem__) < 0:
            raise InputError(f"the sizes break the condition {condition.text}")
    return known


def backends(captured):
    """Every way to run a Capture, by name. Each is called like an `ingot.Model`."""
    artifact = compile_program(captured.program, dump=None, progress=lambda _: None)
    restructure = {name: api.restructurer(x) for name, x in captured.results.items() if not x.plain}
    compiled = in_process.build_model(artifact, captured.conventions, restructure=restructure)
    interpreted = {"interpreter": Interpreted(captured)} if can_interpret(captured) else {}
    executor = executed(captured.program, captured.conventions, restructure)
    return {**interpreted, "compiled": compiled, "executor": executor}


def can_interpret(captured):
    """NumPy lacks most special functions, and the user's C."""
    ops = [node.op for entry in captured.program.entries for node in entry.graph.walk()]
    known = all(op.function.evaluate for op in ops if isinstance(op, Pointwise))
    return known and not any(isinstance(op, Custom) for op in ops)


def assert_matches_eager(
    source, inputs, *, dynamic_shapes=None, other_inputs=(), rtol=None, atol=None, policy=None
):
    """Imports `source`, runs it on `inputs` and then on each of `other_inputs`, and compares the
    results and the inputs afterwards with eager's. Inputs are a tuple, or a dict by name.

    The tolerances default to those of `torch.testing.assert_close`. It returns the Program.
    """
    captured = import_source(source, inputs, dynamic_shapes, policy)
    models = backends(captured)
    eager = copy.deepcopy(source) if has_state(captured) else source
    for given in (inputs, *other_inputs):
        expected = call(eager, given)
        for name, model in models.items():
            assert_same(call(model, given), expected, name, rtol=rtol, atol=atol)
    return captured.program


def assert_rejects(source, inputs, bad_inputs, *, dynamic_shapes=None):
    """Imports `source` with `inputs`, and expects an InputError from a run on `bad_inputs`."""
    for name, model in backends(import_source(source, inputs, dynamic_shapes)).items():
        try:
            call(model, bad_inputs)
        except InputError:
            continue
        raise AssertionError(f"{name} accepted the inputs")


def has_state(captured):
    return any(entry.signature.state for entry in captured.program.entries)


def call(function, inputs):
    """Calls it on a copy of the inputs, strides and all, and gives the result and that copy."""
    inputs = copy.deepcopy(inputs)
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    with torch.no_grad():
        return {"result": function(*args, **kwargs), "inputs afterwards": inputs}


def assert_same(actual, expected, where="result", **tolerances):
    """Compares types, nesting, dtypes, shapes and values. NaN equals NaN."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            actual, expected, equal_nan=True, msg=lambda text: f"{where}: {text}", **tolerances
        )
        return
    assert type(actual) is type(expected), f"{where} is {actual!r}, expected {expected!r}"
    if dataclasses.is_dataclass(expected) and not isinstance(expected, Mapping):
        actual, expected = vars(actual), vars(expected)
    if isinstance(expected, list | tuple):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if isinstance(expected, Mapping):
        assert list(actual) == list(expected), f"{where} has other items than expected"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]", **tolerances)
    else:
        assert repr(actual) == repr(expected), f"{where} is {actual!r}, expected {expected!r}"


def checked_plan(source, inputs, **arguments):
    """The Plan of a source, once it has been seen to match eager."""
    return make_plan(assert_matches_eager(source, inputs, **arguments), Dump())


def kernel_count(plan):
    """The number of calls in the Plan, counting one in a loop once."""
    return sum(len(procedure.calls) for procedure in plan.procedures)
