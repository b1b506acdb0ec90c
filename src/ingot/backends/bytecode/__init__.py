"""A Plan as data, and the C of the runtimes that run such data."""
