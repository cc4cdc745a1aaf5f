"""Synthetic data generation: a language model writes questions about documents."""
