"""Compiles and launches kernels on a GPU. Memory and streams are the caller's."""
