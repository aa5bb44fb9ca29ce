"""What the demo, the examples and the benchmarks share."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
