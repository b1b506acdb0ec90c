"""A Plan as bytecode, and the generated C of the runtimes that interpret it."""
