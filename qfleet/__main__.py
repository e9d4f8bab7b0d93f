"""`python -m qfleet`."""

from qfleet.cli.main import main

main()
