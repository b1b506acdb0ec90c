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
# `make` writes the libraries anew, and nobody edits these by hand, so their content may differ.
_BINARY = (".so", ".dylib", ".dll", ".lib", ".wasm", ".a", ".ingot")


@dataclass(frozen=True)
class _Manifest:
    """What Ingot wrote in a folder: the digests that each file may have."""

    name: str
    files: Mapping[str, list[str]] = field(default_factory=dict)

    def owns(self, folder: Path, file: str) -> bool:
        path = folder / file
        if file not in self.files or path.is_symlink() or not path.is_file():
            return False
        return _digest(path) in self.files[file]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(vars(self), indent=1, sort_keys=True) + "\n")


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
    """Fails unless a build that holds `files` can go into `folder` with nothing lost."""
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
    """Yields an empty folder. If all goes well, what it then holds becomes the build."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            staging = folder / _STAGING
            shutil.rmtree(staging, ignore_errors=True)  # From a build that was killed.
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
            # Whoever waits on a deleted file starts over. On Windows, the release deletes it.
            with suppress(OSError):
                (folder / _LOCK).unlink()


def _install(staging: Path, folder: Path, name: str) -> None:
    new = staging / "new"
    paths = sorted(path for path in new.rglob("*") if path.is_file())
    files = {path.relative_to(new).as_posix(): [_digest(path)] for path in paths}
    check_folder(folder, name, files)
    before = _read_manifest(folder, name)
    stale = [file for file in before.files if file not in files and before.owns(folder, file)]

    # Should the process be killed among the renames, the next build owns both old and new files.
    either = {f: [*before.files.get(f, ()), *files.get(f, ())] for f in (*before.files, *files)}
    _Manifest(name, either).write(staging / "either")
    _Manifest(name, files).write(staging / "after")
    had_manifest = (folder / MANIFEST).exists()
    if had_manifest:
        shutil.copyfile(folder / MANIFEST, staging / "before")
    had_sources = (folder / "src").exists()
    (staging / "old" / "src").mkdir(parents=True)

    renames = []
    for file in (*files, *stale):
        if (folder / file).exists():
            renames.append((folder / file, staging / "old" / file))
        if file in files:
            renames.append((new / file, folder / file))
    try:
        os.replace(staging / "either", folder / MANIFEST)
        (folder / "src").mkdir(exist_ok=True)
        for source, target in renames:
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(renames):
            if not source.exists() and target.exists():
                os.replace(target, source)
        if had_manifest:
            os.replace(staging / "before", folder / MANIFEST)
        else:
            (folder / MANIFEST).unlink(missing_ok=True)
        if not had_sources:
            with suppress(OSError):
                (folder / "src").rmdir()
        raise
    os.replace(staging / "after", folder / MANIFEST)
