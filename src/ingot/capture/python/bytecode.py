"""Finds the instructions of a function that reach outside its frame, and what each one reaches.

A tracing hook learns which instruction runs next, but cannot see the operand stack. So the stack
is simulated here, once for each code object, with expressions that the hook can evaluate. Only
loads and calls are modelled. Any other instruction leaves unknown operands, which makes the
observer less precise but never wrong, so a new version of Python needs no new cases.
"""

import dis
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType
from typing import TypeAlias

REFLECTIVE = frozenset(
    {"getattr", "hasattr", "setattr", "delattr", "vars", "dir"}
    | {"__getattribute__", "__getattr__", "__setattr__", "__delattr__"}
)
"""The functions and methods that take an attribute's name as a run-time value."""

_WITHOUT_EFFECT = ("NOP", "RESUME", "EXTENDED_ARG", "KW_NAMES", "NOT_TAKEN")
_CALL = "PRECALL" if "PRECALL" in dis.opmap else "CALL"
"""The instruction that takes a call's arguments off the stack."""


@dataclass(frozen=True)
class ConstOperand:
    value: object


@dataclass(eq=False)
class NameOperand:
    name: str
    next_attr: str | None = None
    """If the code only takes one attribute of the value, that attribute's name."""
    is_called: bool = False
    is_resolved_call: bool = False
    """Whether the value's only use is as the callee of a `Reflection`."""


class Local(NameOperand):
    """A variable of the frame itself."""


class Free(NameOperand):
    """A variable of an enclosing function."""


class Global(NameOperand):
    """A global or a builtin."""


@dataclass(eq=False)
class Attribute(NameOperand):
    owner: "Operand" = None


@dataclass(frozen=True)
class Super:
    """The result of `super(*arguments)`."""

    arguments: tuple["Operand", ...]


Operand: TypeAlias = ConstOperand | NameOperand | Super | None
"""A value on the stack; None if it is unknown."""


@dataclass(frozen=True)
class AttributeStore:
    """An assignment to an attribute, or its deletion."""

    owner: Operand
    name: str


@dataclass(frozen=True)
class StoreGlobal:
    name: str


@dataclass(frozen=True)
class StoreFree:
    name: str


@dataclass(frozen=True)
class ImportFrom:
    module: str
    """With a leading dot for each level of a relative import."""
    name: str


@dataclass(frozen=True)
class Reflection:
    """A call of a function or method whose name is in `REFLECTIVE`."""

    callee: NameOperand
    arguments: tuple[Operand, ...]


@dataclass(frozen=True)
class Identity:
    """An `is` test, or a call of a function such as `id` that can serve as one."""

    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class MatchClass:
    """A class pattern, which reads attributes that the instruction does not name."""


@dataclass(frozen=True)
class LoopStep:
    """The start of a `for` loop, or the fetch of its next item."""

    is_start: bool


Access: TypeAlias = (
    NameOperand
    | AttributeStore
    | StoreGlobal
    | StoreFree
    | ImportFrom
    | Reflection
    | Identity
    | MatchClass
    | LoopStep
)


@functools.lru_cache(maxsize=1 << 12)
def accesses(code: CodeType) -> Mapping[int, Access]:
    """Maps offsets to accesses. Each also appears at its instruction's `EXTENDED_ARG` prefix."""
    simulator, found, prefix = _StackSimulator(code), {}, None
    for instruction in dis.get_instructions(code):
        if instruction.is_jump_target:
            simulator.stack.clear()
        if instruction.opname == "EXTENDED_ARG":
            prefix = instruction.offset if prefix is None else prefix
            continue
        if access := simulator.step(instruction):
            found[instruction.offset] = access
            if prefix is not None:
                found[prefix] = access
        prefix = None
    return found


def has_table_literal(code: CodeType) -> bool:
    """Whether the code builds a dict or a set that is not empty."""
    builders = ("BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_SET", "MAP_ADD", "SET_ADD", "SET_UPDATE")
    is_built = any(x.opname in builders and x.arg for x in dis.get_instructions(code))
    return is_built or any(isinstance(x, frozenset) for x in code.co_consts)


