"""`python -m raypath`."""

from raypath.cli import main

main()
