"""Implements `ingot.Library`: registers operators and classes with PyTorch and the compiler."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ingot import torch_compat
from ingot.artifacts.operators.operator_list import listed_name
from ingot.custom_ops.c_unit import TranslationUnit
from ingot.custom_ops.classes import ClassDefinition, Object
from ingot.custom_ops.definitions import (
    CLASSES,
    NAMESPACES,
    NATIVES,
    SITES,
    DefinitionSite,
    OperatorSpec,
    defined_twice,
)
from ingot.custom_ops.expressions import Expression
from ingot.custom_ops.functions import CFunction
from ingot.custom_ops.kernels import CudaFunction, GpuKernel
from ingot.custom_ops.registration import Decomposed, by_device, register
from ingot.custom_ops.results import ResultAllocator
from ingot.custom_ops.signature import AcceptedDtypes, CSignature, written_arguments
from ingot.errors import IngotError
from ingot.lower.diagnostics import first_line
from ingot.lower.lowering import OpOverload
from ingot.lower.policy import names
from ingot.lower.policy.user import IMPLEMENTED, Implementation, user_rule

_WORD = r"[A-Za-z_]\w*"
_HEAD = re.compile(rf"\s*(?:({_WORD})::)?({_WORD})(?:\.({_WORD}))?\s*(\(.*)", re.ASCII | re.DOTALL)
_PYTORCH_NAMESPACES = ("aten", "prim", "prims", "higher_order", "quantized", "profiler")
_CLASS_FUNCTIONS = ("create", "destroy", "get_state", "set_state")


class Namespace:
    def __init__(
        self, name: str, sources: Sequence[str | os.PathLike[str]], code: str, site: DefinitionSite
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise IngotError(
                f"the namespace is {name!r}; use ASCII letters, digits and underscores"
            )
        if name in _PYTORCH_NAMESPACES:
            raise IngotError(f"the namespace '{name}' is PyTorch's; choose one of your own")
        if name in NAMESPACES:
            raise defined_twice(f"the namespace '{name}'", NAMESPACES[name], site)
        folder = Path(site.file).parent if Path(site.file).is_file() else Path()
        paths = [folder / source for source in sources]
        self.name = name
        self._unit = TranslationUnit(name, [x for x in paths if x.suffix != ".cu"], code, site)
        self._cuda = TranslationUnit(name, [x for x in paths if x.suffix == ".cu"], "", site)
        self._classes: dict[str, Any] = {}
        self._type_names: dict[str, str] = {}
        """PyTorch's qualified name for each class."""
        NAMESPACES[name] = site

    def define(self, text: str, spec: OperatorSpec) -> OpOverload:
        name, overload, rest = self._split(text, "name(Tensor x, float y) -> Tensor")
        owner, method = (self._classes[name], overload) if name in self._classes else (None, "")
        if owner:
            if not method or method.startswith("_") or method in owner._kind.argument_names:
                raise IngotError(f"{text!r} needs a method's name that the class does not use")
            comma = "" if rest[1:].lstrip().startswith(")") else ", "
            name, overload = f"{name}_{method}", ""
            rest = f"({owner.__name__} self{comma}{rest[1:]}"
        full = f"{self.name}::{name}.{overload}" if overload else f"{self.name}::{name}"
        self._require_new(full, spec.site)
        with _defining(full):
            typed = re.findall(r"[(,]\s*(\w+)\??\s+(\w+)", rest)
            classes = {x: self._classes[kind] for kind, x in typed if kind in self._classes}
            rest = self._for_pytorch(rest)
            schema = torch_compat.parse_schema(full + rest)
            if written_arguments(schema) and (spec.backward or spec.decomposition):
                raise IngotError("it writes to a tensor, so it has no backward or decomposition")
            if classes and spec.decomposition:  # A rule would be given only the object's address.
                raise IngotError(
                    "it takes an object, so it has no decomposition; use `c`, or a plain function"
                )
            native = self._native(full, schema, classes, spec)
            composite = Decomposed(schema, spec.decomposition) if spec.decomposition else None
            kernel = self._cuda_function(full, schema, classes, spec)
            expression = native if isinstance(native, Expression) else None
            on_cpu, on_gpu = native or composite, kernel or expression or composite
            for_tracing = native or kernel or composite
            assert for_tracing is not None
            run = by_device(full, on_cpu.run if on_cpu else None, on_gpu.run if on_gpu else None)
            backward = spec.backward or (composite.backward if composite else None)
            operator = register(full, rest, run, for_tracing.fake, backward)
            self._record(operator, native, spec)
        if owner:
            setattr(owner, method, _method(operator))
            torch_compat.register_method(owner, method)
        return operator

    def implement(self, given: Any, spec: OperatorSpec) -> None:
        name = names.canonical(given)
        operator, *others = names.overloads(name)
        if others:
            every = ", ".join(map(str, (operator, *others)))
            raise IngotError(f"{name} has several overloads; implement one of {every}")
        if operator.namespace in _PYTORCH_NAMESPACES:
            raise IngotError(
                f"{operator} is PyTorch's; define an operator of your own, and put it in its place "
                "with ingot.decomposition"
            )
        if operator in SITES:
            raise defined_twice(str(operator), SITES[operator], spec.site)
        with _defining(_full_name(operator)):
            schema = torch_compat.schema_of(operator)
            native = self._native(_full_name(operator), schema, {}, spec)
            self._record(operator, native, spec)

    def define_class(
        self, text: str, struct: str, dtypes: Any, is_constant: bool, site: DefinitionSite
    ) -> Any:
        name, overload, rest = self._split(text, "Name(int size)")
        full = f"{self.name}::{name}"
        if full in CLASSES:
            raise defined_twice(f"the class {full}", CLASSES[full]._kind.site, site)
        with _defining(full):
            schema = torch_compat.parse_schema(f"{full}{rest} -> ()")
            signature = CSignature.of(schema, {})
            if overload or signature.mutates or any(x.name[0] == "_" for x in signature.arguments):
                raise IngotError("give its name, and plain arguments without a leading underscore")
            accepted = AcceptedDtypes(dtypes, signature)
            self._unit.require(*(f"{struct}_{x}" for x in _CLASS_FUNCTIONS))
        symbols = self._unit.add_class(full, struct, signature.arguments, is_constant, site)
        record, constructor = (functools.partial(self._unit.export, full, x) for x in symbols)
        kind = ClassDefinition(
            full, struct, site, schema, signature, accepted, is_constant, record, constructor
        )
        members = {"_kind": kind, "__module__": f"ingot_classes.{self.name}"}
        made = self._classes[name] = CLASSES[full] = type(Object)(name, (Object,), members)  # type: ignore[misc]
        self._type_names[name] = torch_compat.register_class(made, kind.argument_names)
        return made

    def _split(self, text: str, example: str) -> tuple[str, str, str]:
        if not isinstance(text, str) or not (parts := _HEAD.fullmatch(text)):
            raise IngotError(f"{text!r} is no schema; write one such as '{example}'")
        if parts[1] not in (None, self.name):
            raise IngotError(f"{text!r} is not in this library's namespace, '{self.name}'")
        return parts[2], parts[3] or "", parts[4]

    def _for_pytorch(self, text: str) -> str:
        """Qualifies class names, and makes `int` results `SymInt`, so that traces keep them."""
        arguments, arrow, results = text.rpartition("->")
        for name, full in self._type_names.items():
            arguments = re.sub(rf"(?<=[(,])\s*{name}(?=\??\s)", f" {full}", arguments)
        return arguments + arrow + re.sub(r"\bint\b(?!\[)", "SymInt", results)

    def _require_new(self, full: str, site: DefinitionSite) -> None:
        packet = full.partition("::")[2].partition(".")[0]
        for operator in torch_compat.overloads(self.name, packet):
            if _full_name(operator) == full and operator in SITES:
                raise defined_twice(f"the operator {full}", SITES[operator], site)
            if _full_name(operator) == full:
                raise IngotError(f"the operator {full} exists already; use `implement` for it")

    def _native(
        self, name: str, schema: Any, classes: dict[str, Any], spec: OperatorSpec
    ) -> CFunction | Expression | None:
        if spec.c is None and spec.expression is None:
            return None
        signature = CSignature.of(schema, classes)
        if spec.expression is not None:
            return Expression(name, signature, spec)
        assert spec.c is not None
        self._unit.require(spec.c)
        results = ResultAllocator(name, signature, spec)
        symbol = self._unit.add_function(spec.c, signature.arguments + signature.results, spec.site)
        export = functools.partial(self._unit.export, name, symbol)
        return CFunction(name, signature, export, results)

    def _cuda_function(
        self, name: str, schema: Any, classes: dict[str, Any], spec: OperatorSpec
    ) -> CudaFunction | None:
        if spec.cuda is None:
            return None
        self._cuda.require(spec.cuda, language="CUDA")
        signature = CSignature.of(schema, classes)
        results = ResultAllocator(name, signature, spec)
        kernel = GpuKernel(name, spec.cuda, signature, self._cuda.own_text, spec.site)
        return CudaFunction(kernel, results, spec.grid)

    def _record(
        self, operator: OpOverload, native: CFunction | Expression | None, spec: OperatorSpec
    ) -> None:
        function = spec.decomposition
        rule = user_rule(operator, function, "custom", str(spec.site)) if function else None
        SITES[operator] = spec.site
        if native:
            NATIVES[operator] = native
        if isinstance(native, CFunction) and native.is_ordered:
            torch_compat.keep_in_order(operator)
        lowering = native.lower if native else None
        IMPLEMENTED[operator] = Implementation(lowering, rule, has_cuda=spec.cuda is not None)


@contextlib.contextmanager
def _defining(name: str) -> Iterator[None]:
    try:
        yield
    except (IngotError, RuntimeError, ValueError) as error:
        cause = str(error) if isinstance(error, IngotError) else first_line(error).rstrip(":")
        raise IngotError(f"cannot define {name}: {cause}") from None


def _full_name(operator: OpOverload) -> str:
    return listed_name(str(operator))


def _method(operator: OpOverload) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return operator(self, *args, **kwargs)

    method.__doc__ = torch_compat.schema(operator)
    return method
