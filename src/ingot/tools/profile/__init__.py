"""`ingot.profile`: where a compiled model spends its time."""
