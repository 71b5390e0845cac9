"""Results go to standard output. Log records, progress bars and errors go to standard error."""

import logging
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_PACKAGE_LOGGERS = ("tsplat", "tsplat_readers", "tsplat_jobs")


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print tsplat's log records, from INFO up, while the block runs."""
    handler = logging.StreamHandler(sys.stderr)
    previous_levels = {logger: logger.level for logger in map(logging.getLogger, _PACKAGE_LOGGERS)}
    for logger in previous_levels:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger, level in previous_levels.items():
            logger.removeHandler(handler)
            logger.setLevel(level)


def format_extract_command(arguments: Mapping[str, object]) -> str:
    """Return the command line for keyword arguments of `tsplat.extract`."""
    command_arguments = ["tsplat", "extract"]
    for name, value in arguments.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        command_arguments += [f"--{name.replace('_', '-')}", text]
    return shlex.join(command_arguments)


def print_error(error: Exception) -> None:
    """Print the part of the job that succeeded, if any, and then the error as one message."""
    from tsplat.cache.index import NotCachedError
    from tsplat_jobs.display import JobError

    if isinstance(error, JobError):
        print(error.result, flush=True)
    message = error.format_message(format_extract_command) if isinstance(error, NotCachedError) else error
    print(f"Error: {message}", file=sys.stderr)
