"""A cache of compiled code, which processes may share. Any fault in it counts as a miss."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ingot import atomic
from ingot.errors import ToolchainError

_DIGEST_BYTES = 32
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{64}}|{re.escape(atomic.DRAFT_PREFIX)}\w+")
_DEFAULT_MEGABYTES = 256


@dataclass(frozen=True)
class ObjectCache:
    """Each entry is a file that is named by its key, and holds a checksum and then the object."""

    folder: Path
    limit: int

    @staticmethod
    def from_environment() -> "ObjectCache":
        root = os.environ.get("INGOT_CACHE_DIR") or _default_folder()
        limit = os.environ.get("INGOT_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
        if not limit.isdecimal():
            raise ToolchainError(f"INGOT_CACHE_MB is {limit!r}, expected a whole number")
        return ObjectCache(Path(os.path.expanduser(root), "objects"), int(limit) * 10**6)

    def get(self, key: str) -> bytes | None:
        try:
            entry = (self.folder / key).read_bytes()
        except OSError:
            return None
        content = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] != _digest(key, content):
            return None
        with suppress(OSError):
            os.utime(self.folder / key)  # Marks it as recently used.
        return content

    def put(self, key: str, content: bytes) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic.replacing(self.folder / key) as draft:
                draft.write_bytes(_digest(key, content) + content)
        except FileNotFoundError:  # Another process has emptied the cache.
            pass
        except OSError as error:
            _warn_once(
                f"cannot write to the cache in {self.folder}: {error.strerror}. "
                "It goes on without one; set INGOT_CACHE_DIR to another folder"
            )

    def entries(self) -> list[tuple[str, os.stat_result]]:
        """Lists the paths of the entries, the most recently used first."""
        found = []
        with suppress(OSError), os.scandir(self.folder) as listing:
            for entry in (x for x in listing if _ENTRY_NAME.fullmatch(x.name)):
                with suppress(OSError):  # Another process may have removed it.
                    found.append((entry.path, entry.stat()))
        return sorted(found, key=lambda entry: -entry[1].st_mtime_ns)

    def shrink(self, limit: int) -> None:
        """Evicts the least recently used entries until the rest fit in `limit` bytes."""
        total = 0
        for path, stat in self.entries():
            total += stat.st_size
            if total > limit or not limit:
                Path(path).unlink(missing_ok=True)


def _default_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("ingot")


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("ingot").warning("Ingot %s", message)


def key_for(*inputs: object) -> str:
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
