"""A model's files, in a folder or on the hub, as `transformers` finds them."""

import importlib
import json
import os
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from ingot.capture.file_kinds import HUB
from ingot.errors import IngotError


@dataclass(frozen=True)
class Repository:
    source: str
    """The source as the user wrote it."""
    place: str
    revision: str | None
    transformers: Any

    @staticmethod
    def named(source: str) -> "Repository":
        """Parses `hf:folder`, `hf:org/name` or `hf:org/name@revision`."""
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
        """Calls `kind.from_pretrained`. Code that comes with the model is never run."""
        return kind.from_pretrained(
            self.place, revision=self.revision, trust_remote_code=False, **settings
        )

    def has_any(self, *files: str) -> bool:
        """Whether any of the files exists. Raises if unknown, as when the hub is unreachable."""
        if self.is_folder:
            return any(Path(self.place, file).is_file() for file in files)
        hub = importlib.import_module("huggingface_hub")
        # The cache gives a path, or a mark for a file that is known to be absent, or None.
        cached = {
            x: hub.try_to_load_from_cache(self.place, x, revision=self.revision) for x in files
        }
        unknown = (file for file, found in cached.items() if found is None)
        is_cached = any(isinstance(found, str) for found in cached.values())
        return is_cached or any(self._is_on_hub(hub, file) for file in unknown)

    def _is_on_hub(self, hub: Any, file: str) -> bool:
        try:
            return bool(hub.file_exists(self.place, file, revision=self.revision))
        except hub.errors.HfHubHTTPError as error:
            # A mirror may answer without the header by which the client knows a missing file.
            if error.response.status_code == HTTPStatus.NOT_FOUND:
                return False
            raise

    def path(self, file: str) -> Path:
        return Path(self.transformers.utils.cached_file(self.place, file, revision=self.revision))

    def json(self, file: str) -> Any:
        return json.loads(self.path(file).read_bytes())
