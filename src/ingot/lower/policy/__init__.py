"""Decompositions: the rules that there are, and the policy that chooses among them."""
