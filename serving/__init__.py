"""Text and media to vectors: bundles, preprocessing, batching, runtimes and embedding backends."""
