"""`ingot.explain`, `ingot.verify` and `ingot.profile`. They import PyTorch only when used."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from ingot.api import Request
from ingot.options import JitOptions, Options, as_path
from ingot.tools.explain.report import Explanation
from ingot.tools.profile.report import Profile
from ingot.tools.verify.report import Verification


def explain(
    source: Any, example_inputs: Any = None, *, dynamic_shapes: Any = None, **options: Any
) -> Explanation:
    """Says what would become of each operator, and which kernels and memory would result.

    It takes what `compile` does, and also the JIT's options. It runs no C compiler.
    """
    from ingot.tools.explain.explaining import explanation

    parsed = JitOptions.parse(options)
    request = Request(source, example_inputs, dynamic_shapes, parsed).resolved()
    parsed = dataclasses.replace(parsed, calibration=request.options.calibration)
    return explanation(request, parsed)


def verify(
    source: Any,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    inputs: Sequence[Any] = (),
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Verification:
    """Compares the compiled model with eager, and on a mismatch finds where it goes wrong.

    It tries the example, a range of each dynamic size, and each of `inputs`, which are given like
    `example_inputs`. A script that reproduces a mismatch goes to `out`, or to a temporary folder.
    """
    from ingot.tools.subject import Subject
    from ingot.tools.verify.verifying import task_verification, verification

    folder = None if out is None else as_path(out, "out")
    request = Request(source, example_inputs, dynamic_shapes, Options.parse(options)).resolved()
    subject = Subject(request)
    if request.task:
        return task_verification(subject, inputs, folder)
    return verification(subject, [subject.captured.flattened(given) for given in inputs], folder)


def profile(
    source: Any, example_inputs: Any = None, *, dynamic_shapes: Any = None, **options: Any
) -> Profile:
    """Times each kernel on the example. It takes what `compile` does."""
    from ingot.tools.profile.timing import profile_kernels
    from ingot.tools.subject import Subject

    request = Request(source, example_inputs, dynamic_shapes, Options.parse(options))
    return profile_kernels(Subject(request), {})
