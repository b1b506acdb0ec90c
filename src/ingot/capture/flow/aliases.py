"""Refuses the writes in place whose effect on other tensors depends on the path taken.

After `y = a if test else b`, eager's `y` is one of the two, while the trace has a copy. A write to
any of the three makes those that it may share memory with *stale*, and they must not be used again.
"""

import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NoReturn

from ingot.capture.flow.signals import SharedWriteStop, Site
from ingot.lower.diagnostics import place_of


class Aliases:
    """Memory is named by `torch_compat.memory_id`."""

    def __init__(self, is_external: Callable[[int], bool]) -> None:
        """`is_external` tells the memory that outlasts the call."""
        self.stale: set[int] = set()
        """For the current path."""
        self._is_external = is_external
        self._sources: defaultdict[int, set[int]] = defaultdict(set)
        """For the memory of a copy, all that eager may have in its place."""
        self._copied: defaultdict[int, set[int]] = defaultdict(set)
        """The same, without the sources of those."""
        self._sites: dict[int, Site] = {}
        self._overtaken_at: dict[int, str] = {}
        """The place of the write that made memory stale."""

    def add(self, copy: int, sources: Iterable[int], site: Site | None) -> None:
        for source in sources:
            self._sources[copy] |= {source, *self.sources(source)}
            self._copied[copy].add(source)
        if site:
            self._sites[copy] = site

    def sources(self, memory: int) -> set[int]:
        return self._sources.get(memory, set())

    def sources_until(self, memories: Iterable[int], ends: Collection[int]) -> set[int]:
        """These and their sources, but not those that are only reached through `ends`."""
        found = list(memories)
        for memory in (x for x in found if x not in ends):
            found += self._copied.get(memory, set()).difference(found)
        return set(found)

    def sharers(self, memory: int) -> set[int]:
        own = {memory, *self.sources(memory)}
        copies = {x for x, sources in self._sources.items() if not sources.isdisjoint(own)}
        return (own | copies) - {memory}

    def write(self, memory: int) -> None:
        sharers = self.sharers(memory)
        if any(map(self._is_external, sharers)):
            self.refuse(memory)
        if sharers:
            self.stale |= sharers
            self._overtaken_at |= dict.fromkeys(sharers, place_of(traceback.extract_stack()))

    def use(self, memories: Collection[int]) -> None:
        for memory in self.stale.intersection(memories):
            self.refuse(memory)

    def site_of(self, memory: int) -> Site | None:
        sites = (self._sites.get(x) for x in (memory, *sorted(self.sharers(memory))))
        return next(filter(None, sites), None)

    def refuse(self, memory: int) -> NoReturn:
        raise SharedWriteStop(self.site_of(memory), self._overtaken_at.get(memory))
