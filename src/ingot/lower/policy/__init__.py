"""The registries of decomposition rules, and the policy that chooses among them."""
