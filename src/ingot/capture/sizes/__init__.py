"""Dynamic sizes: their ranges, the conditions on them, and specializations for 0 and 1."""
