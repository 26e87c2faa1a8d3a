"""The `datakit` program: its table of commands, and how its process is set up and ended."""

import atexit
import contextlib
import gc
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from datakit.runtime import interrupts

if TYPE_CHECKING:
    import typer

# The module in this package that holds each command. Those import the heavy libraries only when a command runs.
COMMANDS = {
    "infill": "making",
    "tokenize": "making",
    "pack": "making",
    "clean": "making",
    "inspect": "outputs",
    "verify": "outputs",
    "export": "outputs",
    "eval": "models",
    "adapt": "models",
    "train": "models",
}


def build_app(typed: str = "") -> "typer.Typer":
    """If the first word that was typed is a command, only that one is built, so that it starts sooner."""
    import typer

    import datakit
    from datakit import flags

    app = flags.new_app(name="datakit", no_args_is_help=True, add_completion=typed not in COMMANDS)

    def print_version(is_asked: bool) -> None:
        if is_asked:
            print(f"datakit {datakit.__version__}")
            raise typer.Exit

    @app.callback(epilog="Example, in a Java repository: datakit infill --lang java && datakit pack")
    def program(
        version: bool = typer.Option(False, "--version", help="Show the version.", callback=print_version),
    ) -> None:
        """Turn source code, text and chats into packed, tokenized Arrow shards, and train on them."""

    for name in [typed] if typed in COMMANDS else COMMANDS:
        module = import_module(f"datakit.cli.{COMMANDS[name]}")
        if name == "train":
            app.add_typer(module.trainer_commands(), name=name)
        else:
            app.command(name, cls=flags.Command)(getattr(module, name))
    return app


def main() -> None:
    typed = "".join(sys.argv[1:2])
    if typed == "train":  # A trainer sets its own process up.
        build_app(typed)(prog_name="datakit")
        return
    interrupts.handle_ctrl_c()  # First, since the imports take long enough to be interrupted.
    import logging

    from datakit import memory
    from datakit.errors import log_to_stderr

    if COMMANDS.get(typed) != "models":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The data commands multiply no matrices.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # One allocator reuses more than two.
        memory.keep_freed()
    log_to_stderr(logging.INFO)
    gc.set_threshold(500_000)  # Imports and vocabularies make many objects and no garbage.
    try:
        build_app(typed)(prog_name="datakit")
    except SystemExit as ending:
        if ending.code == interrupts.INTERRUPTED:
            print(interrupts.MESSAGE, file=sys.stderr)
        raise


def run_and_exit() -> None:
    """Freeing every module and vocabulary would add a third to a small run, so the program ends without that."""
    status = None

    @atexit.register  # Registered first, it runs after the libraries' own handlers.
    def exit_at_once() -> None:
        if isinstance(status, int):
            with contextlib.suppress(BrokenPipeError):
                sys.stdout.flush()
            os._exit(status)

    try:
        main()
    except SystemExit as ending:
        status = ending.code
        raise
