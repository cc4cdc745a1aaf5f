"""The functions behind the commands, which accept a model or an index by its name, path or URL."""
