"""`--prompt chat` with a tokenizer that has no chat template."""

import pytest

from tiny import tokenizer
from tsplat.errors import TsplatError
from tsplat.model.templates import resolve_template


def test_the_chat_prompt_requires_a_chat_template():
    with pytest.raises(TsplatError, match="no chat template"):
        resolve_template("chat", tokenizer)
