"""Imports run one way, and the compiler's back end knows nothing of PyTorch."""

import ast
from collections import Counter
from pathlib import Path

import ingot

SOURCE = Path(ingot.__file__).parent
MODULES = {
    ".".join(("ingot", *path.relative_to(SOURCE).with_suffix("").parts)): path
    for path in SOURCE.rglob("*.py")
}
LEVELS = [
    "atomic errors ir host progress stored_names",
    "dump toolchain passes",
    "backends",
    "artifacts pipeline",
    "runtime",
    "in_process",
    "torch_compat",
    "lower",
    "options capture custom_ops",
    "calibration tasks workspace",
    "api _jit",
    "tools",
    "cli",
]


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part(name):
    """The package or module directly under `ingot` that a name belongs to."""
    return name.split(".")[1] if name.startswith("ingot.") else None


def test_a_part_imports_only_those_below_it():
    level = {name: at for at, names in enumerate(LEVELS) for name in names.split()}
    assert set(level) == {part(module) for module in MODULES} - {"__init__", "__main__"}
    for module in MODULES:
        for other in {*map(part, imports(module))} & level.keys() - {part(module)}:
            assert level[other] < level.get(part(module), len(LEVELS)), f"{module} imports {other}"


def test_nothing_below_torch_compat_imports_torch():
    below = " ".join(LEVELS[: LEVELS.index("torch_compat")]).split()
    checked = [module for module in MODULES if part(module) in below]
    assert len(checked) > 100
    for module in checked:
        assert "torch" not in {name.split(".")[0] for name in imports(module)}, module


def test_a_class_name_means_one_thing():
    statements = (x for path in MODULES.values() for x in ast.parse(path.read_text()).body)
    names = Counter(x.name for x in statements if isinstance(x, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_one_module_imports_private_parts_of_torch():
    def is_private(name):
        return name.startswith("torch.") and "._" in name

    guilty = {module for module in MODULES if any(map(is_private, imports(module)))}
    assert {module.rpartition(".")[0] for module in guilty} == {"ingot.torch_compat"}


def test_importing_a_module_needs_nothing_that_windows_lacks():
    for module, path in MODULES.items():
        statements = (x for x in ast.parse(path.read_text()).body if isinstance(x, ast.Import))
        imported = {alias.name for statement in statements for alias in statement.names}
        assert not imported & {"fcntl", "resource", "pwd", "grp", "termios"}, module
        assert "register_at_fork" not in path.read_text() or module == "ingot.host"
