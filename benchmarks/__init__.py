"""Ingot against its peers: see `python -m benchmarks.run --help`."""

import os
import sys

# Telemetry goes off before any peer is imported. OpenVINO's is in its model converter, which
# reports its own import, is not used here, and is optional to the rest of the package.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
