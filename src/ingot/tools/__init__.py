"""`explain`, `verify`, `profile`, `inspect` and operator coverage, each with its report."""
