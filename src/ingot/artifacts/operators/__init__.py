"""Lists of operators, and the kernels that a runtime needs for them."""
