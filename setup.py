"""Builds the extension module `ingot._native`. The rest of the build is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

# A free-threaded Python has no stable ABI, so there a wheel is for one version.
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")
ABI_MACRO = ("Py_LIMITED_API", "0x030B0000") if HAS_STABLE_ABI else ("Py_GIL_DISABLED", "1")
HEADERS = "core/interface", "core/types", "python/openmp"

# Ingot supports machines whose only compiler is its `zig` extra. pip builds in an environment
# that has no extras, so zig must be a build requirement there.
COMPILER = os.environ.get("CC") or sysconfig.get_config_var("CC") or "cl"
MAY_NEED_ZIG = "ziglang" in COMPILER or not shutil.which(COMPILER.split()[0])


class BuildExtension(build_ext):
    def build_extension(self, extension):
        try:
            super().build_extension(extension)  # It finds MSVC even if that is not on the PATH.
        except (BaseError, CCompilerError, OSError):
            if not MAY_NEED_ZIG:
                raise
            self.build_with_zig(extension)

    def build_with_zig(self, extension):
        output = self.get_ext_fullpath(extension.name)
        flags = ["-shared", "-O2", "-D" + "=".join(ABI_MACRO)]
        flags += [f"-I{folder}" for folder in self.include_dirs]
        if sys.platform == "darwin":
            flags += ["-undefined", "dynamic_lookup"]
        elif sys.platform == "win32":
            flags += [f"-L{folder}" for folder in self.library_dirs]
            flags += ["-lpython3" if HAS_STABLE_ABI else f"-lpython3{sys.version_info.minor}t"]
        os.makedirs(os.path.dirname(output), exist_ok=True)
        zig = [sys.executable, "-m", "ziglang", "cc"]
        subprocess.run([*zig, *extension.sources, *flags, "-o", output], check=True)


setup(
    ext_modules=[
        Extension(
            "ingot._native",
            sorted(glob("src/ingot/csrc/python/*.c")),
            depends=[f"src/ingot/csrc/{x}.h" for x in HEADERS],
            define_macros=[ABI_MACRO],
            py_limited_api=HAS_STABLE_ABI,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    setup_requires=["ziglang>=0.17"] if MAY_NEED_ZIG else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_STABLE_ABI else {},
)
