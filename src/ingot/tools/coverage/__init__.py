"""`ingot ops`: how each operator is supported."""
