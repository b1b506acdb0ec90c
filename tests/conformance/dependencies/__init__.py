"""Records the table of what each operator depends on, which runtimes are chosen from."""
