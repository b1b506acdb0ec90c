"""Keeps the paths of a branch apart beyond its own function, where they cannot be merged.

A trace cannot return from a function twice. So a caller is traced again for each arm, from its
start, and the branch then takes the arm that it is told. What precedes the branch runs twice.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ingot import torch_compat
from ingot.capture.flow.exits import Exit
from ingot.capture.flow.regions import TraceRegion
from ingot.capture.flow.signals import Site
from ingot.capture.flow.staging import Body, Stager

_MOST_FORKS = 4


class _ForkStop(BaseException):
    def __init__(self, site: Site, truth: torch.SymBool) -> None:
        self.site, self.truth = site, truth


@dataclass
class _Replay:
    stager: Stager
    sites: Collection[Site]
    answers: Iterator[bool]
    may_fork: bool
    region: TraceRegion

    def answer(self, site: Site, truth: Any) -> Any:
        regions = self.stager.regions
        if type(truth) is bool or site not in self.sites or regions.current is not self.region:
            return truth
        if (answer := next(self.answers, None)) is None:
            if self.may_fork:
                raise _ForkStop(site, truth)
            return truth
        holds = truth if answer else torch_compat.sym_not(truth)
        regions.check(holds, f"the test{site} must give the same answer when it is repeated")
        regions.assume([torch_compat.expression(holds)])
        return answer


def forked(
    stager: Stager, body: Body, sites: Collection[Site], answers: Sequence[bool] = ()
) -> Exit | None:
    """Runs the body of a function, apart for each arm of the branches at `sites` in its callees."""
    regions, before, outer = stager.regions, stager.snapshot(), stager.decide
    # A region under the current one's number always runs, but can have its writes undone.
    region = dataclasses.replace(regions.new(), number=regions.current.number)
    replay = _Replay(stager, sites, iter(answers), len(answers) < _MOST_FORKS, region)
    regions.enter(region)
    stager.decide = lambda site, truth: replay.answer(site, outer(site, truth))
    try:
        ending, fork = stager.joined(body, is_region=True), None
    except _ForkStop as stop:
        fork = stop
    finally:
        stager.decide = outer
    regions.leave()
    regions.current.checks += region.checks * 2  # Twice, since this is no lone check.
    if fork is None:
        regions.current.stale |= region.stale
        for write in region.writes.values():
            stager.log.assign(write.tensor, write.after)
        return stager.dispatch(ending, None)
    before.restore(stager.heap)
    arms = (lambda x=x: forked(stager, body, sites, [*answers, x]) for x in (True, False))
    return stager.branch(fork.site, fork.truth, *arms)
