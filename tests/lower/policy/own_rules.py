"""Compares each of Ingot's own rules, called as a plain function, with its eager operator.

The calls come from the OpInfos of about the same name, and from the lists in `rule_samples/`.
Importing `op_db` changes PyTorch's flags, so this is a script, for a process of its own.
"""

import copy
import functools
import itertools
import random
import re
import runpy
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db

from ingot.lower.arguments import BoundCall, leaves
from ingot.lower.lowering import DeclinedError, RefusedError
from ingot.lower.ops import RULES
from ingot.torch_compat import intercepted

MOST_SAMPLES = 8
DTYPES = (torch.float32, torch.int64, torch.complex64)
TOLERANCES = {"rtol": 1e-3, "atol": 1e-4}
FEWEST_DRAWS = 2000
"""With as many, a random result's distribution is compared as well as its type."""


def stem(name):
    noise = r"^nn\.functional\.|native|_forward|_backward|_data|_input|_with_indices|_ex$|linalg"
    return re.sub(r"[_.]", "", re.sub(noise, "", name))


def opinfo_calls():
    """Each is a function to call, and whether it needs gradients."""
    forward = {stem(x.overloadpacket.__name__) for x in RULES}
    backward = {stem(x.overloadpacket.__name__) for x in RULES if "backward" in str(x)}
    for info in op_db:
        dtypes = [x for x in DTYPES if stem(info.name) in forward and info.supports_dtype(x, "cpu")]
        modes = {False, stem(info.name) in backward and info.supports_autograd}
        for dtype, needs_grad in itertools.product(dtypes[:1], modes):
            samples = list(
                itertools.islice(info.sample_inputs_func(info, "cpu", dtype, needs_grad), 60)
            )
            for sample in random.Random(0).sample(samples, min(MOST_SAMPLES, len(samples))):
                yield functools.partial(run_sample, info, sample), needs_grad


def run_sample(info, sample):
    results = leaves(info(sample.input, *sample.args, **sample.kwargs))
    if roots := [x for x in results if torch.is_tensor(x) and x.requires_grad]:
        torch.autograd.backward(roots, [torch.randn_like(x) for x in roots])


def listed_calls():
    for file in sorted(Path(__file__).with_name("rule_samples").glob("*.py")):
        yield from runpy.run_path(str(file))["CALLS"]


def recorded_calls():
    calls = defaultdict(list)

    def record(operator, args, kwargs):
        if operator in RULES:
            call = BoundCall.bind(operator, args, kwargs)
            calls[operator].append(
                call.map(lambda x: x.detach().clone() if torch.is_tensor(x) else x)
            )
        if operator._can_decompose() and not operator.has_kernel_for_dispatch_key("CPU"):
            with intercepted(record):
                return operator.decompose(*args, **kwargs)
        return operator(*args, **kwargs)

    listed = list(listed_calls())
    # Composite operators are seen only with autograd off, and backward ones only with it on.
    for function, needs_grad in [*opinfo_calls(), *itertools.product(listed, (True,))]:
        with torch.inference_mode(not needs_grad), intercepted(record):
            function()
    for function in listed:
        with torch.inference_mode(), intercepted(record):
            try:
                function()
            except RuntimeError as error:
                if "grad" not in str(error):
                    raise
    return calls


def assert_same_distribution(actual, expected):
    """The test of Kolmogorov and Smirnov, at a level of one in a million."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.numel() >= FEWEST_DRAWS:
        first, second = (x.flatten().double().sort().values for x in (actual, expected))
        points = torch.cat([first, second])
        ranks = [torch.searchsorted(x, points, right=True) for x in (first, second)]
        assert (ranks[0] - ranks[1]).abs().max() < 3.81 * len(first) ** 0.5


def determined(call, results):
    """Of equal elements, any one's index will do, so compare the elements that they name."""
    if call.operator is not torch.ops.aten.mode.default or call.arguments[0].ndim == 0:
        return leaves(results)
    (source, dim, keepdim), (values, indices) = call.arguments, results
    return [values, source.gather(dim, indices if keepdim else indices.unsqueeze(dim))]


def compare(call):
    """Whether the rule took the call. It raises an error if the rule is wrong."""
    rule, again = RULES[call.operator], copy.deepcopy(call.arguments)
    state = torch.get_rng_state()
    expected = determined(call, BoundCall(call.operator, again).apply(call.operator))
    is_random = not torch.equal(state, torch.get_rng_state())
    listed = tuple(list(x) if isinstance(x, tuple) else x for x in call.arguments)
    try:
        actual = BoundCall(call.operator, listed).apply(rule.function)
    except (DeclinedError, RefusedError):
        return False
    if actual is NotImplemented:
        return False
    for ours, theirs in zip(determined(call, actual), expected, strict=True):
        if ours is None or theirs is None:  # A rule may leave out a result, and so may eager.
            continue
        if is_random:
            assert_same_distribution(ours, theirs)
        else:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **TOLERANCES)
    return True


def failures():
    calls = recorded_calls()
    for operator in RULES:
        taken = 0
        for call in calls[operator]:
            try:
                taken += compare(call)
            except Exception as error:
                shown = call.map(lambda x: list(x.shape) if torch.is_tensor(x) else x).arguments
                yield f"{operator}{shown}: {type(error).__name__}: {' '.join(str(error).split())}"
                break
        else:
            if not taken:
                yield f"{operator}: no call exercises its rule; add one to rule_samples/"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    found = list(failures())
    print(*found, f"{len(RULES) - len(found)} of {len(RULES)} rules agree with eager", sep="\n")
    sys.exit(bool(found))
