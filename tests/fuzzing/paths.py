"""The ways through Ingot. Each takes some programs as one model, and raises if any goes wrong."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch.export import Dim

import ingot
from ingot.backends.gpu.drivers.device import Device
from ingot.lower import devices
from ingot.tools.verify.tolerances import error_of, limit_for
from tests.backends.gpu.emulator import Emulated
from tests.helpers.runtimes import executed
from tests.helpers.support import import_source

from .programs import DYNAMIC

OTHER_SIZES = (2, 16, 37)
_BEYOND_PYTORCH = "torch.export cannot|does not allow|it cannot be traced|PyTorch traces wrongly"


class SkippedError(Exception):
    """There is nothing to compare, as where PyTorch itself cannot do it."""


def _together(programs):
    functions = [program.function() for program in programs]
    return lambda inputs: [f(*own) for f, own in zip(functions, inputs, strict=True)]


def _in_pytorch(run):
    try:
        return run()
    except Exception as error:
        raise SkippedError(str(error)) from error


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def _assert_agrees(program, ours, eager, in_float64):
    """A narrow value anywhere in a program limits the precision of all that follows."""
    narrow = [dtype for dtype in ("bfloat16", "float16") if dtype in str(program)]
    floor = limit_for(getattr(torch, narrow[0] if narrow else "float32"))
    for at, (x, y) in enumerate(zip(ours, eager, strict=True)):
        assert (x.dtype, x.shape) == (y.dtype, y.shape), (
            f"value {at} is {x.dtype}{x.shape}, not {y.dtype}{y.shape}"
        )
        if not x.is_floating_point():
            assert torch.equal(x, y), f"value {at} differs"
        # Inputs are about 1, so a result that cancels to nothing still has an error of that scale.
        elif error_of(x, y) > floor and not torch.allclose(x, y, 0, floor / 10, equal_nan=True):
            exact = in_float64()[at]
            error, limit = error_of(x, exact), max(floor, limit_for(x.dtype, error_of(y, exact)))
            assert error <= limit, f"value {at} is off by {error:.1e}, more than {limit:.1e}"


def _forward(program, n, change=lambda x: x):
    inputs = list(map(change, program.tensors(n)))
    return [*program.function()(*inputs), *inputs]


def _compiled(source, example, dynamic_shapes):
    return ingot.compile(source, example, dynamic_shapes=dynamic_shapes, threads=2)


def _packed(source, example, dynamic_shapes):
    captured = import_source(source, example, dynamic_shapes)
    return executed(captured.program, captured.conventions, threads=2)


def _exported(make, *arguments):
    try:
        return make(*arguments)
    except ingot.IngotError as error:
        if re.search(_BEYOND_PYTORCH, str(error)):
            raise SkippedError(str(error)) from error
        raise


def _with_dense_input(programs, refusal, skipped=0):
    """The remedy for a written input with gaps, beside an operator that cannot be rehearsed."""
    if not (named := re.search(r"strides of inputs_(\d+)_(\d+), which is not", str(refusal))):
        raise refusal
    number, position = int(named[1]), int(named[2]) + skipped
    inputs = list(programs[number].inputs)
    assert inputs[position].layout != "dense"
    inputs[position] = replace(inputs[position], layout="dense")
    changed = replace(programs[number], inputs=tuple(inputs))
    return [changed if at == number else x for at, x in enumerate(programs)]


def static(programs, make=_compiled):
    """`ingot.compile` or a runtime, at the example's size and at others."""
    axes = [
        [{at: Dim.AUTO for at, size in enumerate(x.shape) if size == DYNAMIC} for x in p.inputs]
        for p in programs
    ]
    example = ([program.tensors() for program in programs],)
    try:
        model = _exported(make, _together(programs), example, (axes,))
    except ingot.UnsupportedError as error:
        static(_with_dense_input(programs, error), make)
        return

    def check(sizes):
        expected = [
            _in_pytorch(functools.partial(_forward, p, n))
            for p, n in zip(programs, sizes, strict=True)
        ]
        inputs = [program.tensors(n) for program, n in zip(programs, sizes, strict=True)]
        for program, n, results, own, eager in zip(
            programs, sizes, model(inputs), inputs, expected, strict=True
        ):
            _assert_agrees(
                program,
                [*results, *own],
                eager,
                functools.partial(_forward, program, n, _widened),
            )

    check([None] * len(programs))
    for at in (at for at, own in enumerate(axes) if any(own)):
        for n in OTHER_SIZES:
            try:
                check([n if other == at else None for other in range(len(programs))])
            except SkippedError:
                pass
            except ingot.InputError as error:  # The trace may hold for only some sizes.
                if "expected" not in str(error) and "must satisfy" not in str(error):
                    raise


