"""Converts calling conventions to and from the JSON that a .ingot file holds."""

import json
from collections.abc import Mapping
from typing import Any

from ingot.ir.convention import Convention, EnumMember, Fields, Fixed, Key, Leaf, Sequence, Tree


def conventions_to_json(conventions: Mapping[str, Convention]) -> bytes:
    encoded = {
        entry: {
            "parameters": [[name, _encode(tree)] for name, tree in convention.parameters],
            "positional": convention.positional,
            "result": _encode(convention.result),
            **({"task": convention.task} if convention.task else {}),
            **({"ordered": convention.ordered} if convention.ordered else {}),
        }
        for entry, convention in conventions.items()
    }
    return json.dumps(encoded, separators=(",", ":"), sort_keys=True).encode()


def conventions_from_json(text: bytes) -> dict[str, Convention]:
    """Raises ValueError if `text` is not what `conventions_to_json` writes."""
    try:
        return {
            entry: Convention(
                tuple((str(name), _decode(tree)) for name, tree in fields["parameters"]),
                int(fields["positional"]),
                _decode(fields["result"]),
                str(fields.get("task", "")),
                tuple(map(str, fields.get("ordered", ()))),
            )
            for entry, fields in json.loads(text).items()
        }
    except (AttributeError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError("malformed conventions") from error


def _encode(tree: Tree) -> list[Any]:
    match tree:
        case Leaf(scalar, is_complex, axes):
            kind = "scalar" if scalar else "complex" if is_complex else "tensor"
            return [kind] if axes is None else [kind, axes]
        case Fixed(float(value)):
            return ["float", repr(float(value))]  # JSON has no infinities and no NaN.
        case Fixed(value):
            return ["fixed", _encode_constant(value)]
        case Sequence(items, is_list, is_exact):
            encoded = ["list" if is_list else "tuple", [_encode(item) for item in items]]
            return [*encoded, "exact"] if is_exact else encoded
        case Fields(fields, is_tuple, is_ordered, name):
            kind = "namedtuple" if is_tuple else "ordered" if is_ordered else "dict"
            pairs = [[_encode_constant(key), _encode(item)] for key, item in fields]
            return [kind, pairs, name] if name else [kind, pairs]


def _decode(encoded: Any) -> Tree:
    match encoded:
        case ["tensor" | "scalar" | "complex" as kind]:
            return Leaf(kind == "scalar", kind == "complex")
        case ["tensor" | "complex" as kind, list(axes)]:
            return Leaf(False, kind == "complex", tuple(map(int, axes)))
        case ["float", str(text)]:
            return Fixed(float(text))
        case ["fixed", None]:
            return Fixed(None)
        case ["fixed", value]:
            return Fixed(_decode_constant(value))
        case ["list" | "tuple" as kind, list(items), *rest] if rest in ([], ["exact"]):
            return Sequence(tuple(map(_decode, items)), kind == "list", bool(rest))
        case ["dict" | "ordered" | "namedtuple" as kind, list(fields), *name] if len(name) < 2:
            decoded = tuple((_decode_constant(key), _decode(item)) for key, item in fields)
            return Fields(decoded, kind == "namedtuple", kind == "ordered", "".join(name))
    raise ValueError("malformed conventions")


def _encode_constant(value: Any) -> Any:
    return ["enum", value.kind, value.name, value.value] if isinstance(value, EnumMember) else value


def _decode_constant(encoded: Any) -> Key:
    match encoded:
        case int() | str():
            return encoded
        case ["enum", str(kind), str(name), str(value)]:
            return EnumMember(kind, name, value)
    raise ValueError("malformed conventions")
