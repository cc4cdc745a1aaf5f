"""Point I/O on a Qdrant server or on the embedded engine in a directory."""
