"""Graders judge an answer against a question's references, and name its final answer for `majority-vote`."""

import hashlib
import runpy
import threading
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import regex

from tsplat.errors import TsplatError, require_known
from tsplat_jobs.executor.interface import format_error

GradeFunction = Callable[[str, list[str]], object]
"""Takes an answer and its question's references. Returns a boolean, or a boolean and the final answer."""

_ARTICLES = frozenset({"an", "the"})
"""`a` is handled separately, since it is also a name, as in `vitamin A`."""
_IGNORED_CHARACTER = regex.compile(r"[\u0300-\u036f'\u2019]|(?<=\d),(?=\d{3})|(?<=\b\p{L})\.")
"""Accents, apostrophes, thousands separators and the full stops of initials. None of them ends a word."""
_WORD = regex.compile(
    r"(?V1)(?:\B-)?\d+(?:\.\d+)?\b|[\p{Han}\p{Kana}\p{Hira}]|[\w--[_\p{Han}\p{Kana}\p{Hira}]]+(?:\+\+|#)?"
)
"""A number with its sign; a Chinese or Japanese character, since those scripts have no spaces; or a word, or `C++`."""
_FINAL_MARKER = regex.compile(r"####(?= *\$?-?[\d,.]*\d *(?:\n|$))")
"""GSM8K's marker before a final number, but not a Markdown heading."""
_EXPONENT_NOTATION = regex.compile(r"\b\d+(?:\.\d+)?[eE][-+]?\d{1,2}\b")
_PROSE = regex.compile(r"(?<![\\{\p{L}])\p{L}{3}|(?<!\\)\$|\\boxed|####|\p{L}: ")
"""A word that is not part of a LaTeX command, or a delimiter of a final answer."""
_MATH_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Grader:
    name: str
    """For provenance. That of a user's file includes its SHA-256."""
    function: GradeFunction

    def grade_answer(self, answer: str, references: Sequence[str]) -> tuple[bool, str | None]:
        """Return whether `answer` is correct, and its final answer or None to compare whole texts.

        Raises:
            TsplatError: The function raised an exception, or returned another type.
        """
        try:
            result = self.function(answer, list(references))
        except Exception as error:
            # A user's function can raise any exception type.
            raise TsplatError(f"The grader {self.name} failed on {answer[:80]!r}: {format_error(error)}") from error
        is_correct, final_answer = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if not isinstance(is_correct, int | float | np.bool_ | np.number) or is_correct not in (0, 1):
            raise TsplatError(f"Expected the grader {self.name} to return True or False, got {result!r:.80}.")
        return bool(is_correct), None if final_answer is None else str(final_answer)


def normalize_answer(text: str) -> str:
    """Return the words of `text` without case, accents, punctuation and `_ARTICLES`, much as SQuAD compares them."""
    words = _WORD.findall(_IGNORED_CHARACTER.sub("", unicodedata.normalize("NFKD", text.casefold())))
    # An answer such as `The` or `?` would otherwise be empty.
    return " ".join([word for word in words if word not in _ARTICLES] or words or text.split())


def grade_match(answer: str, references: Sequence[str]) -> tuple[bool, str]:
    """Accept an answer that contains a reference as consecutive words, after `normalize_answer`."""
    normalized_answer = normalize_answer(answer)
    is_correct = any(_contains_reference(normalized_answer, normalize_answer(text)) for text in references)
    return is_correct, normalized_answer.removeprefix("a ")


def _contains_reference(answer: str, reference: str) -> bool:
    """A leading `a` of `reference` is optional, unless another letter replaces it, as in `C major` for `A major`."""
    pattern = rf"(?<!\S){regex.escape(reference)}(?!\S)"
    if reference.startswith("a "):
        pattern = rf"(?<!\S|\b[b-z] ){regex.escape(reference.removeprefix('a '))}(?!\S)"
    return bool(regex.search(pattern, answer))


def _get_math_timeout() -> int | None:
    """Math-Verify's timeout is a signal, which only the main thread can set."""
    return _MATH_TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None


@lru_cache(maxsize=1024)
def _parse_final_number(text: str) -> list[Any]:
    """Return Math-Verify's reading of the final number or expression of `text`, which is empty if there is none."""
    from math_verify import parse

    final_text = _EXPONENT_NOTATION.sub(lambda match: f"{Decimal(match[0]):f}", _FINAL_MARKER.split(text)[-1])
    return parse(final_text, parsing_timeout=_get_math_timeout())


def parse_reference(text: str) -> list[Any]:
    """Parse a reference: the final number of prose, or the whole of a bare expression such as `3\\pi`."""
    is_bare_expression = not (_PROSE.search(text) or regex.fullmatch(r"[-+\d.,eE]+", text))
    return _parse_final_number(f"${text}$" if is_bare_expression else text)


def grade_numeric(answer: str, references: Sequence[str]) -> tuple[bool, str]:
    """Accept an answer whose final number or expression equals that of a reference, according to Math-Verify."""
    from math_verify import verify

    values = _parse_final_number(answer)
    if not values:
        return False, ""
    is_correct = any(verify(parse_reference(text), values, timeout_seconds=_get_math_timeout()) for text in references)
    # 18, 18.0 and 36/2 are one vote.
    return is_correct, f"{values[0].evalf(12)}" if getattr(values[0], "is_Number", False) else str(values[0])


_BUILT_IN_GRADERS = {"match": grade_match, "numeric": grade_numeric}


def load_grader(grader: str | GradeFunction) -> Grader:
    """Return the grader for "match", "numeric", `FILE.py:FUNCTION` or a function.

    Raises:
        TsplatError: The name is unknown, or the file cannot be run or lacks the function.
    """
    if callable(grader):
        return Grader(getattr(grader, "__qualname__", type(grader).__name__), grader)
    file_name, separator, function_name = grader.rpartition(".py:")
    if not separator:
        require_known("grader", grader, [*_BUILT_IN_GRADERS, "FILE.py:FUNCTION"])
        return Grader(grader, _BUILT_IN_GRADERS[grader])
    path = Path(f"{file_name}.py")
    try:
        checksum = hashlib.sha256(path.read_bytes()).hexdigest()
        function = runpy.run_path(str(path)).get(function_name)
    except Exception as error:
        raise TsplatError(f"Cannot run {path}: {format_error(error)}") from error
    if not callable(function):
        raise TsplatError(f"{path} defines no function {function_name!r}.")
    return Grader(f"{path.name}:{function_name} (SHA-256 {checksum[:16]})", function)
