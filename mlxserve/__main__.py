"""Runs the command line as `python -m mlxserve`."""

from mlxserve.cli.main import main

main()
