"""Reads a file or standard input into memory, decompresses it, and decodes it to text."""

import hashlib
import io
import logging
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self

from tsplat.data.userfiles import records
from tsplat.errors import ConfigurationError, TsplatError

logger = logging.getLogger(__name__)

STANDARD_INPUT = "-"
MAX_LINE_CHARACTERS = 20_000_000
COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_NON_ASCII_WORD = re.compile(rb"[\xc0-\xff]{4}")
_OPENING_FENCE = re.compile(r"```\w*\s*")


def _remove_wrapping(lines: Iterator[str]) -> Iterator[str]:
    """Remove a byte-order mark, and blank the lines of a code fence around the whole text, as chat models write it."""
    first_line = next(lines, "").removeprefix("\ufeff")
    if not _OPENING_FENCE.fullmatch(first_line):
        return chain([first_line], lines)
    return io.StringIO("\n" + "".join(lines).rstrip().removesuffix("\n```"))


@dataclass(frozen=True)
class FileContent:
    """A file's decompressed bytes."""

    name: str
    data: bytes
    requested_encoding: str | None = None

    @classmethod
    def read(cls, path: Path, encoding: str | None = None) -> Self:
        """Read `path`, or standard input for "-". Raises `TsplatError` if it is unreadable, corrupt or too large."""
        from fsspec.compression import compr

        if str(path) == STANDARD_INPUT:
            name, data = "<standard input>", sys.stdin.buffer.read(records.MAX_FILE_BYTES + 1)
        else:
            name = path.name
            open_decompressed = compr[COMPRESSION_BY_SUFFIX.get(path.suffix.lower())]
            try:
                records.check_size(name, path.stat().st_size)
                with path.open("rb") as raw_file, open_decompressed(raw_file, mode="rb") as file:
                    data = file.read(records.MAX_FILE_BYTES + 1)
            except FileNotFoundError:
                raise TsplatError(f"There is no file {path}.") from None
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise TsplatError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
        records.check_size(f"{name}, uncompressed,", len(data))
        return cls(name, data, encoding)

    def compute_sha256(self) -> str:
        """Return the SHA-256 of `data`."""
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def encoding(self) -> str:
        """The requested encoding, or else the first valid one of the byte-order mark's, UTF-8 and Windows-1252."""
        if self.requested_encoding:
            return self.requested_encoding
        from bs4.dammit import UnicodeDammit

        encoding = UnicodeDammit(self.data, user_encodings=["utf-8", "windows-1252"]).original_encoding or "utf-8"
        # UTF-8 sequences among invalid bytes, or whole words outside ASCII, contradict Windows-1252.
        if (
            encoding == "windows-1252"
            and self.data.decode(errors="ignore").isascii()
            and not _NON_ASCII_WORD.search(self.data)
        ):
            logger.warning(
                "%s is not UTF-8, and is read as Windows-1252. If that is wrong, pass --encoding.", self.name
            )
            return encoding
        # Any other result is a statistical guess. Decoding as UTF-8 then reports the first invalid byte.
        return encoding if encoding.startswith(("utf-16", "utf-32")) else "utf-8"

    def read_lines(self, has_length_limit: bool = True) -> Iterator[str]:
        """Yield the lines with Unix line endings and without a byte-order mark or an enclosing Markdown code fence.

        Raises:
            TsplatError: The encoding is unknown or does not match, or a line exceeds `MAX_LINE_CHARACTERS`.
        """
        try:
            with io.TextIOWrapper(io.BytesIO(self.data), self.encoding) as file:
                for line_number, line in enumerate(_remove_wrapping(file), 1):
                    if has_length_limit and len(line) > MAX_LINE_CHARACTERS:
                        raise TsplatError(
                            f"{self.name}, line {line_number}, exceeds the limit of {MAX_LINE_CHARACTERS:,} characters."
                        )
                    yield line
        except LookupError:
            raise ConfigurationError(f"--encoding: expected a text encoding, got {self.encoding!r}.") from None
        except UnicodeError as error:
            raise TsplatError(
                f"{self.name} is not {self.encoding} text ({error}). Pass its --encoding, or save it as UTF-8."
            ) from None
