"""The names, signatures and flags that programs rely on. As a script, it prints them."""

import dataclasses
import inspect

import typer

import ingot
from ingot.cli.application import application
from ingot.options import JitOptions
from tests.helpers.paths import FIXTURES


def signature(function):
    found = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def python_names():
    for name in ingot.__all__:
        item = getattr(ingot, name)
        if isinstance(item, type) and issubclass(item, Exception):
            yield f"{name}: {item.__base__.__name__}"
            continue
        yield name + ("" if item is ingot.Model else signature(item))
        for member, function in inspect.getmembers(item, inspect.isfunction):
            if not member.startswith("_") and function.__module__.startswith("ingot"):
                yield f"{name}.{member}{signature(function)}"
    yield f"options: {' '.join(field.name for field in dataclasses.fields(JitOptions))}"


def commands(command, path):
    yield " ".join([path, *("|".join(x.opts + x.secondary_opts) for x in command.params)])
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def interface():
    return [*python_names(), *commands(typer.main.get_command(application), "ingot")]


def test_the_interface_is_as_it_was_pinned():
    assert interface() == (FIXTURES / "interface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*interface(), sep="\n")
