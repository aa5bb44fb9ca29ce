"""The built-in back ends. Each is declared in its ``__init__``, and imports its runtime on use."""

import os

# These runtimes report their use unless told not to. Whoever wants that sets the variable to 0.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
