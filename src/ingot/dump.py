"""The `dump` option: the text of each stage, in a folder."""

from collections.abc import Callable
from pathlib import Path

from ingot.errors import ToolchainError


class Dump:
    """Writes each stage's text to a numbered file, if there is a folder for them."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._count, self._last = folder, 0, ""

    def write(self, stage: str, make_text: Callable[[], str]) -> None:
        self._count += 1
        if self._folder is None or (text := make_text()) == self._last:
            return
        self._last = text
        self.write_file(f"{self._count:02}-{stage}.txt", text)

    def write_file(self, name: str, text: str) -> None:
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise ToolchainError(f"cannot write the dump to {self._folder}: {error}") from None
