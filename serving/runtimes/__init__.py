"""Inference libraries that execute a bundle. Each one is imported on first use."""
