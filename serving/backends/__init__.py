"""Backends, which compute the vectors of tokenized texts in this process or on a server."""
