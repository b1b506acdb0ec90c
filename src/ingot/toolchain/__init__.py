"""Compiles and links C: compilers, targets and the object cache."""
