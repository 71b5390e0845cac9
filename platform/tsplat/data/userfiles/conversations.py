"""Separates the shared history of preference pairs from their final responses."""

from collections.abc import Sequence

from tsplat.data.items import InvalidItemError
from tsplat.data.userfiles.cells import get_raw_text, get_stripped_text, parse_container
from tsplat.data.userfiles.errors import format_excerpt

_TRANSCRIPT_START = "Human:"
_RESPONSE_MARKER = "\n\nAssistant:"


def parse_messages(cell: object) -> list[tuple[str, str]] | None:
    """Return the role and content of each message, or None if `cell` is not a list of `{role, content}`."""
    if isinstance(cell, str) and not cell.lstrip().startswith("[{"):
        return None
    value = parse_container(cell)
    if not isinstance(value, list) or not value:
        return None
    if not all(isinstance(message, dict) and message.keys() >= {"role", "content"} for message in value):
        return None
    return [(get_stripped_text(message["role"]).lower(), get_stripped_text(message["content"])) for message in value]


def format_messages(messages: Sequence[tuple[str, str]]) -> str:
    """Return a single message's content, or a transcript with a paragraph such as `User: ...` for each message."""
    if len(messages) == 1:
        return messages[0][1]
    return "\n\n".join(f"{role.capitalize()}: {content}" for role, content in messages)


def split_responses(cells: Sequence[object]) -> tuple[str, list[str]]:
    """Return the history that precedes the response in every cell, and the responses. Plain texts have no history.

    Raises:
        InvalidItemError: The histories differ, or a conversation does not end with the assistant's message.
    """
    histories, responses = zip(*map(_split_response, cells), strict=True)
    if len(set(histories)) > 1:
        raise InvalidItemError(
            f"expected conversations that differ only in the last message, got {format_excerpt(histories, 200)}"
        )
    return histories[0], list(responses)


def _split_response(cell: object) -> tuple[str, str]:
    if messages := parse_messages(cell):
        role, response = messages[-1]
        if role != "assistant":
            raise InvalidItemError(f"expected the last message's role to be 'assistant', got {role!r}")
        return format_messages(messages[:-1]), response
    text = get_raw_text(cell)
    if text.lstrip().startswith(_TRANSCRIPT_START) and _RESPONSE_MARKER in text:
        history, _, response = text.rpartition(_RESPONSE_MARKER)
        return history.strip(), response
    return "", text
