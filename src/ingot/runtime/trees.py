"""Applies calling conventions: flattens arguments into inputs, and builds results from outputs."""

import functools
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, cast

import numpy as np

from ingot.errors import InputError
from ingot.ir.convention import (
    Convention,
    EnumMember,
    Fields,
    Fixed,
    Leaf,
    Sequence,
    Tree,
    storable,
    storable_key,
)

Restructure: TypeAlias = Callable[[list[Any]], Any]
"""Builds a result with the source's own classes from the leaves of the result tree."""


def leaves(tree: Tree) -> Iterator[Leaf | Fixed]:
    match tree:
        case Sequence(items):
            for item in items:
                yield from leaves(item)
        case Fields(fields):
            for _, item in fields:
                yield from leaves(item)
        case _:
            yield tree


def flatten_arguments(
    convention: Convention, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Binds a call's arguments, and returns the value for each input port."""
    names = [name for name, _ in convention.parameters]
    if len(args) > convention.positional:
        raise InputError(
            f"got {len(args)} positional arguments, but the model takes {_signature(convention)}"
        )
    given = dict(zip(names, args, strict=False))
    for name, value in kwargs.items():
        if name in given:
            raise InputError(f"argument '{name}' was given twice")
        if name not in names:
            raise InputError(f"unknown argument '{name}'; the model takes {_signature(convention)}")
        given[name] = value
    if convention.ordered:
        _check_order([x for x in kwargs if x in convention.ordered], convention.ordered, "keywords")
    flat: list[Any] = []
    for name, tree in convention.parameters:
        if name not in given:
            raise InputError(
                f"argument '{name}' is missing; the model takes {_signature(convention)}"
            )
        _flatten(tree, given[name], name, flat)
    return flat


def _signature(convention: Convention) -> str:
    parts = [
        f"{name}={tree.value!r}" if isinstance(tree, Fixed) else name
        for name, tree in convention.parameters
    ]
    if convention.positional < len(parts):
        parts.insert(convention.positional, "*")
    return f"({', '.join(parts)})"


def _flatten(tree: Tree, value: Any, path: str, flat: list[Any]) -> None:
    if isinstance(tree, Leaf):
        if tree.axes is not None:
            _check_strides(tree.axes, value, path)
        flat.append(value)
    elif isinstance(tree, Fixed):
        _check_fixed(tree, value, path)
    elif isinstance(tree, Sequence):
        kinds = (tuple, list)[tree.is_list] if tree.is_exact else tuple | list
        if not isinstance(value, kinds) or len(value) != len(tree.items):
            raise InputError(
                f"argument '{path}' is {_describe(value)}, "
                f"expected a {'list' if tree.is_list else 'tuple'} of {len(tree.items)}"
            )
        for index, item in enumerate(tree.items):
            _flatten(item, value[index], f"{path}[{index}]", flat)
    else:
        for (key, item), field in zip(tree.items, _fields(tree, value, path), strict=True):
            _flatten(item, field, f"{path}[{key!r}]", flat)


def _check_fixed(tree: Fixed, value: Any, path: str) -> None:
    plain = value.item() if isinstance(value, np.generic) else storable(value)
    # Like PyTorch, this tells 1 from 1.0 and True. Comparing reprs also makes two NaNs equal.
    if type(plain) is not type(tree.value) or repr(plain) != repr(tree.value):
        is_plain = plain is None or isinstance(plain, int | float | str | EnumMember)
        raise InputError(
            f"argument '{path}' is {repr(plain) if is_plain else _describe(value)}, but the model "
            f"was compiled with {tree.value!r}; compile it again for another value"
        )


def _fields(tree: Fields, value: Any, path: str) -> list[Any]:
    keys = [key for key, _ in tree.items]
    if isinstance(value, Mapping):
        own_keys = {storable_key(key): key for key in value}
        if own_keys.keys() != set(keys) or len(value) != len(keys):
            raise InputError(f"argument '{path}' has the keys {list(value)}, expected {keys}")
        if tree.is_ordered:
            _check_order(list(own_keys), keys, f"keys of '{path}'")
        return [value[own_keys[key]] for key in keys]
    if tree.is_tuple and type(value) is tuple and len(value) == len(keys):
        return list(value)
    if tree.kind and class_name(value) not in ("", tree.kind):
        raise InputError(
            f"argument '{path}' is a {class_name(value)}, but the model was compiled with a "
            f"{tree.kind}; compile it again for another class"
        )
    attributes = getattr(value, "__dict__", {}) if hasattr(value, "__dataclass_fields__") else {}
    if extra := [name for name in attributes.keys() - keys if is_data(attributes[name])]:
        raise InputError(f"argument '{path}' has '{min(extra)}', which the example did not have")
    if value is None or not all(isinstance(key, str) and hasattr(value, key) for key in keys):
        raise InputError(f"argument '{path}' is {_describe(value)}, expected the fields {keys}")
    return [getattr(value, str(key)) for key in keys]


def class_name(value: Any) -> str:
    """That of a dataclass or a named tuple, unless it is one that a loaded model returns."""
    is_record = hasattr(value, "__dataclass_fields__") or hasattr(value, "_fields")
    return type(value).__name__ if is_record and type(value).__module__ != __name__ else ""


def is_data(attribute: Any) -> bool:
    """Whether an attribute of a dataclass counts as a field, though it is not declared."""
    return isinstance(attribute, bool | int | float | str) or hasattr(attribute, "__dlpack__")


def _check_order(given: list[Any], expected: Iterable[Any], subject: str) -> None:
    if set(given) == set(expected) and given != list(expected):
        raise InputError(
            f"the model may depend on the order of the {subject}; give them as {list(expected)}"
        )


def _check_strides(axes: tuple[int, ...], value: Any, path: str) -> None:
    if getattr(value, "ndim", None) != len(axes):
        return  # The port reports that.
    is_array = isinstance(value, np.ndarray)
    if not (
        value.transpose(axes).flags.c_contiguous
        if is_array
        else value.permute(axes).is_contiguous()
    ):
        raise InputError(
            f"the model may depend on the strides of '{path}', as when it writes to its reshape; "
            f"give it the layout of the example: dense, with its axes in the order {list(axes)}"
        )


def _describe(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return f"of type {type(value).__name__}"


def result_builder(tree: Tree, restructure: Restructure | None) -> Callable[[tuple[Any, ...]], Any]:
    """Returns a function from the outputs of a run to the result that the caller sees."""
    all_leaves = list(leaves(tree))
    if restructure is not None:
        if all(leaf == Leaf() for leaf in all_leaves):
            return lambda outputs: restructure(list(outputs))
        builders = [_builder(leaf) for leaf in all_leaves]

        def restructured(outputs: tuple[Any, ...]) -> Any:
            remaining = iter(outputs)
            return restructure([build(remaining) for build in builders])

        return restructured
    if isinstance(tree, Sequence) and all(item == Leaf() for item in tree.items):
        return list if tree.is_list else tuple
    build = _builder(tree)
    return lambda outputs: build(iter(outputs))


def outline(tree: Tree) -> Tree:
    """Returns the tree with only its containers: every leaf becomes a plain `Leaf`."""
    if isinstance(tree, Sequence):
        return Sequence(tuple(map(outline, tree.items)), tree.is_list)
    if isinstance(tree, Fields):
        return Fields(tuple((key, outline(item)) for key, item in tree.items), tree.is_tuple)
    return Leaf()


def _builder(tree: Tree) -> Callable[[Iterator[Any]], Any]:
    if isinstance(tree, Leaf):
        return (lambda outputs: next(outputs).item()) if tree.scalar else next
    if isinstance(tree, Fixed):
        return lambda _: tree.value
    make: Callable[[list[Any]], Any]
    if isinstance(tree, Sequence):
        parts = [_builder(item) for item in tree.items]
        make = list if tree.is_list else tuple
    else:
        parts = [_builder(item) for _, item in tree.items]
        make = _fields_maker(tree)
    return lambda outputs: make([part(outputs) for part in parts])


def _fields_maker(tree: Fields) -> Callable[[list[Any]], Any]:
    keys = [key for key, _ in tree.items]
    if tree.is_tuple:
        make: Callable[[list[Any]], Any] = _result_class(tuple(map(str, keys)))._make
        return make
    return lambda values: dict(zip(keys, values, strict=True))


@functools.cache
def _result_class(fields: tuple[str, ...]) -> Any:
    made: Any = cast(Any, namedtuple)("Result", fields, rename=True)
    # Pickle cannot find this class by its name, and a worker must be able to send results back.
    made.__reduce__ = lambda self: (_named_result, (fields, tuple(self)))
    return made


def _named_result(fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _result_class(fields)._make(values)
