"""Documents, chunking, and the readers of input files and retrieval data sets."""
