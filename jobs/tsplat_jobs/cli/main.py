"""The entry point. Commands import their jobs when they run, so that `--help` and `sql` start quickly."""

import atexit
import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer
from typer import Option

from tsplat import __version__
from tsplat.errors import TsplatError
from tsplat.io.garbage_collection import reduce_collection_frequency
from tsplat_jobs.cli import (
    admin_commands,
    data_commands,
    detector_commands,
    extraction_commands,
    generation_commands,
    training_commands,
)
from tsplat_jobs.cli.console import log_to_stderr, print_error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command_module in (
    data_commands,
    generation_commands,
    extraction_commands,
    training_commands,
    detector_commands,
    admin_commands,
):
    app.add_typer(command_module.app)


@app.callback(invoke_without_command=True)
def handle_global_options(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Cache a language model's residual stream over benchmarks or its own answers, and train detectors on it."""
    if version:
        print(f"tsplat {__version__}")


def main() -> None:
    """Run the command in `sys.argv`. On a user or I/O error, print one message and exit with code 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Schedulers stop a job with SIGTERM, which gets the same cleanup as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with log_to_stderr():
            app()
    except Exception as error:
        if not isinstance(error, TsplatError | OSError) and not type(error).__module__.startswith("botocore"):
            raise
        print_error(error)
        sys.exit(1)


def run_program() -> None:
    """Run `main` as the whole process, with less frequent garbage collection and a fast exit after success."""
    has_succeeded = False

    def exit_without_teardown() -> None:
        # Freeing the objects of torch and transformers one by one takes 1 to 2 s.
        if has_succeeded:
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    # Exit handlers run in reverse order, after threads are joined, so those that the command registers run first.
    atexit.register(exit_without_teardown)
    reduce_collection_frequency()
    try:
        main()
    except SystemExit as error:
        has_succeeded = not error.code
        raise
