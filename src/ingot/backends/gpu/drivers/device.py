"""One GPU: the kernels that are loaded on it, and the record in which they report a fault."""

import ctypes
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from ingot.backends.gpu.drivers.driver import DeviceCompiler, Driver
from ingot.errors import InputError
from ingot.toolchain.cache import ObjectCache, key_for
from ingot.toolchain.sources import CSRC

_HEADERS = (
    *("gpu/gpu.h", "gpu/std*.h", "gpu/ingot.h"),
    *("math/scalar.h", "math/libm.h", "math/special*.h", "core/types.h"),
)
_LIMIT_BITS = 40
"""The second word of a fault holds a limit in this many bits, and above it a site's number."""


@dataclass(frozen=True)
class FaultSite:
    """A place in a model at which a kernel can fail."""

    message: str
    """What goes before the origin: a format string, which may use `{value}` and `{limit}`."""
    origin: str


class Faults:
    """Kernels write a fault straight to pinned host memory, so checking for one never waits."""

    def __init__(self, driver: Driver) -> None:
        host, self.address = driver.pinned_memory(2 * ctypes.sizeof(ctypes.c_int64))
        self._words = (ctypes.c_int64 * 2).from_address(host)
        self._words[:] = [0, 0]
        self._sites: list[FaultSite] = []
        self._firsts: dict[tuple[FaultSite, ...], int] = {}
        self._lock = threading.Lock()

    def first_number(self, sites: tuple[FaultSite, ...]) -> int:
        """Registers sites, and returns the number of the first. The others follow consecutively."""
        with self._lock:
            if sites not in self._firsts:
                self._firsts[sites] = len(self._sites) + 1
                self._sites += sites
            return self._firsts[sites]

    def check(self) -> None:
        if not (word := self._words[1]):
            return
        value, self._words[1] = self._words[0], 0
        number, limit = divmod(word, 1 << _LIMIT_BITS)
        site = self._sites[number - 1]
        raise InputError(
            f"{site.message.format(value=value, limit=limit)} {site.origin}; "
            "the GPU went on, so that call's results and all that came of them are wrong"
        )


class Device:
    def __init__(self, driver: Driver) -> None:
        self.driver, self.faults = driver, Faults(driver)
        self._loaded: dict[tuple[str, str], Any] = {}

    def functions(self, wanted: Sequence[tuple[str, str]]) -> list[Any]:
        """Compiles and loads kernels, each given by its source and name, unless they are loaded."""
        missing = list(dict.fromkeys(x for x in wanted if x not in self._loaded))
        images = compile_all(self.driver.compiler, [text for text, _ in missing])
        for (text, name), image in zip(missing, images, strict=True):
            self._loaded[text, name] = self.driver.load(image, name)
        return [self._loaded[each] for each in wanted]


@cache
def headers_for(dialect: str) -> Mapping[str, str]:
    paths = {path.name: path for pattern in _HEADERS for path in sorted(CSRC.glob(pattern))}
    paths["dialect.h"] = CSRC / "gpu" / dialect
    return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}


def compile_all(compiler: DeviceCompiler, texts: Sequence[str]) -> list[bytes]:
    if not texts:
        return []
    objects, headers = ObjectCache.from_environment(), headers_for(compiler.dialect)
    keys = {text: key_for(compiler.identity, headers, text) for text in texts}
    images = {text: image for text, key in keys.items() if (image := objects.get(key))}
    if missing := [text for text in keys if text not in images]:
        with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1)) as pool:
            made = pool.map(lambda text: compiler.compile(text, headers), missing)
            images.update(zip(missing, made, strict=True))
        for text in missing:
            objects.put(keys[text], images[text])
        with suppress(OSError):
            objects.shrink(objects.limit)
    return [images[text] for text in texts]
