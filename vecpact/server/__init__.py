"""The HTTP server: an OpenAI-compatible embeddings API, and routes that write to and search an index."""
