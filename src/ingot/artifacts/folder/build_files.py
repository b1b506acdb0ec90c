"""Fills in the Makefile and the CMake file, which rebuild a folder as Ingot built it."""

from collections.abc import Iterator, Mapping, Sequence

from ingot.toolchain.compiler import Compiler, zig_arguments
from ingot.toolchain.groups import FlagGroup, groups_of
from ingot.toolchain.sources import EXPORTS
from ingot.toolchain.targets import TARGETS


def build_settings(name: str, sources: Mapping[str, bytes], compiler: Compiler) -> dict[str, str]:
    """Returns the values of the templates' placeholders."""
    target = compiler.target
    # CMake chooses its own compiler, so it gets the flags that were not translated for zig.
    cmake_target = TARGETS[target.name]
    made = [target.library_file(name), target.archive_file(name)]
    example = {"wasi": None, "none": "example.o"}.get(target.system, "example")
    return {
        "TOOLS": _make_tools(compiler),
        "COMPILE_FLAGS": " ".join(compiler.flags),
        "ARCH_FLAGS": " ".join(target.variants[0].flags),
        "PRODUCTS": " ".join(filter(None, [*made, example])),
        "MAKE_OBJECTS": "\n".join(map(_make_objects, groups_of(sources, target))),
        "MAKE_PRODUCTS": "\n".join(_make_products(name, compiler)),
        "CMAKE_ARCH_FLAGS": " ".join(cmake_target.variants[0].flags),
        "CMAKE_OBJECTS": "".join(_cmake_objects(name, groups_of(sources, cmake_target))),
        "IS_HOSTED": "ON" if target.is_hosted else "OFF",
    }


def _make_tools(compiler: Compiler) -> str:
    """The Makefile's defaults for CC and AR, where the system's own will not do."""
    target = compiler.target
    if compiler.is_zig_extra:
        zig = " ".join(["$(ZIG)", *zig_arguments(target)])
        return f"ZIG = zig\nifeq ($(origin CC),default)\nCC = {zig}\nAR = $(ZIG) ar\nendif\n"
    if target.is_this_machine:
        return ""
    return f"ifeq ($(origin CC),default)\n$(error set CC to a compiler for {target.name})\nendif\n"


def _make_objects(group: FlagGroup) -> str:
    flags = "$(ARCH_FLAGS)" if group.name == "kernels" else " ".join(group.flags)
    variable = group.name.upper()
    return (
        f"{variable} = {' '.join(f'obj/{group.object(file)}' for file in group.files)}\n"
        f"OBJECTS += $({variable})\n"
        f"$({variable}): obj/%{group.suffix}: src/%.c $(wildcard src/*.h)\n"
        f"\t@mkdir -p obj\n\t$(CC) $(MODEL_FLAGS) {flags} $(CFLAGS) -c $< -o $@\n"
    )


def _make_products(name: str, compiler: Compiler) -> Iterator[str]:
    target, libraries = compiler.target, " ".join(compiler.target.system_libraries)
    if library := target.library_file(name):
        flags = " ".join(compiler.link_flags(name, strip=True))
        inputs = f"$(OBJECTS) src/{EXPORTS}" if target.system == "windows" else "$(OBJECTS)"
        yield f"{library}: {inputs}\n\t$(CC) {flags} $(LDFLAGS) $^ {libraries} -o $@\n"
    if archive := target.archive_file(name):
        yield f"{archive}: $(OBJECTS)\n\trm -f $@\n\t$(AR) rcs $@ $^\n"
    if library and archive:
        command = f"$(CC) -O2 $(CFLAGS) $(LDFLAGS) example.c {archive} {libraries} -o $@"
        yield f"example: example.c {name}.h {archive}\n\t{command}\n"
    elif archive:
        command = "$(CC) $(MODEL_FLAGS) $(ARCH_FLAGS) $(CFLAGS) -c $< -o $@"
        yield f"example.o: example.c {name}.h\n\t{command}\n"


def _cmake_objects(name: str, groups: Sequence[FlagGroup]) -> Iterator[str]:
    for group in groups:
        flags = "${arch_flags}" if group.name == "kernels" else " ".join(group.flags)
        objects = f"{name}_{group.name}"
        yield f"add_library({objects} OBJECT {' '.join(f'src/{x}' for x in group.files)})\n"
        yield f"target_compile_options({objects} PRIVATE ${{flags}} {flags})\n"
        yield f"list(APPEND objects $<TARGET_OBJECTS:{objects}>)\n"
