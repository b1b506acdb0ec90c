"""Build folders and runtime folders."""
