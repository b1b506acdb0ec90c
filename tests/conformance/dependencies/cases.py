"""The sample calls that the table is recorded from, in cases that do not depend on each other.

A case is an OpInfo of PyTorch's op_db, as `linalg.norm`; a function of `extra_samples`, as
`extra:attention`; or a packet, as `aten::add`, whose calls are invented from its schemas.
"""

import contextlib
import functools
import itertools
import math
import random

import numpy as np
import torch

from ingot import torch_compat
from ingot.lower.arguments import BoundCall
from ingot.lower.lowering import OpOverload
from ingot.lower.ops import LOWERINGS, RULES
from ingot.tools.coverage import samples as invented
from tests.conformance.samples import OPINFOS

from .base import BASE_OPERATORS
from .extra_samples import EXTRAS
from .recorder import Recorder, is_supported, keeping_composites, packet_name, samples_of_call

_MOST_OPINFO_SAMPLES = 400
_MOST_INVENTED_SAMPLES = 2
_CRASHING = {"aten::lstm_cell"}
"""PyTorch crashes on their invented calls, even with fake tensors."""
_DTYPES = (torch.float32, torch.int64, torch.complex64)
_ORDERS = (0, 1, 2, -2, 3, 0.5, -0.5, 1.5, math.inf)


@functools.cache
def supported():
    """By packet, the functional overloads that the default policy has a choice for."""
    lowered = (torch_compat.overloads(*name.split(".")[:2]) for name in LOWERINGS)
    packets = {}
    for operator in dict.fromkeys(itertools.chain(torch_compat.aten_operators(), RULES, *lowered)):
        if is_supported(operator):
            packets.setdefault(packet_name(operator), []).append(operator)
    return packets


def all_cases():
    extras = (f"extra:{name}" for name in EXTRAS)
    return [*OPINFOS, *extras, *sorted(supported().keys() - _CRASHING)]


def record_case(case, most_samples=None):
    """The forward and backward edges. `most_samples` ends it early, with some of the same edges."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    # Some of ATen's kernels crash on invented arguments.
    recorder = Recorder(_covered(), runs_eagerly="::" not in case)
    for sample in itertools.islice(_samples(case), most_samples):
        recorder.record(sample)
    return dict(recorder.forward), dict(recorder.backward)


@functools.cache
def _covered():
    """The packets that their own cases cover well."""
    return {*BASE_OPERATORS, *(f"aten::{x.name.replace('.', '_')}" for x in OPINFOS.values())}


def _samples(case):
    if case in OPINFOS:
        return _from_opinfo(OPINFOS[case])
    if case.startswith("extra:"):
        return _calls_of(EXTRAS[case.removeprefix("extra:")])
    return itertools.chain.from_iterable(map(_invented, supported()[case]))


def _calls_of(function):
    """The calls of operators that a function makes when it runs eagerly."""
    calls = []

    def handle(operator, args, kwargs):
        if isinstance(operator, OpOverload):
            calls.extend(samples_of_call(operator, args, kwargs))
        return operator(*args, **kwargs)

    with keeping_composites(), torch_compat.intercepted(handle):
        function()
    return calls


def _from_opinfo(info):
    for dtype in [x for x in _DTYPES if info.supports_dtype(x, "cpu")][:1]:
        samples = info.sample_inputs_func(info, "cpu", dtype, False)
        for x in itertools.islice(samples, _MOST_OPINFO_SAMPLES):
            calls = []
            with contextlib.suppress(Exception):  # Eager fails on some of its own samples.
                calls = _calls_of(functools.partial(info.op, x.input, *x.args, **x.kwargs))
            yield from calls


def _invented(operator):
    calls = list(itertools.islice(invented.samples(operator), _MOST_INVENTED_SAMPLES))
    yield from calls
    for call in calls[:1]:
        for at, parameter in enumerate(torch_compat.parameters(operator)):
            for other in _alternatives(call, parameter, call.arguments[at]):
                arguments = (*call.arguments[:at], other, *call.arguments[at + 1 :])
                yield BoundCall.bind(operator, arguments, {})


def _alternatives(call, parameter, old):
    """Other values for an argument that selects among formulas. They need not be valid."""
    kind = parameter.type.removeprefix("Optional[").removesuffix("]")
    if kind == "Bool":
        return [not old]
    if kind == "String":
        return invented.of_type(call.operator, parameter, kind, 2)
    if kind in ("Float", "Number") and parameter.name in ("p", "ord", "exponent"):
        return _ORDERS
    if kind == "Int" and parameter.name.endswith(("mode", "reduction")):
        return (0, 1, 2)
    return []
