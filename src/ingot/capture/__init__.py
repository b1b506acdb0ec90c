"""From the user's Python to ATen graphs, for `compile` and for the JIT."""
