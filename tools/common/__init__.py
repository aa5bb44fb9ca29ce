"""What the demo, the examples and the benchmarks share."""

import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")
