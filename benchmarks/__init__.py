"""Ingot against its peers: see `python -m benchmarks.run --help`."""

import os

# These are read on import, so they are set before anything else.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
