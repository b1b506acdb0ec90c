"""The Graph and its parts. This package imports nothing else of Ingot."""
