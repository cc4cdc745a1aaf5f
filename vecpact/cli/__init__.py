"""The command line."""

from vecpact.cli.app import main

__all__ = ["main"]
