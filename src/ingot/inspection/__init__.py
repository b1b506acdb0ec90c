"""`explain`, `verify` and `profile`: they compile a source, and report on what came of it."""
