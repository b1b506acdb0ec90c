"""Runs PyTorch's operator samples on an input whose first size comes from data.

The tracer assumes things of such a size, as that it is not 1, without a guard. So each sample is
compiled once behind a mask, and run with several numbers of rows. An error is fine; a wrong result
is not.
"""

import argparse
import collections
import dataclasses
import fnmatch
import gc
import logging
import sys
import warnings

import torch

import ingot

from .eligibility import IneligibleError, Observed, run_eagerly
from .executors import EXECUTORS
from .judge import WrongError, judge
from .samples import OPINFOS, applies, samples_of
from .trial import failure_of
from .unspecified import has_unspecified_elements
from .workers import LostError, in_workers

_CRASH_EAGER = {"_segment_reduce.lengths", "_segment_reduce.offsets", "lu_unpack"}
"""PyTorch does not check that their other operands fit the number of rows."""


def selected(x, mask, axis):
    return torch.cat([x, x], axis)[(slice(None),) * (axis % x.ndim) + (mask,)]


def with_rows(sample, mask, axis):
    first = sample.tensors[0]
    leaves = (selected(x, mask, axis) if x is first else x for x in sample.leaves)
    return dataclasses.replace(sample, leaves=tuple(leaves))


def outcomes_of(info, sample, executor, axis):
    def behind_a_mask(mask, first, *others):
        return sample([selected(first, mask, axis), *others])

    rows = sample.tensors[0].shape[axis]
    masks = [torch.arange(2 * rows) < count for count in dict.fromkeys((rows, 0, 1, 2, rows + 1))]
    try:
        run_eagerly(sample)
        model = executor(behind_a_mask, (masks[0], *sample.inputs()), None)
    except IneligibleError:
        return
    except ingot.IngotError as error:
        yield "refused", " ".join(str(error.__cause__ or error).split())[:200]
        return
    except Exception as error:
        yield "CRASHED", failure_of(error)[1]
        return
    for mask in masks:
        case, where = with_rows(sample, mask, axis), f"{int(mask.sum())} rows of {sample}"
        try:
            expected = run_eagerly(case)
        except IneligibleError:
            continue
        try:
            results = model(mask, *sample.inputs())
            judge(info, case, Observed(results, expected.inputs), expected)
            yield "right", ""
        except ingot.InputError as error:
            yield "stopped", f"{where}: {error}"
        except WrongError as error:
            yield "WRONG", f"{where}: {error}"


@torch.no_grad()
def run_case(name, options):
    info, samples = OPINFOS[name], samples_of(name, "float32", 20, options.seed)
    firsts = (
        (x, x.tensors[0]) for x in samples if x.tensors and not has_unspecified_elements(info)
    )
    usable = [
        x for x, first in firsts if first.layout is torch.strided and first.ndim and len(first)
    ]
    executor = EXECUTORS[options.executor]
    axis, chosen = -1 if options.last else 0, usable[: options.max_samples]
    return [each for x in chosen for each in outcomes_of(info, x, executor, axis)]


def main():
    parser = argparse.ArgumentParser("python -m tests.conformance.selected", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="OpInfos (all)")
    parser.add_argument("--executor", choices=EXECUTORS, default="compiled")
    parser.add_argument("--max-samples", type=int, default=2, metavar="N")
    parser.add_argument("--last", action="store_true", help="select along the last axis instead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, metavar="N")
    parser.add_argument("--errors", action="store_true", help="list refusals and runs that stopped")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    gc.freeze()
    names = [x for x in OPINFOS if any(fnmatch.fnmatchcase(x, each) for each in options.names)]
    names = [name for name in names if applies(name, "float32") and name not in _CRASH_EAGER]
    totals = collections.Counter()
    for name, found in in_workers(lambda x: run_case(x, options), names, options.jobs, 300):
        for status, detail in [("CRASHED", found)] if isinstance(found, LostError) else found:
            totals[status] += 1
            if status.isupper() or (options.errors and status != "right"):
                print(name, status, detail, flush=True)
    print(dict(totals))
    return any(status.isupper() for status in totals)


if __name__ == "__main__":
    sys.exit(main())
