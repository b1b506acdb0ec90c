"""A model's files, in a folder or on the hub, as `transformers` finds them."""

import importlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ingot.capture.file_kinds import HUB
from ingot.errors import IngotError


@dataclass(frozen=True)
class Repository:
    source: str
    """As the user wrote it."""
    place: str
    revision: str | None
    transformers: Any

    @staticmethod
    def named(source: str) -> "Repository":
        """`source` is `hf:folder`, `hf:org/name` or `hf:org/name@revision`."""
        try:
            transformers = importlib.import_module("transformers")
        except ImportError:
            raise IngotError(f"{source} needs the hf extra; pip install transformers") from None
        place = os.path.expanduser(source.removeprefix(HUB).strip())
        name, _, revision = (place, "", "") if os.path.isdir(place) else place.partition("@")
        if revision and os.path.isdir(name):
            raise IngotError(f"{name} is a folder, which has no revisions; write {HUB}{name}")
        return Repository(source, name, revision or None, transformers)

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.place)

    def load(self, kind: Any, **settings: Any) -> Any:
        """What a class of `transformers` makes of it. Code that comes with it is never run."""
        return kind.from_pretrained(
            self.place, revision=self.revision, trust_remote_code=False, **settings
        )

    def has_any(self, *files: str) -> bool:
        """It raises if that cannot be known, as when the hub is out of reach."""
        if any(map(self._fetched, files)):
            return True
        exists = importlib.import_module("huggingface_hub").file_exists
        asked = (exists(self.place, file, revision=self.revision) for file in files)
        return not self.is_folder and any(asked)

    def json(self, file: str) -> Any:
        """The content of a file, or None if it is not to be had."""
        path = self._fetched(file)
        return json.loads(Path(path).read_bytes()) if path else None

    def _fetched(self, file: str) -> str | None:
        try:
            path: str | None = self.transformers.utils.cached_file(
                self.place, file, revision=self.revision
            )
        except OSError:
            return None
        return path
