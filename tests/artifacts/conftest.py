from pathlib import Path

import pytest

from ingot.cli.application import execute
from tests.helpers.runtimes import as_in_a_new_process

MODELS = Path(__file__).with_name("models.py")


def spelt(arguments):
    """An argument such as `:mlp` stands for that function of models.py."""
    return [f"{MODELS}{x}" if str(x)[0] == ":" else str(x) for x in arguments]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and gives all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        actual, printed = execute(spelt(arguments)), capsys.readouterr()
        assert actual == status, printed.err
        return printed.out + printed.err

    return run


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    """Builds a runtime once for each list of arguments."""
    built = {}

    def runtime(*arguments):
        if arguments not in built:
            folder = tmp_path_factory.mktemp("runtime")
            with as_in_a_new_process(arguments):
                assert not execute(spelt(["runtime", *arguments, "-o", folder]))
            built[arguments] = folder
        return built[arguments]

    return runtime
