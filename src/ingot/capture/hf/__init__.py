"""Models of `transformers`, named as `hf:org/name` or `hf:folder`."""
