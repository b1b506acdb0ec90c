"""Builds a Kernel's loops, and has the loop passes that CPUs and GPUs share."""
