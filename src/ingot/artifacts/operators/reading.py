"""Reads operator lists: PyTorch's and ExecuTorch's YAML, its older forms, and names as typed."""

import codecs
import dataclasses
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from ingot.artifacts.operators.operator_list import OperatorList, OperatorUse, listed_name, united
from ingot.errors import FormatError, did_you_mean

_WORD = r"[A-Za-z_]\w*"
_NAME = re.compile(rf"(?:({_WORD})::)?({_WORD}(?:\.{_WORD}){{0,2}})", re.ASCII)
_YAML_LINE = re.compile(r"[-\[{%]|.*(?<!:):(\s|$)")
_NAMESPACES = ("aten", "prim", "prims", "quantized")
_OLDER_KEYS = {"include_all_kernel_dtypes": "include_all_non_op_selectives"}


class _MistakeError(Exception):
    """What is wrong with a list. `parse_list` adds where the list came from."""


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a repeated key, as from two lists pasted into one file. YAML keeps the last."""
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise _MistakeError(
                    f"line {key.start_mark.line + 1} repeats '{key.value}'; "
                    "to unite lists, use ingot ops merge"
                )
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_list(path: Path) -> OperatorList:
    try:
        content = path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return parse_list(content.decode("utf-16" if is_utf16 else "utf-8-sig"), str(path))
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise FormatError(f"{path} is not UTF-8 text, so it is no list of operators") from None


def parse_list(text: str, source: str) -> OperatorList:
    try:
        return _parse(text)
    except (_MistakeError, yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).replace(' in "<unicode string>",', " at").split())
        raise FormatError(f"{source} is no list of operators: {cause}") from None


def _parse(text: str) -> OperatorList:
    lines = [line.partition("#")[0].strip() for line in text.splitlines()]
    if any(map(_YAML_LINE.match, lines)):
        content = yaml.load(text, _Loader)
    else:
        content = [name.strip("'\"") for line in lines for name in re.findall(r"[^\s,;]+", line)]
    if isinstance(content, dict):
        return _from_fields(content)
    if not content:
        raise _MistakeError("it names none")
    return OperatorList(include_all_non_op_selectives=True, operators=_operators(content))


def _from_fields(content: dict[Any, Any]) -> OperatorList:
    defaults, found = vars(OperatorList()), OperatorList()
    for key, value in _fields(content, [*defaults, *_OLDER_KEYS], "the top level"):
        name = _OLDER_KEYS.get(key, key)
        if name == "operators":
            parsed: Any = _operators(value)
        elif isinstance(defaults[name], dict):
            # PyTorch's own tracer writes an empty table as a list.
            rows = _table(value or {}, key).items()
            parsed = {str(tag): _texts(row, f"{key} of {tag}") for tag, row in rows}
        else:
            parsed = _like(defaults[name], value, key)
        found |= OperatorList(**{name: parsed})
    return found


def _operators(given: Any) -> dict[str, OperatorUse]:
    is_list = isinstance(given, list)
    rows = [(name, None) for name in given] if is_list else _table(given, "operators").items()
    return united(_operator(name, flags) for name, flags in rows)


def _operator(typed: Any, flags: Any) -> tuple[str, OperatorUse]:
    """The name in the form `aten::add.Tensor`, and its flags."""
    parts = _NAME.fullmatch(re.sub(r"^(torch\.)?ops\.", "", str(typed).strip()))
    words = parts[2].split(".") if parts and isinstance(typed, str) else []
    if parts and parts[1]:
        words.insert(0, parts[1])
    elif len(words) == 1:
        words.insert(0, "aten")
    elif len(words) == 2 and words[0] not in _NAMESPACES:
        raise _MistakeError(
            f"'{typed}' could be {typed.replace('.', '::')} or aten::{typed}; say which"
        )
    if len(words) not in (2, 3):
        raise _MistakeError(f"{typed!r:.60} is no operator's name, as aten::add.Tensor is")
    is_default = words[2:] == ["default"]
    name = listed_name(".".join(words))
    use = OperatorUse(include_all_overloads=not is_default)
    given = _fields(_table(flags or {}, name), ["name", *vars(use)], name)
    changes = {k: _like(vars(use)[k], x, f"{k} of {name}") for k, x in given if k != "name"}
    return name, dataclasses.replace(use, **changes)


def _fields(table: dict[Any, Any], known: Collection[str], where: str) -> Iterator[tuple[str, Any]]:
    """The items that have a value. It refuses a key that is not known."""
    for key, value in table.items():
        if key not in known:
            hint = did_you_mean(str(key), list(known)) or f" (there are {', '.join(known)})"
            raise _MistakeError(f"{where} has the unknown key '{key}'{hint}")
        if value is not None:
            yield key, value


def _table(value: Any, what: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise _MistakeError(f"{what} is {value!r:.60}, expected keys with values")
    return value


def _like(default: Any, value: Any, what: str) -> Any:
    """The value as a flag or as a set of names, whichever its default is."""
    if not isinstance(default, bool):
        return _texts(value, what)
    if not isinstance(value, bool):
        raise _MistakeError(f"{what} is {value!r:.60}, expected true or false")
    return value


def _texts(value: Any, what: str) -> frozenset[str]:
    if value is None:
        return frozenset()
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise _MistakeError(f"{what} is nested, expected a list of names")
    return frozenset(map(str, items))
