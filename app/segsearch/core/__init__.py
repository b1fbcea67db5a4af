"""Types and pure functions that every layer shares. No SQL, HTTP or ONNX."""
