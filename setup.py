"""Builds the extensions that make calls quick. Ingot also works where they cannot be built."""

from setuptools import Extension, setup


def extension(name, *depends):
    source = f"src/{name.replace('.', '/')}.c"
    return Extension(name, [source], depends=[*depends], py_limited_api=True, optional=True)


setup(
    ext_modules=[
        extension("ingot.runtime._call", "src/ingot/runtime/c/interface.h"),
        extension("ingot.just_in_time._watch"),
        extension("ingot.just_in_time._team"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
