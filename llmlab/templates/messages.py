"""The conversation that a template is given."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeAlias

from llmlab.checks import check_text
from llmlab.errors import InputError

Message: TypeAlias = Mapping[str, Any]

MAX_MESSAGES = 10_000
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """A copy of the messages, so that a record of them outlives the caller's later edits."""
    if not isinstance(messages, list | tuple):
        raise InputError(f"messages must be a list, such as [{_EXAMPLE}].")
    if len(messages) > MAX_MESSAGES:
        raise InputError(
            f"There are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}."
        )
    for index, message in enumerate(messages):
        fields = message.keys() if isinstance(message, Mapping) else set()
        if "role" not in fields or not fields & {"content", "tool_calls"}:
            raise InputError(f"messages[{index}] needs a role and content, as in {_EXAMPLE}.")
        check_text(f"messages[{index}].role", message["role"])
        if not isinstance(message.get("content"), list | None):
            check_text(f"messages[{index}].content", message["content"])
    return [deepcopy(dict(message)) for message in messages]
