"""Suppresses the progress bars and warnings that transformers prints while it loads a model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
"""The settings are process-wide, so threads that overlapped would restore each other's values."""


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Disable transformers' progress bars and warnings, and restore both settings on exit.

    A verbosity that the user has raised to `info` or `debug` is not changed.
    """
    from transformers.utils import logging

    with _lock:
        previous_verbosity = logging.get_verbosity()
        # `disable_progress_bar` would also overwrite huggingface_hub's settings for download bars.
        previous_hook = logging.set_tqdm_hook(lambda factory, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
        if previous_verbosity == logging.WARNING:
            logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_verbosity(previous_verbosity)
            logging.set_tqdm_hook(previous_hook)
