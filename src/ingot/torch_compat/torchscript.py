"""TorchScript's graphs and modules as plain data."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.jit._recursive import wrap_cpp_module
from torch.utils import _pytree as pytree

from ingot.torch_compat.tracers import Symbolic

_MARKED_LINE = re.compile(r"^(.*)\n *~+ <--- HERE", re.M)

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


@dataclass(frozen=True)
class ScriptNode:
    """A node of a TorchScript graph. Values are identified by their unique numbers."""

    kind: str
    """As in `aten::add` or `prim::If`."""
    operator: OpOverload | None
    attribute: Any
    """A constant's value, an attribute's name, a named tuple's fields, or the types tested for."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    blocks: tuple["Block", ...]
    source: str
    """The line that it was compiled from, if that is known."""


@dataclass(frozen=True)
class Block:
    inputs: tuple[int, ...]
    nodes: tuple[ScriptNode, ...]
    outputs: tuple[int, ...]

    def walk(self) -> Iterator[ScriptNode]:
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()


def graph_of(function: Any) -> Block:
    """The graph of a scripted function or method, with all its calls inlined."""
    return _block(function.inlined_graph)


def _block(block: Any) -> Block:
    nodes = tuple(map(_node, block.nodes()))
    return Block(_numbers(block.inputs()), nodes, _numbers(block.outputs()))


def _numbers(values: Any) -> tuple[int, ...]:
    return tuple(value.unique() for value in values)


def _node(node: Any) -> ScriptNode:
    attribute = node.s("name") if node.hasAttribute("name") else None
    if node.kind() == "prim::Constant" and attribute is None:
        attribute = node.output().toIValue()
    elif node.kind() == "prim::isinstance":
        attribute = str(node).partition("[types=[")[2].rpartition("]](")[0]
    elif node.kind() == "prim::TupleConstruct":
        attribute = _field_names(str(node).partition(" : ")[2].partition(" = ")[0])
    inputs, outputs = _numbers(node.inputs()), _numbers(node.outputs())
    blocks = tuple(map(_block, node.blocks()))
    marked = _MARKED_LINE.search(node.sourceRange())
    source = marked[1].strip() if marked else ""
    return ScriptNode(
        node.kind(), _operator(node.schema()), attribute, inputs, outputs, blocks, source
    )


def _field_names(text: str) -> tuple[str, ...]:
    """Parses a type such as `NamedTuple(a : Tensor, b : int)`. No API gives the names."""
    if not text.startswith("NamedTuple("):
        return ()
    depth, outermost = 0, ""
    for character in text:
        depth += (character in "([") - (character in ")]")
        if depth == 1:
            outermost += character
    return tuple(part.split(" : ")[0].strip("( ") for part in outermost.split(",") if part)


@functools.cache
def _operator(schema: str) -> OpOverload | None:
    namespace, _, name = schema.partition("(")[0].partition("::")
    packet, _, overload = name.partition(".")
    found = getattr(getattr(torch.ops, namespace), packet, None) if name else None
    operator = getattr(found, overload or "default", None)
    return operator if isinstance(operator, OpOverload) else None


def is_script(value: object) -> bool:
    return isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch.ScriptMethod)


def taking_symbols() -> contextlib.AbstractContextManager[Any]:
    """Runs a scripted function's Python if it is given a symbolic number, as export always does.

    TorchScript would fix the number, or fail if that is from data. All versions.
    """
    original = torch.jit.ScriptFunction.__call__

    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_symbols = any(isinstance(x, Symbolic) for x in pytree.tree_leaves((args, kwargs)))
        if has_symbols and (python := getattr(script, "_torchdynamo_inline", None)):
            return python(*args, **kwargs)
        return original(script, *args, **kwargs)

    return mock.patch.object(torch.jit.ScriptFunction, "__call__", call)


def class_name(value: Any) -> str:
    """The C++ class of a `ScriptObject`, without its namespace."""
    return str(value._type().name())


def module_of(method: Any) -> Any:
    """The module that a method belongs to. It shares its attributes with the user's."""
    return wrap_cpp_module(method.owner)  # type: ignore[no-untyped-call]


def identity_of(module: Any) -> Any:
    """A key that is equal for all wrappers of one module."""
    return module._c


def methods_of(module: Any) -> dict[str, Any]:
    return {name: module._c._get_method(name) for name in module._c._method_names()}


def attributes_of(module: Any) -> dict[str, Any]:
    """A module's own attributes. Lists are copies, and submodules are left out."""
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return {name: x for name, x in found if not isinstance(x, torch._C.ScriptModule)}


def are_one_object(*attributes: tuple[Any, str]) -> bool:
    """Compares two attributes, each a module and a name. Python only gets copies of containers."""
    graph, values = torch._C.Graph(), []
    for module, name in attributes:
        (owner := graph.addInput("")).setType(module._c._type())
        read = graph.insertNode(graph.create("prim::GetAttr", [owner], 1))
        values.append(read.s_("name", name).output().setType(torch._C.AnyType.get()))
    is_same = graph.insertNode(graph.create("aten::__is__", values, 1)).output()
    graph.registerOutput(is_same.setType(torch._C.BoolType.get()))
    return bool(torch._C._jit_interpret_graph(graph, tuple(x._c for x, _ in attributes)))  # type: ignore[attr-defined]


def children_of(module: Any) -> dict[str, Any]:
    """Unlike `named_children`, this lists a module under each of its names."""
    return dict(module._modules.items())


def has_hooks(script: Any) -> bool:
    return isinstance(script, torch.nn.Module) and any(getattr(script, x) for x in _HOOK_TABLES)


def copy_hooks(script: Any, module: torch.nn.Module, translate: Callable[[Any], Any]) -> None:
    """Gives a module the hooks that run around a script when Python calls it."""
    for name in _HOOK_TABLES:
        for key, hook in getattr(script, name).items():
            is_scripted = isinstance(hook, torch.jit.ScriptFunction)
            getattr(module, name)[key] = translate(hook) if is_scripted else hook
        getattr(module, f"{name}_with_kwargs").update(getattr(script, f"{name}_with_kwargs"))
