"""Indexes in Qdrant that enforce an embedding contract: their state, ingest, search, migration and maintenance."""
