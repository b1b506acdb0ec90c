"""The `ingot` command. `application` lists its subcommands."""

from ingot.cli.application import main

__all__ = ["main"]
