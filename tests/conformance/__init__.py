"""Runs PyTorch's own operator samples, `op_db`, through Ingot. See docs/conformance.md."""
