"""A differential fuzzer: random PyTorch programs, run eagerly and through Ingot."""
