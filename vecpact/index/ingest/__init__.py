"""Synchronization of an index with a stream of documents."""
