"""Compute an image's `Analysis` with ONNX Runtime. This package uses neither torch nor a database."""

import os

# ONNX Runtime reads this on import and otherwise sends telemetry. Only this package imports it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
