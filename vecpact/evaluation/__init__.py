"""Retrieval metrics, paired comparison of rankings, and exact search."""
