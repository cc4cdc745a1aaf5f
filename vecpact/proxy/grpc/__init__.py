"""The gRPC transport of the proxy."""
