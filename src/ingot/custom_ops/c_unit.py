"""A library's C as one translation unit: declarations, the user's files, and call wrappers.

The user's functions are declared static beforehand. So the compiler checks them against their
schemas, and two models that use one library still link into one program.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ingot.backends.c import syntax
from ingot.custom_ops.definitions import DefinitionSite
from ingot.custom_ops.signature import Slot
from ingot.errors import FormatError, IngotError
from ingot.ir.custom import Export

_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.MULTILINE)
_DECLARE = "static __attribute__((unused))"


class TranslationUnit:
    def __init__(
        self, namespace: str, paths: Sequence[Path], code: str, site: DefinitionSite
    ) -> None:
        self._namespace, self._included_once = namespace, set[Path]()
        self.own_text = "".join(part for path in paths for part in self._inlined(path, ()))
        if code:
            self.own_text += f'#line 1 "the code of {namespace}"\n{code}\n'
        self._declarations: list[str] = []
        self._wrappers: list[str] = []
        self._site = site

    def _inlined(self, path: Path, parents: tuple[Path, ...]) -> Iterator[str]:
        """Yields a file with its local headers inlined, so their names cannot shadow Ingot's."""
        try:
            path = path.resolve()
            text = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise FormatError(f"cannot read {path}: {error.strerror}") from None
        if path in parents or path in self._included_once:
            return
        if _ONCE.search(text):
            self._included_once.add(path)
        yield DefinitionSite(path.name, 1).directive
        for number, line in enumerate(_ONCE.sub("", text).split("\n"), 1):
            included = _INCLUDE.match(line)
            if included and (path.parent / included[1]).is_file():
                yield from self._inlined(path.parent / included[1], (*parents, path))
                yield DefinitionSite(path.name, number).directive + line[included.end() :] + "\n"
            else:
                yield line + "\n"

    def require(self, *functions: str, language: str = "C") -> None:
        for name in functions:
            if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise IngotError(
                    f"{language.lower()} is {name!r}; give the name of a {language} function"
                )
            # A macro that pastes tokens could make any name.
            if "##" not in self.own_text and not re.search(rf"\b{name}\b", self.own_text):
                raise IngotError(
                    f"there is no {language} function {name} in the sources of the library at "
                    f"{self._site}"
                )

    def add_function(self, function: str, slots: Sequence[Slot], site: DefinitionSite) -> str:
        """Declares a function, and returns the symbol of the `ig_function` that wraps it."""
        types, values = _c_parameters(slots)
        self._declare(site, f"int {function}({', '.join([*types, 'ingot_error *'])})")
        return self._add_wrapper(function, values, site)

    def add_class(
        self, name: str, struct: str, slots: Sequence[Slot], is_constant: bool, site: DefinitionSite
    ) -> tuple[str, str]:
        """Declares a class, and returns the symbols of its `ig_class` and its constructor."""
        types, values = _c_parameters(slots)
        kind, symbol = f"struct {struct}", self._symbol(struct)
        types += [f"{kind} **", "ingot_error *"]
        self._declarations.append(f"{site.directive}{kind};\n")
        self._declare(site, f"int {struct}_create({', '.join(types)})")
        self._declare(site, f"void {struct}_destroy({kind} *)")
        self._declare(site, f"size_t {struct}_get_state(const {kind} *, void *, size_t)")
        self._declare(
            site, f"int {struct}_set_state(const void *, size_t, {kind} **, ingot_error *)"
        )
        record = _CLASS.format(
            struct=struct, symbol=symbol, name=syntax.string(name), is_constant=int(is_constant)
        )
        self._wrappers.append(site.directive + record)
        values.append(f"arguments[{len(slots)}].items")
        return symbol, self._add_wrapper(f"{struct}_create", values, site)

    def _declare(self, site: DefinitionSite, prototype: str) -> None:
        self._declarations.append(f"{site.directive}{_DECLARE} {prototype};\n")

    def _add_wrapper(self, function: str, arguments: Sequence[str], site: DefinitionSite) -> str:
        symbol = self._symbol(function)
        head = f"int IG_LINK_NAME({symbol})(const ig_argument *arguments, ingot_error *error)"
        call = f"return {function}({', '.join([*arguments, 'error'])});"
        self._wrappers.append(site.directive + syntax.function(head, ["(void)arguments;", call]))
        return symbol

    def _symbol(self, name: str) -> str:
        return f"custom{len(self._wrappers)}_{self._namespace}_{name}"

    def export(self, name: str, symbol: str) -> Export:
        heading = f"/* The library '{self._namespace}', gathered by Ingot. */\n"
        heading += '#include "custom.h"\n#include "ingot.h"\n'
        text = "".join([heading, *self._declarations, self.own_text, *self._wrappers])
        return Export(name, symbol, f"custom_{self._namespace}.c", text)


def _c_parameters(slots: Sequence[Slot]) -> tuple[list[str], list[str]]:
    """Returns the C types of a function's parameters, and the expressions that a wrapper passes."""
    pairs = [x for at, slot in enumerate(slots) for x in slot.c_parameters(f"arguments[{at}]")]
    return [c_type for c_type, _ in pairs], [value for _, value in pairs]


_CLASS = """\
static void ig_{symbol}_destroy(void *object) {{ {struct}_destroy(object); }}
static size_t ig_{symbol}_get(const void *object, void *bytes, size_t capacity) {{
  return {struct}_get_state(object, bytes, capacity);
}}
static int ig_{symbol}_set(const void *bytes, size_t size, void **object, ingot_error *error) {{
  struct {struct} *made = NULL;
  int status = {struct}_set_state(bytes, size, &made, error);
  *object = made;
  return status;
}}
const ig_class IG_LINK_NAME({symbol}) = {{
  {name}, ig_{symbol}_destroy, ig_{symbol}_get, ig_{symbol}_set, {is_constant}}};
"""
