"""Tracing to ONNX, and the passes that rewrite the traced graph."""
