"""`python -m datakit.cli`, for where the `datakit` script is not on the path."""

from datakit.cli.main import run_and_exit

run_and_exit()
