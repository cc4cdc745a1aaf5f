"""The REST transport of the proxy."""
