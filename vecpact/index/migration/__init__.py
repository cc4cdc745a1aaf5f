"""Migration of a live index to another contract."""
