"""Turns a pattern into a DFA that finds the match which a backtracking engine would.

As in RE2, a state is a list of NFA nodes in the order of their priority, and a match drops all the
nodes after it. A match shows one character late, so that a lookahead can see that character.
"""

from dataclasses import dataclass, field

import numpy as np

from ingot.errors import UnsupportedError
from ingot.ir.dtypes import Array
from ingot.tasks.tokenizer import tables
from ingot.tasks.tokenizer.characters import CODE_POINTS
from ingot.tasks.tokenizer.patterns import (
    Alternation,
    Concatenation,
    Lookahead,
    OneOf,
    Pattern,
    Repetition,
)

_MOST_STATES = 5000


@dataclass(eq=False)
class _Node:
    """Without a test it leads to all its successors, best first. Without those it is the match."""

    successors: list["_Node"] = field(default_factory=list)
    test: OneOf | Lookahead | None = None


def automaton(pattern: Pattern) -> bytes:
    """Gives the table of the DFA."""
    tests: list[OneOf | Lookahead] = []
    start = _nfa(pattern, _Node(), tests)
    classes, samples = _partition(tests)
    states: list[tuple[_Node, ...]] = [(), (start,)]
    numbers, entries = {state: at for at, state in enumerate(states)}, []
    for state in states:
        for code in (*samples, None):
            following, has_match = _advance(state, code)
            if has_match and state == (start,):
                raise UnsupportedError("a pattern that can match an empty text")
            if numbers.setdefault(following, len(states)) == len(states):
                states.append(following)
            entries.append(2 * numbers[following] + has_match)
        if len(states) > _MOST_STATES:
            raise UnsupportedError(f"a pattern that takes more than {_MOST_STATES} states")
    sizes = tables.number(len(states)) + tables.number(len(samples) + 1)
    return sizes + tables.char_table(classes) + tables.words(entries)


def _nfa(pattern: Pattern, then: _Node, tests: list[OneOf | Lookahead]) -> _Node:
    """Thompson's construction, from the end."""
    match pattern:
        case OneOf() | Lookahead():
            tests.append(pattern)
            return _Node([then], pattern)
        case Concatenation(parts):
            for part in reversed(parts):
                then = _nfa(part, then, tests)
            return then
        case Alternation(choices):
            return _Node([_nfa(choice, then, tests) for choice in choices])
        case Repetition(body, least, most, is_lazy):
            entry = then
            for _ in range(1 if most is None else most - least):
                fork = _Node()
                again = _nfa(body, fork if most is None else entry, tests)
                fork.successors, entry = [then, again] if is_lazy else [again, then], fork
            return _nfa(Concatenation((body,) * least), entry, tests)


def _partition(tests: list[OneOf | Lookahead]) -> tuple[Array, list[int]]:
    """Groups the characters that no test tells apart. Gives the class of each, and one of each."""
    sets = list({id(test.chars): test.chars for test in tests}.values())
    changes = np.zeros(CODE_POINTS, bool)
    changes[0] = True
    for chars in sets:
        changes[1:] |= chars[1:] != chars[:-1]
    starts = np.flatnonzero(changes)
    answers = np.array([chars[starts] for chars in sets]).reshape(len(sets), len(starts))
    _, firsts, of_run = np.unique(answers, return_index=True, return_inverse=True, axis=1)
    return of_run.reshape(-1)[changes.cumsum() - 1], starts[firsts].tolist()


def _advance(state: tuple[_Node, ...], code: int | None) -> tuple[tuple[_Node, ...], bool]:
    """The state after a character, or the end; and whether a match ends before that."""
    following: dict[_Node, None] = {}
    pending, seen = list(reversed(state)), set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if not node.successors:
            return tuple(following), True
        match node.test:
            case OneOf(chars) if code is not None and chars[code]:
                following[node.successors[0]] = None
            case Lookahead(chars, allows_end) if allows_end if code is None else chars[code]:
                pending += node.successors
            case None:
                pending += reversed(node.successors)
    return tuple(following), False
