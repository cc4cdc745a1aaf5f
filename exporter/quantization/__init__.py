"""Calibration and 8-bit quantization of a graph."""
