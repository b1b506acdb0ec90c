"""The pieces of C that several back ends print."""
