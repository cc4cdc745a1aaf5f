"""The entry point of `python -m vecpact`."""

from vecpact.cli import main

main(prog_name="vecpact")