class _Stateful(torch.nn.Module):
    """Each program's first input is a buffer, which every call also changes."""

    def __init__(self, programs, change=lambda x: x):
        super().__init__()
        self.functions = [program.function() for program in programs]
        for at, program in enumerate(programs):
            first = change(program.tensors()[0]).clone(memory_format=torch.contiguous_format)
            self.register_buffer(f"kept{at}", first)

    def forward(self, inputs):
        results = []
        for function, kept, others in zip(self.functions, self.buffers(), inputs, strict=True):
            results.append([x.clone() for x in function(kept, *others)])
            if kept.ndim:
                kept[:1] = kept[-1:].flip(-1)
            results[-1].append(kept.clone())
        return results


def state(programs):
    """Three calls of a model with state; then again from a saved state, and from the start."""

    def inputs(chosen, change=lambda x: x):
        return [list(map(change, program.tensors()[1:])) for program in chosen]

    def eagerly(chosen, change=lambda x: x):
        module = _Stateful(chosen, change)
        return [module(inputs(chosen, change)) for _ in range(3)]

    def check(call):
        for p, ours, theirs in zip(programs, model(inputs(programs)), expected[call], strict=True):
            _assert_agrees(p, ours, theirs, lambda p=p: eagerly([p], _widened)[call][0])

    expected = _in_pytorch(lambda: eagerly(programs))
    try:
        model = _exported(ingot.compile, _Stateful(programs), (inputs(programs),))
    except ingot.UnsupportedError as error:
        state(_with_dense_input(programs, error, skipped=1))
        return
    check(0)
    saved = model.save_state()
    check(1)
    check(2)
    model.restore_state(saved)
    check(1)
    model.reset()
    check(0)


def _trained(function, programs, change=lambda x: x):
    """For each program: its results, its inputs afterwards, and their gradients."""
    leaves = [
        [change(x).detach().requires_grad_(x.is_floating_point()) for x in p.tensors()]
        for p in programs
    ]
    # A leaf may not be written to, so an input of a program that writes is computed from one.
    inputs = [
        [x.clone() if "_(" in p.text else x for x in own]
        for p, own in zip(programs, leaves, strict=True)
    ]
    results, roots, vectors = function(inputs), [], []
    for own in results:
        generator = torch.Generator().manual_seed(0)
        for x in (x for x in own if x.requires_grad):
            roots.append(x)
            vectors.append(torch.randint(-2, 3, x.shape, generator=generator).to(x.dtype))
    wanted = [x for own in leaves for x in own if x.requires_grad]
    found = iter(
        torch.autograd.grad(roots, wanted, vectors, materialize_grads=True)
        if roots
        else map(torch.zeros_like, wanted)
    )
    rows = zip(results, inputs, leaves, strict=True)
    return [
        [x.detach() for x in (*own, *given, *(next(found) for y in first if y.requires_grad))]
        for own, given, first in rows
    ]


def gradients(programs, **options):
    """`ingot.jit`, forward and backward."""
    eager = _together(programs)
    expected = _in_pytorch(lambda: _trained(eager, programs))
    fast = ingot.jit(eager, fallback=False, threads=2, **options)
    try:
        _trained(fast, programs)
    except ingot.UnsupportedError as error:
        if re.search(_BEYOND_PYTORCH, str(error)):
            raise SkippedError(str(error)) from error
        raise
    found = _trained(fast, programs)
    assert fast.specializations[0].hits == 1
    for program, ours, theirs in zip(programs, found, expected, strict=True):
        _assert_agrees(
            program, ours, theirs, lambda p=program: _trained(_together([p]), [p], _widened)[0]
        )


def symbolic(programs):
    """The same with every size symbolic, which some rules decline, as for a filter's taps."""
    try:
        gradients(programs, strategy=[("dynamic", 1)])
    except ingot.UnsupportedError as error:
        if "needs a static size" in str(error):
            raise SkippedError(str(error)) from error
        raise


def gpu(programs):
    """`gradients` on an emulated GPU."""
    emulated = devices.Gpu(Device(Emulated("cuda.h")), lambda: 0, lambda: None)
    with mock.patch.dict(devices._OPENED, {torch.device("cpu"): emulated}):
        gradients(programs)
        ingot.synchronize()


def _eager_differentiates(program):
    if "stagger" in program.text:  # It has no gradient.
        return False
    try:
        _trained(_together([program]), [program])
    except RuntimeError:
        return False
    return True


@dataclass(frozen=True)
class Path:
    run: Callable
    takes: Callable = lambda program: True


PATHS = {
    "static": Path(static),
    "packed": Path(functools.partial(static, make=_packed)),
    "state": Path(state),
    "gradients": Path(gradients, _eager_differentiates),
    "symbolic": Path(symbolic, _eager_differentiates),
    "gpu": Path(gpu, lambda p: "backwards" not in p.text and _eager_differentiates(p)),
}
