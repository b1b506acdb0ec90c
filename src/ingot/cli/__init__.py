"""The `ingot` command. Each subcommand has a module of its own."""

from ingot.cli.application import main

__all__ = ["main"]
