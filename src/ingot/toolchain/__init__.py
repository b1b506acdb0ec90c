"""Turns generated C into a build folder or a runtime, or straight into a callable model."""

from ingot.toolchain.build import (
    build_folder,
    build_model,
    build_runtime,
    check_request,
    load_program,
    load_unit,
)

__all__ = [
    "build_folder",
    "build_model",
    "build_runtime",
    "check_request",
    "load_program",
    "load_unit",
]
