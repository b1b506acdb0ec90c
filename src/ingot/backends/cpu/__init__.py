"""Schedules loops for a CPU, and prints a Plan as C."""
