"""Joins the generated C of a model or a runtime with the hand-written C that it needs."""

import re
from collections.abc import Mapping

from ingot.backends.artifact import Artifact
from ingot.backends.bytecode.print_runtime import RuntimeSource
from ingot.errors import UnsupportedError
from ingot.ir.dtypes import MAX_RANK
from ingot.toolchain.sources import runtime_sources

_FILE_NAME = re.compile(r"\w[\w-]*\.[ch]", re.ASCII)


def executor_sources(name: str, generated: RuntimeSource) -> dict[str, bytes]:
    """Returns every C file of a runtime, by name."""
    files = [file for part in generated.parts.values() for file in part.files]
    sources = runtime_sources(name, files, with_executor=True)
    return _with_generated(sources, generated.sources)


def gather_sources(artifact: Artifact, name: str) -> dict[str, bytes]:
    """Returns every C file of a compiled model, by name."""
    check_ports(artifact)
    optional = ["data_sizes"] if artifact.has_sizes_from_data else []
    sources = runtime_sources(name, [*artifact.kernel_files, *optional])
    return _with_generated(sources, artifact.sources)


def check_ports(artifact: Artifact) -> None:
    for entry in artifact.entries:
        for port in (*entry.inputs, *entry.outputs):
            if len(port.shape) > MAX_RANK:
                raise UnsupportedError(
                    f"'{port.name}' has {len(port.shape)} axes, but an input or output can have "
                    f"at most {MAX_RANK}; reshape it outside the model"
                )


def _with_generated(sources: dict[str, bytes], generated: Mapping[str, str]) -> dict[str, bytes]:
    """Adds the generated files, and sorts the files by name."""
    for file, text in generated.items():
        if file in sources or not _FILE_NAME.fullmatch(file):
            raise ValueError(f"a generated file cannot be named {file!r}")
        sources[file] = text.encode(errors="backslashreplace")
    return dict(sorted(sources.items()))
