"""Infrastructure that is not specific to embeddings: files, settings, HTTP retries and progress bars."""
