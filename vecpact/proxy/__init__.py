"""A proxy that speaks Qdrant's protocols and enforces each collection's contract for every client."""
