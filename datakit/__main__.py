"""`python -m datakit`, which is the same as `datakit`."""

from datakit.cli.main import run_and_exit

run_and_exit()
