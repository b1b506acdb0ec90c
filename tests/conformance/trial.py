"""Runs the samples of one OpInfo, and finds the outcome of each."""

import traceback
from pathlib import Path

import torch

import ingot
from tests.helpers.support import import_source

from . import eligibility
from .eligibility import IneligibleError, Observed
from .judge import WrongError, judge
from .results import CRASHED, PASSED, REFUSED, WRONG, Outcome
from .samples import OPINFOS, export_arguments, samples_of

BATCH_SIZE = 96


def outcomes_of(name, variant, executor, limit, seed):
    samples = samples_of(name, variant, limit, seed)
    trial = _Trial(OPINFOS[name], executor)
    with torch.no_grad():
        for start in range(0, len(samples), BATCH_SIZE):
            trial.run(samples[start : start + BATCH_SIZE])
    return [trial.outcome(sample) for sample in samples]


class _Trial:
    def __init__(self, info, executor):
        self._info, self._executor = info, executor
        self._expected, self._exclusions, self._verdicts = {}, {}, {}

    def outcome(self, sample):
        status, detail = self._verdicts.get(sample, (None, ""))
        call = "" if status in (PASSED, None) else str(sample)
        return Outcome(sample.number, status, detail, self._exclusions.get(sample), call)

    def run(self, samples):
        for sample in samples:
            try:
                self._expected[sample] = expected = eligibility.run_eagerly(sample)
                self._exclusions[sample] = eligibility.uncounted(self._info, expected)
            except IneligibleError as error:
                self._exclusions[sample] = str(error)
        samples = [sample for sample in samples if sample in self._expected]
        # Ingot captures with torch.export, so what compiles need not be exported a second time.
        if self._attempt(samples) is None:
            return
        unexportable = eligibility.unexportable(samples)
        self._exclusions.update(unexportable)
        self._bisect([x for x in samples if x not in unexportable and self._imports(x)])

    def _imports(self, sample):
        """Most failures are refusals, which show without a C compiler."""
        try:
            import_source(*export_arguments([sample]))
        except Exception as error:
            self._verdicts[sample] = failure_of(error)
        return sample not in self._verdicts

    def _bisect(self, samples):
        failure = self._attempt(samples)
        if failure is None:
            return
        if len(samples) > 1:
            self._bisect(samples[: len(samples) // 2])
            self._bisect(samples[len(samples) // 2 :])
        # A failure that no sample shows alone is still one.
        if all(self._verdicts.get(x, (PASSED,))[0] == PASSED for x in samples):
            self._verdicts[samples[0]] = failure

    def _attempt(self, samples):
        """Judges the samples if they can be run together, and otherwise says why not."""
        if not samples:
            return None
        inputs = [sample.inputs() for sample in samples]
        try:
            results = self._executor(*export_arguments(samples))(inputs)
        except Exception as error:
            return failure_of(error)
        for sample, *parts in zip(samples, results, inputs, strict=True):
            try:
                ground = judge(self._info, sample, Observed(*parts), self._expected[sample])
                self._verdicts[sample] = PASSED, ground
            except WrongError as error:
                self._verdicts[sample] = WRONG, str(error)
        return None


def failure_of(error):
    lines = str(error).strip().splitlines() or [""]
    if isinstance(error, ingot.UnsupportedError):
        return REFUSED, lines[min(1, len(lines) - 1)].strip()
    while error.__cause__ and type(error.__cause__) is type(error):
        error = error.__cause__
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        CRASHED,
        f"{type(error).__name__}: {lines[0]} ({Path(frame.filename).name}:{frame.lineno})",
    )
