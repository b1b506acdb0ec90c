"""Fills in a folder's Fortran module. Its constants and interfaces are read from the C header."""

import hashlib
import re
import textwrap
from collections.abc import Iterable, Iterator

_LONGEST_NAME, _MOST_AXES, _COMMENT_WIDTH = 63, 15, 100

_ARRAY_TYPES = {
    "bool": ("logical(c_bool)", "BOOL"),
    **{f"int{n}": (f"integer(c_int{n}_t)", f"INT{n}") for n in (8, 16, 32, 64)},
    "float32": ("real(c_float)", "FLOAT32"),
    "float64": ("real(c_double)", "FLOAT64"),
    "complex64": ("complex(c_float_complex)", "FLOAT32"),
    "complex128": ("complex(c_double_complex)", "FLOAT64"),
}

_PARAMETERS = {
    r"int \(\*\w+\)|ingot_parallel_for \*|ingot_task \*": "type(c_funptr), value :: {}",
    r"const char \*": "character(kind=c_char), intent(in) :: {}(*)",
    r"(const )?ingot_tensor \*": "type(ingot_tensor) :: {}(*)",
    r"ingot_error \*": "type(c_error) :: {}",
    r"(const )?void \*saved": "integer(c_int8_t) :: {}(*)",
    r"[\w()]+ \*\*": "type(c_ptr) :: {}",
    r"int \*": "integer(c_int) :: {}",
    r"size_t \*": "integer(c_size_t) :: {}",
    r"(const )?(void|IG_PUBLIC\(\w+\)) \*": "type(c_ptr), value :: {}",
    r"int ": "integer(c_int), value :: {}",
    r"size_t ": "integer(c_size_t), value :: {}",
    r"uint64_t ": "integer(c_int64_t), value :: {}",
}
"""The declaration of a parameter, by how it starts in C. The first match wins."""

_RESULTS = {
    "int": "integer(c_int)",
    "ingot_status": "integer(c_int)",
    "size_t": "integer(c_size_t)",
    "ingot_entry": "type(c_entry)",
    "ingot_port": "type(c_port)",
}


def module_name(name: str) -> str:
    """Not the build's own name, which a program that uses the module could not give a variable."""
    room = _LONGEST_NAME - len("_module")
    if len(name) > room:
        name = f"{name[: room - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return f"{name}_module"


def fortran_settings(name: str, summary: Iterable[str], interface: str) -> dict[str, str]:
    """Returns the values of the template's placeholders. `interface` has the types in it."""
    code = re.sub(r"/\*.*?\*/", "", interface, flags=re.DOTALL)
    arrays = [(kind, rank) for kind in _ARRAY_TYPES for rank in range(_MOST_AXES + 1)]
    return {
        "MODULE": module_name(name),
        "SUMMARY": "\n".join(_comment(summary)),
        "CONSTANTS": "\n".join(_constants(code)),
        "INTERFACES": "\n".join(_interfaces(name, code)),
        "ARRAY_NAMES": "\n".join(f"    module procedure {kind}_{rank}d" for kind, rank in arrays),
        "ARRAY_FUNCTIONS": "\n".join(_array_function(*each) for each in arrays),
    }


def _comment(lines: Iterable[str]) -> Iterator[str]:
    """Short lines of ASCII. The space after the mark keeps any from being a directive."""
    for line in lines:
        plain = line.encode("ascii", "replace").decode()
        for part in textwrap.wrap(plain, _COMMENT_WIDTH, subsequent_indent="    ") or [""]:
            yield f"! {part}".rstrip()


def _constants(code: str) -> Iterator[str]:
    values = re.findall(r"#define (INGOT_\w+) (\d+)", code)
    for members in re.findall(r"enum \{(.*?)\}", code, re.DOTALL):
        values += [(member, at) for at, member in enumerate(re.findall(r"\w+", members))]
    return (f"  integer, parameter, public :: {member} = {value}" for member, value in values)


def _interfaces(name: str, code: str) -> Iterator[str]:
    for result, function, listed in re.findall(r"(\w+) IG_PUBLIC\((\w+)\)\(([^;]*)\);", code):
        parameters = dict(_parameter(x.strip()) for x in listed.split(",") if x != "void")
        kind = "subroutine" if result == "void" else "function"
        own = "c_entry_at" if function == "entry" else f"c_{function}"  # c_entry is a type.
        yield f"    {kind} {own}({', '.join(parameters)}) &"
        yield f'        bind(c, name="{name}_{function}")'
        yield "      import"
        yield from (f"      {declaration}" for declaration in parameters.values())
        if result != "void":
            yield f"      {_RESULTS[result]} :: {own}"
        yield f"    end {kind}"


def _parameter(text: str) -> tuple[str, str]:
    """Returns the name and the Fortran declaration of a parameter in C."""
    name = re.findall(r"\w+", text.partition(")(")[0])[-1]
    form = next(form for start, form in _PARAMETERS.items() if re.match(start, text))
    return name, form.format(name)


def _array_function(kind: str, rank: int) -> str:
    """Fortran 2008 has no assumed rank. A pointer makes the compiler refuse a temporary copy."""
    declared, dtype = _ARRAY_TYPES[kind]
    axes = f"({','.join(':' * rank)})" if rank else ""
    parts = "2, " if kind.startswith("complex") else ""
    extents = f"[integer(c_int64_t) :: {parts}shape(x, c_int64_t)]"
    lines = [
        f"{declared}, pointer, intent(in) :: x{axes}",
        "tensor%rank = IS_NULL",
        "if (.not. associated(x)) return",
        f"tensor = ingot_memory(c_null_ptr, INGOT_{dtype}, {extents})",
    ]
    if rank:
        lines += ["if (size(x, kind=c_int64_t) == 0) return"]
        lines += ["if (.not. is_contiguous(x)) tensor%rank = HAS_GAPS"]
    lines += ["if (tensor%rank >= 0) tensor%data = c_loc(x)"]
    body = "".join(f"    {line}\n" for line in lines)
    return f"  type(ingot_tensor) function {kind}_{rank}d(x) result(tensor)\n{body}  end function\n"
