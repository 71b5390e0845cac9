"""Errors that a user can act on. The command prints them as one message, without a traceback."""

from collections.abc import Collection
from difflib import get_close_matches


class TsplatError(Exception):
    """The base class of tsplat's errors. The message names the cause and, if there is one, the fix."""


class ConfigurationError(TsplatError):
    """An argument has an invalid type or value, or contradicts another."""


class CorruptFileError(TsplatError):
    """A stored file is missing or does not match its checksum. The message names it."""


class CorruptShardError(CorruptFileError):
    """A shard's files do not match its record."""


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    """Raise `TsplatError` unless `name` is in `known`. The message calls it a `kind`, and suggests a close match."""
    if name in known:
        return
    matches = get_close_matches(str(name), known, n=1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    raise TsplatError(f"Unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(known)}.")
