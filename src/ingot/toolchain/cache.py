"""A cache of object files. It only ever saves time: any fault in it counts as a miss."""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class ObjectCache:
    """Each entry is a file named by its key, which holds a digest and then the object."""

    folder: Path
    limit: int = 1 << 30

    @staticmethod
    def from_environment() -> "ObjectCache":
        root = os.environ.get("INGOT_CACHE_DIR") or platformdirs.user_cache_dir("ingot")
        return ObjectCache(Path(os.path.expanduser(root), "objects"))

    def get(self, key: str) -> bytes | None:
        try:
            entry = (self.folder / key).read_bytes()
        except OSError:
            return None
        content = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] != _digest(key, content):
            return None
        with suppress(OSError):
            os.utime(self.folder / key)
        return content

    def put(self, key: str, content: bytes) -> None:
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(dir=self.folder, prefix="incomplete-")
            try:
                with open(descriptor, "wb") as file:
                    file.write(_digest(key, content) + content)
                os.replace(temporary, self.folder / key)
            finally:
                Path(temporary).unlink(missing_ok=True)
            if key.startswith("00"):  # Keys are uniform, so this is one new entry in 256.
                self._evict()

    def _evict(self) -> None:
        """Keeps the most recently used entries that fit in the limit."""
        paths = [path for path in self.folder.iterdir() if _ENTRY_NAME.fullmatch(path.name)]
        entries = [(path.stat(), path) for path in paths]
        total = 0
        for about, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += about.st_size
            if total > self.limit:
                path.unlink(missing_ok=True)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
