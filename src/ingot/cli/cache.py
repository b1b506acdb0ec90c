"""`ingot cache`: shows the cache of compiled code, or clears it."""

from enum import StrEnum
from typing import Annotated

import typer
from rich.filesize import decimal

from ingot.cli.reports import Json, deliver
from ingot.errors import reporting_os_errors
from ingot.toolchain.cache import ObjectCache


class CacheAction(StrEnum):
    show = "show"
    clear = "clear"


def cache(
    action: Annotated[CacheAction, typer.Argument()] = CacheAction.show,
    clear: Annotated[bool, typer.Option("--clear", help="The same as `clear`.")] = False,
    json: Json = None,
) -> None:
    """Show or clear the cache of compiled code."""
    objects = ObjectCache.from_environment()
    if clear or action is CacheAction.clear:
        with reporting_os_errors(f"clear {objects.folder}"):
            objects.shrink(0)
    entries = objects.entries()
    size = sum(stat.st_size for _, stat in entries)
    data = {
        "folder": str(objects.folder),
        "entries": len(entries),
        "bytes": size,
        "limit": objects.limit,
    }
    held = f"{len(entries)} entries, {decimal(size)} of at most {decimal(objects.limit)}"
    deliver(f"{objects.folder}: {held}", data, json)
