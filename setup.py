"""Builds the call extension. Without a compiler or Python's headers, Ingot uses ctypes instead."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "ingot.runtime._call",
            ["src/ingot/runtime/_call.c"],
            depends=["src/ingot/runtime/c/interface.h"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
