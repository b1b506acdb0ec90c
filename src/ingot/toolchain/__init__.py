"""Turns generated C into a build folder, or straight into a callable model."""

from ingot.toolchain.build import build_folder, build_model, check_request, load_program, load_unit

__all__ = ["build_folder", "build_model", "check_request", "load_program", "load_unit"]
