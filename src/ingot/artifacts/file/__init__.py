"""The .ingot file."""
