"""Imports run one way, and the compiler's back end knows nothing of PyTorch."""

import ast
import graphlib
from pathlib import Path

import ingot

SOURCE = Path(ingot.__file__).parent
MODULES = {
    ".".join(("ingot", *path.relative_to(SOURCE).with_suffix("").parts)): path
    for path in SOURCE.rglob("*.py")
}


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part(name):
    """The package or module directly under `ingot` that a name belongs to."""
    return name.split(".")[1] if name.startswith("ingot.") else None


def test_the_parts_import_each_other_without_cycles():
    parts = {part(module) for module in MODULES}
    needs = {name: set() for name in parts}
    for module in MODULES:
        needs[part(module)].update({*map(part, imports(module))} & parts - {part(module)})
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("ir") < order.index("passes") < order.index("pipeline") < order.index("cli")
    assert needs["ir"] == set()


def test_the_back_end_never_imports_torch():
    back_end = {"ir", "passes", "codegen", "gpu", "packing", "pipeline", "toolchain", "runtime"}
    checked = [module for module in MODULES if part(module) in back_end]
    assert len(checked) > 40
    for module in checked:
        for name in imports(module):
            assert name.split(".")[0] != "torch", module
            assert part(name) in {None, "errors", *back_end}, module


def test_one_module_imports_private_parts_of_torch():
    def is_private(name):
        return name.startswith("torch.") and "._" in name

    guilty = {module for module in MODULES if any(map(is_private, imports(module)))}
    assert {module.rpartition(".")[0] for module in guilty} == {"ingot.frontend.torch_private"}


def test_importing_a_module_needs_nothing_that_windows_lacks():
    for module, path in MODULES.items():
        statements = (x for x in ast.parse(path.read_text()).body if isinstance(x, ast.Import))
        imported = {alias.name for statement in statements for alias in statement.names}
        assert not imported & {"fcntl", "resource", "pwd", "grp", "termios"}, module
        assert "register_at_fork" not in path.read_text() or module == "ingot.runtime.host"
