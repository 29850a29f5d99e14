"""Reading a conversation, in any of its common formats, into checked messages."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from llmlab.checks import check_text
from llmlab.errors import FileError, InputError
from llmlab.files import read_text
from llmlab.images.picture import data_url, is_image
from llmlab.templates.traced import Traced

MessageLike: TypeAlias = Mapping[str, Any]  # as a caller gives it

MAX_MESSAGES = 10_000
MAX_NESTING = 100
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_WRAPPERS = ("messages", "conversations")
# Files that were joined with `cat` may each have brought a byte-order mark.
_VALUE_START = re.compile(r"[^ \t\n\r\ufeff]")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


class Message(dict[str, Any]):
    """A checked message in OpenAI's format. `as_messages` makes these from a caller's input."""

    @property
    def role(self) -> str:
        """The role, stripped and in lower case as llama.cpp reads it. `message["role"]` is as typed."""
        return str(self["role"]).strip().lower()

    @property
    def is_reply(self) -> bool:
        return self.role == "assistant"

    @property
    def text(self) -> str:
        """Its content, with any parts joined."""
        content = self.get("content", "")
        if isinstance(content, list | tuple):
            return "".join(p.get("text", "") if isinstance(p, dict) else str(p) for p in content)
        return str(content)

    def with_plain_role(self) -> "Message":
        return Message(self, role=self.role)


def as_messages(given: Any) -> list[Message]:
    """A checked copy, from a list of messages, {"messages": [...]}, or ShareGPT's from and value."""
    if isinstance(given, Mapping):
        system = given.get("system")  # where Anthropic's requests and ShareGPT's records have it
        given = next((given[name] for name in _WRAPPERS if name in given), None)
        if system and isinstance(given, list | tuple):
            given = [{"role": "system", "content": system}, *given]
    if not isinstance(given, list | tuple):
        raise InputError(f"messages must be a list, such as [{_EXAMPLE}].")
    if len(given) > MAX_MESSAGES:
        raise InputError(f"There are {len(given):,} messages, and the limit is {MAX_MESSAGES:,}.")
    return [Message(_message(item, f"messages[{index}]")) for index, item in enumerate(given)]


def transcript(messages: Sequence[Message]) -> str:
    """A conversation for a person to read. A user's lone message is just its text."""
    if [message["role"] for message in messages] == ["user"]:
        return messages[0].text
    return "\n".join(f"{message['role']}: {message.text}" for message in messages)


def read_conversation(path: Path) -> list[Message] | dict[str, Any]:
    """The messages in a JSON or JSON Lines file, or the whole request if it holds one."""
    values = json_values(read_text(path), path)
    if (
        len(values) == 1
        and isinstance(values[0], dict)
        and values[0].keys() & {"input", "messages"} == {"input"}
    ):
        return values[0]  # for OpenAI's Responses
    value = values[0] if len(values) == 1 and not _is_message(values[0]) else values
    if isinstance(value, list) and value and all(map(_is_conversation, value)):
        if len(value) > 1:
            raise FileError(f"{path} holds {len(value):,} conversations. Give a file with one.")
        [value] = value
    messages = as_messages(value)
    return value if isinstance(value, dict) else messages


def plain_data(value: Any, path: str, depth: int = 0) -> Any:
    """A copy made only of dicts, lists, text and numbers, so that a template can call no other object."""
    if depth > MAX_NESTING:
        raise InputError(f"{path[:60]} is nested more than {MAX_NESTING} deep.")
    if isinstance(value, str):
        check_text(path, value)
        return value if isinstance(value, Traced) else str.__str__(value)
    if isinstance(value, Mapping):
        return {
            plain_data(k, path): plain_data(v, f"{path[-200:]}.{k!s:.40}", depth + 1)
            for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        items = [plain_data(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if is_image(value) or isinstance(value, Path):
        if re.search(r"\.(image|image_url|url|path)$", path):
            return data_url(value)
        if path.startswith("messages"):
            raise InputError(
                f'{path} must be text. An image is a part: {{"type": "image", "image": ...}}.'
            )
    if isinstance(value, np.generic):
        return plain_data(value.item(), path, depth + 1)
    if value is None or isinstance(value, int | float):
        return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), None)
    if hasattr(value, "model_dump"):  # pydantic, as in the openai client
        return plain_data(value.model_dump(), path, depth + 1)
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and depth != 1:
        return plain_data(vars(value), path, depth + 1)
    raise InputError(
        f"{path} must be text, a number, a list or a dict, not {type(value).__name__}."
    )


def _message(given: Any, path: str) -> dict[str, Any]:
    message = plain_data(given, path)
    if isinstance(message, dict) and "role" not in message and {"from", "value"} <= message.keys():
        speaker = str(message.pop("from")).lower()
        message = {
            "role": _SHAREGPT_ROLES.get(speaker, speaker),
            "content": message.pop("value"),
            **message,
        }
    if (
        not isinstance(message, dict)
        or "role" not in message
        or not message.keys() & {"content", "tool_calls"}
    ):
        raise InputError(f"{path} needs a role and content, as in {_EXAMPLE}.")
    check_text(f"{path}.role", message["role"])
    # A null field is the same as a missing one, in transformers as in OpenAI's API.
    message = {name: value for name, value in message.items() if value is not None}
    return message if "content" in message or "tool_calls" in message else message | {"content": ""}


def json_values(text: str, path: Path) -> list[Any]:
    """One JSON value, or several with white space between them."""
    values, at, decoder = [], 0, json.JSONDecoder()
    try:
        while start := _VALUE_START.search(text, at):
            value, at = decoder.raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not valid JSON: {error}.") from None
    if not values:
        raise FileError(f"{path} is empty. It should hold messages, such as [{_EXAMPLE}].")
    return values


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and not _is_conversation(value)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and bool(value.keys() & _WRAPPERS))