_NULL = ConstOperand("the NULL or self that CPython pushes beside a callee")


class _StackSimulator:
    def __init__(self, code: CodeType) -> None:
        self.stack: list[Operand] = []
        self._code, self._imported = code, ""
        self._super: Super | None = None
        """The result of the `super()` call under way."""

    def step(self, instruction: dis.Instruction) -> Access | None:
        opname, value, stack = instruction.opname, instruction.argval, self.stack
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        load: NameOperand
        if opname in _WITHOUT_EFFECT:
            return None
        if opname in ("LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL"):
            stack.append(_NULL if opname == "PUSH_NULL" else ConstOperand(value))
        elif opname.startswith("LOAD_FAST"):
            stack += map(Local, value if isinstance(value, tuple) else [value])
        elif opname == "LOAD_DEREF":
            is_free = value in self._code.co_freevars
            stack.append(load := Free(value) if is_free else Local(value))
            return load if is_free else None
        elif opname == "LOAD_GLOBAL":
            stack += [_NULL] * (effect - 1)
            stack.append(load := Global(value))
            return load
        elif opname in ("LOAD_ATTR", "LOAD_METHOD"):
            owner = self._pop()
            if isinstance(owner, NameOperand) and owner not in stack:
                owner.next_attr = value
            stack.append(load := Attribute(value, owner=owner))
            stack += [_NULL] * effect
            return load
        elif opname == "LOAD_SUPER_ATTR":
            parent = Super((self._pop(), self._pop())[::-1])
            stack[-1:] = [load := Attribute(value, owner=parent)]
            stack += [_NULL] * (effect + 2)
            return load
        elif opname == "COPY":
            stack.append(self._top(value)[0])
        elif opname == "SWAP":
            self._top(value)
            stack[-1], stack[-value] = stack[-value], stack[-1]
        else:
            access = self._other_access(opname, value)
            # Only the net effect is known, so also forget the operand that a result may replace.
            kept = max(len(stack) + min(effect, 0) - 1, 0)
            stack[kept:] = [None] * max(len(stack) + effect - kept, 0)
            if opname == "CALL" and self._super:
                stack[-1:], self._super = [self._super], None
            return access
        return None

    def _other_access(self, opname: str, value: object) -> Access | None:
        name = str(value)
        if opname in ("STORE_ATTR", "DELETE_ATTR"):
            return AttributeStore(self._top(1)[0], name)
        if opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            return StoreGlobal(name)
        if opname in ("STORE_DEREF", "DELETE_DEREF") and name in self._code.co_freevars:
            return StoreFree(name)
        if opname in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            return Global(name)
        if opname in ("LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"):
            return Free(name)
        if opname in ("GET_ITER", "FOR_ITER"):
            return LoopStep(is_start=opname == "GET_ITER")
        if opname == "IS_OP":
            return Identity(tuple(self._top(2)))
        if opname == "IMPORT_NAME":
            level = self._top(2)[0]
            dots = level.value if isinstance(level, ConstOperand) else 0
            self._imported = "." * (dots if isinstance(dots, int) else 0) + name
        if opname == "IMPORT_FROM":
            return ImportFrom(self._imported, name)
        if opname == _CALL and isinstance(value, int):
            first, second, *arguments = self._top(value + 2)
            callee = second if first is _NULL else first
            if isinstance(callee, NameOperand):
                callee.is_called = True
            if isinstance(callee, Global) and callee.name == "super":
                self._super = Super(tuple(arguments))
            if isinstance(callee, NameOperand) and callee.name in ("id", "hash", "is_", "is_not"):
                return Identity(tuple(arguments))
            if isinstance(callee, NameOperand) and callee.name in REFLECTIVE:
                callee.is_resolved_call = True
                return Reflection(callee, tuple(arguments))
        return MatchClass() if opname == "MATCH_CLASS" else None

    def _top(self, count: int) -> list[Operand]:
        self.stack[:0] = [None] * (count - len(self.stack))
        return self.stack[-count:]

    def _pop(self) -> Operand:
        top = self.stack.pop() if self.stack else None
        return None if top is _NULL else top
