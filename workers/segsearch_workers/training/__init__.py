"""Training and ONNX export. No other package imports torch."""
