"""Stops a trace that asks which object a merged one is.

After `best = a if test else b`, eager's `best` is one of the two, while the trace has a third.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from unittest import mock

from ingot.capture.flow.signals import Mismatch, Site, UnmergedStop
from ingot.capture.python.purity import is_built_in


@dataclass(frozen=True)
class _Merged:
    candidates: dict[int, Any]
    """By `id`, itself and all that eager may have in its place."""
    site: Site
    is_shared: bool
    """Whether one of those can be reached by another name."""


class Identities(contextlib.ExitStack):
    """On exit, it undoes its changes to the user's classes."""

    def __init__(self) -> None:
        super().__init__()
        self._merged: dict[int, _Merged] = {}

    def add(self, merged: Any, sources: Iterable[Any], site: Site, is_shared: bool) -> bool:
        """Returns whether it is shared, as it also is if a source was."""
        candidates = {id(x): x for x in (merged, *sources)}
        for earlier in [self._merged[x] for x in candidates if x in self._merged]:
            candidates |= earlier.candidates
            is_shared |= earlier.is_shared
        self._merged[id(merged)] = _Merged(candidates, site, is_shared)
        kind: Any = type(merged)
        if is_shared and kind.__eq__ is object.__eq__ and not is_built_in(kind):
            self._watch(kind)
        return is_shared

    def is_merged(self, value: Any) -> bool:
        return id(value) in self._merged

    def require_known(self, left: Any, right: Any) -> None:
        for one, other in ((left, right), (right, left)) if left is not right else ():
            found, theirs = self._merged.get(id(one)), self._merged.get(id(other))
            if found and found.candidates.keys() & (theirs.candidates if theirs else {id(other)}):
                raise _stop(one, found)

    def require_own(self, value: Any) -> None:
        if (found := self._merged.get(id(value))) and found.is_shared:
            raise _stop(value, found)

    def _watch(self, kind: Any) -> None:
        """`in`, `remove` and dicts compare such objects by identity, in C."""

        def equals(left: Any, right: Any) -> Any:
            self.require_known(left, right)
            return object.__eq__(left, right)

        def hashed(value: Any) -> int:
            self.require_own(value)
            return object.__hash__(value)

        if kind.__hash__ is object.__hash__:
            self.enter_context(mock.patch.object(kind, "__hash__", hashed))
        self.enter_context(mock.patch.object(kind, "__eq__", equals))


def _stop(value: Any, merged: _Merged) -> UnmergedStop:
    subject = f"the identity of a {type(value).__name__}"
    return UnmergedStop(Mismatch(merged.site, subject, "differs between paths"))
