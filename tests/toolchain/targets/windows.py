"""The Windows target. `make windows` runs this: zig first takes minutes to build MinGW."""

import os
import re

import pytest

from tests.toolchain.targets.kit import (
    assert_close,
    build,
    declared,
    need,
    run,
    run_example,
    workload,
    zig_cc,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    compiler = zig_cc("x86_64-windows")
    folder = build("keyword_cnn", "x86_64-windows", tmp_path_factory.mktemp("windows"))
    for library, program in (("model.lib", "dynamic.exe"), ("libmodel.a", "static.exe")):
        run(*compiler, "example.c", library, "-o", program, cwd=folder)
    return folder


def test_it_exports_only_its_header(folder):
    need("objdump")
    table = run("objdump", "-p", "model.dll", cwd=folder).stdout.partition("Name Pointer] Table")[2]
    assert set(re.findall(r"^\t\[ *\d+\] (\w+)$", table, re.M)) == declared(folder)


@pytest.mark.parametrize("program", ["dynamic.exe", "static.exe"])
def test_under_wine(folder, program, monkeypatch):
    need("wine")
    monkeypatch.setenv("WINEPREFIX", os.fspath(folder / "wine"))
    monkeypatch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml=")
    _, inputs, expected = workload("keyword_cnn")
    assert_close(run_example(["wine", program], folder, inputs), expected)
    assert "cannot open none" in run_example(
        ["wine", program], folder, inputs, file="none", status=1
    )
