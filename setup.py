"""Builds the extensions that make calls quick. Ingot also works where they cannot be built."""

import sysconfig

from setuptools import Extension, setup

# A free-threaded Python has no stable ABI, so there a wheel is for one version.
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


def extension(name, *depends):
    return Extension(
        name,
        [f"src/{name.replace('.', '/')}.c"],
        depends=["src/ingot/runtime/extension.h", *depends],
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if HAS_STABLE_ABI else [],
        py_limited_api=HAS_STABLE_ABI,
        optional=True,
    )


setup(
    ext_modules=[
        extension("ingot.runtime._call", "src/ingot/csrc/core/interface.h"),
        extension("ingot._jit._watch"),
        extension("ingot._jit._team"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_STABLE_ABI else {},
)
