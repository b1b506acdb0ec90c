"""Whole tasks as PyTorch programs, from text or an image to an answer, and their tokenizers."""
