"""Parses regular expressions, as far as a DFA can follow them.

It finds only where each class of characters starts and ends. Its members are left to the caller.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ingot.errors import UnsupportedError
from ingot.tasks.tokenizer.characters import CharSet, set_of

_MOST_REPEATS = 100
_COUNT = re.compile(r"[*+?]|\{(?=,?\d)(\d*)(,?)(\d*)\}")
_ESCAPE = re.compile(r"\\([pPx]\{[^}]*\}|x\w\w|u\w{4}|[sSdDwWhHtnrfvae]|\W|_)", re.DOTALL)
_GROUP = re.compile(r"\((\?(:|i:|=|!|<\w+>))?(?!\?)")


@dataclass(frozen=True, eq=False)
class OneOf:
    chars: CharSet


@dataclass(frozen=True, eq=False)
class Lookahead:
    """Tests the next character, and does not take it."""

    chars: CharSet
    allows_end: bool


@dataclass(frozen=True)
class Concatenation:
    parts: tuple["Pattern", ...]


@dataclass(frozen=True)
class Alternation:
    """The first that leads to a match wins."""

    choices: tuple["Pattern", ...]


@dataclass(frozen=True)
class Repetition:
    body: "Pattern"
    least: int = 1
    most: int | None = None
    is_lazy: bool = False


Pattern: TypeAlias = OneOf | Lookahead | Concatenation | Alternation | Repetition


def literal(text: str) -> Pattern:
    return Concatenation(tuple(OneOf(set_of(char)) for char in text))


def parse(text: str, members: Callable[[str], CharSet]) -> Pattern:
    """`members` gives the characters that a pattern for a single one matches."""
    parser = _Parser(text, members)
    pattern = parser.alternation(ignores_case=False)
    if parser.at < len(text):
        raise parser.unsupported()
    return pattern


@dataclass
class _Parser:
    text: str
    members: Callable[[str], CharSet]
    at: int = 0

    def unsupported(self) -> UnsupportedError:
        return UnsupportedError(
            f"{self.text[self.at : self.at + 4]!r} in the pattern {self.text!r}"
        )

    def _skip(self, wanted: str) -> bool:
        is_there = self.text.startswith(wanted, self.at)
        self.at += len(wanted) if is_there else 0
        return is_there

    def _take(self, wanted: re.Pattern[str]) -> re.Match[str] | None:
        if found := wanted.match(self.text, self.at):
            self.at = found.end()
        return found

    def alternation(self, ignores_case: bool) -> Pattern:
        choices = [self._concatenation(ignores_case)]
        while self._skip("|"):
            choices.append(self._concatenation(ignores_case))
        return Alternation(tuple(choices)) if len(choices) > 1 else choices[0]

    def _concatenation(self, ignores_case: bool) -> Pattern:
        parts = []
        while self.text[self.at : self.at + 1] not in ("", "|", ")"):
            parts.append(self._repeated(self._atom(ignores_case)))
        return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))

    def _repeated(self, body: Pattern) -> Pattern:
        while count := self._take(_COUNT):
            is_braced, is_range = count[0][0] == "{", count[2] != ""
            if is_braced:
                least = int(count[1] or 0)
                most = int(count[3]) if count[3] else None if is_range else least
            else:
                least, most = int(count[0] == "+"), 1 if count[0] == "?" else None
            if max(least, most or 0) > _MOST_REPEATS:
                raise self.unsupported()
            # In Oniguruma, {n}? and {n,m}+ are repetitions of a repetition.
            if not is_braced and self._skip("+"):
                body = self._possessive(body, least, most)
            else:
                body = Repetition(body, least, most, is_lazy=is_range and self._skip("?"))
        return body

    def _possessive(self, body: Pattern, least: int, most: int | None) -> Pattern:
        if not isinstance(body, OneOf):
            raise self.unsupported()
        no_more = Lookahead(~body.chars, allows_end=True)
        if most is None:
            return Concatenation((Repetition(body, least), no_more))
        return Alternation((body, no_more))

    def _atom(self, ignores_case: bool) -> Pattern:
        start = self.at
        if group := self._take(_GROUP):
            inner = self.alternation(ignores_case or group[2] == "i:")
            is_test = group[2] in ("=", "!")
            if not self._skip(")") or (is_test and not isinstance(inner, OneOf)):
                self.at = start
                raise self.unsupported()
            if is_test and isinstance(inner, OneOf):
                return Lookahead(inner.chars ^ (group[2] == "!"), allows_end=group[2] == "!")
            return inner
        if self._skip("$"):
            return Lookahead(set_of("\n"), allows_end=True)
        if self._skip(r"\z"):
            return Lookahead(set_of(""), allows_end=True)
        self._pass_class()
        text = self.text[start : self.at]
        if ignores_case and text.lower() != text.upper():
            return OneOf(self.members(f"(?i:{text})"))
        return OneOf(set_of(text) if len(text) == 1 and text != "." else self.members(text))

    def _pass_class(self) -> None:
        """Moves past one character, escape or bracket, which may hold others."""
        if self._take(_ESCAPE):
            return
        if self._skip("["):
            self._skip("^")
            self._skip("]")
            while not self._skip("]"):
                if self.text[self.at : self.at + 1] in ("", "[", "\\"):
                    self._pass_class()
                else:
                    self.at += 1
        elif self.text[self.at : self.at + 1] in ("", "\\", "(", "^", "*", "+", "?"):
            raise self.unsupported()
        else:
            self.at += 1
