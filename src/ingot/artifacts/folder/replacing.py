"""Replaces the build in a folder all at once, and touches no file that Ingot did not write."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from ingot.errors import ToolchainError

MANIFEST = ".ingot-build.json"
_STAGING, _LOCK = ".ingot-staging", ".ingot-lock"
_RELATIVE_PATH = re.compile(r"(src/)?\w[\w.-]*", re.ASCII)
# These get no digest: `make` rebuilds the libraries, and nobody edits a binary by hand.
_BINARY = (".so", ".dylib", ".dll", ".lib", ".wasm", ".a", ".ingot")


@dataclass(frozen=True)
class _Manifest:
    """The name of the build in a folder, and for each of its files the digests it may have."""

    name: str
    files: Mapping[str, list[str]] = field(default_factory=dict)

    def owns(self, folder: Path, file: str) -> bool:
        """Whether the file is there as Ingot wrote it, so that a build may replace it."""
        path = folder / file
        if file not in self.files or path.is_symlink() or not path.is_file():
            return False
        return _digest(path) in self.files[file]


def _digest(path: Path) -> str:
    return "" if path.suffix in _BINARY else hashlib.sha256(path.read_bytes()).hexdigest()


def _read_manifest(folder: Path, name: str) -> _Manifest:
    try:
        manifest = _Manifest(**json.loads((folder / MANIFEST).read_bytes()))
        is_valid = all(
            _RELATIVE_PATH.fullmatch(file) and isinstance(digests, list)
            for file, digests in manifest.files.items()
        )
    except FileNotFoundError:
        return _Manifest(name)
    except (ValueError, TypeError, AttributeError, RecursionError):
        is_valid = False
    if not is_valid:
        raise ToolchainError(
            f"{folder / MANIFEST} is damaged; remove the old build, or choose another folder"
        )
    return manifest


def check_folder(folder: Path, name: str, files: Iterable[str]) -> None:
    """Raises unless `files` can go into `folder` without overwriting a file of the user's."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise ToolchainError(f"cannot build in {folder}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ToolchainError(f"cannot build in {folder}: {nearest} is not writable")
    manifest = _read_manifest(folder, name)
    if manifest.name != name and any(os.path.lexists(folder / file) for file in manifest.files):
        raise ToolchainError(
            f"{folder} holds the build of '{manifest.name}'; give '{name}' a folder of its own"
        )
    if os.path.lexists(folder / "src") and not (folder / "src").is_dir():
        raise ToolchainError(f"cannot build in {folder}: {folder / 'src'} is not a folder")
    for file in files:
        if os.path.lexists(folder / file) and not manifest.owns(folder, file):
            why = "was changed after Ingot wrote it" if file in manifest.files else "is not Ingot's"
            raise ToolchainError(
                f"{folder / file} {why}, and the build would overwrite it; "
                "move it, or choose another folder"
            )


@contextmanager
def replacing_build(folder: Path, name: str) -> Iterator[Path]:
    """Yields an empty staging folder. On success, its files replace the build in `folder`."""
    created = [path for path in (folder / "src", folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            staging = folder / _STAGING
            shutil.rmtree(staging, ignore_errors=True)  # A killed build may have left it.
            try:
                (staging / "new").mkdir(parents=True)
                yield staging / "new"
                _install(staging, folder, name)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except BaseException:
        for path in created:
            with suppress(OSError):
                path.rmdir()
        raise


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes builds into one folder take turns, where the file system has locks."""
    with ExitStack() as held:
        with suppress(OSError):
            held.enter_context(FileLock(folder / _LOCK))
        try:
            yield
        finally:
            # A waiting FileLock retries if its file is deleted. On Windows it deletes the file.
            with suppress(OSError):
                (folder / _LOCK).unlink()


def _install(staging: Path, folder: Path, name: str) -> None:
    """Moves the old build out of `folder` and the new one in. An exception undoes the moves."""
    old, new = staging / "old", staging / "new"
    paths = sorted(path for path in new.rglob("*") if path.is_file())
    files = {path.relative_to(new).as_posix(): [_digest(path)] for path in paths}
    check_folder(folder, name, files)
    manifest = json.dumps(vars(_Manifest(name, files)), indent=1, sort_keys=True)
    (new / MANIFEST).write_text(manifest + "\n")
    before = _read_manifest(folder, name)
    owned = [file for file in before.files if before.owns(folder, file)]

    # A manifest leaves last and arrives first. Wherever the process is killed, the manifest in the
    # folder therefore lists all of Ingot's files there, and the next build can replace them.
    moves = [(folder / x, old / x) for x in (*owned, MANIFEST) if (folder / x).exists()]
    moves += [(new / x, folder / x) for x in (MANIFEST, *files)]
    with ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            undo.callback(_move_back, source, target)
            os.replace(source, target)
        undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if target.exists() and not source.exists():
        os.replace(target, source)
