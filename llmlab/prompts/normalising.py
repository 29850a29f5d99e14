"""Suiting messages to a template: its roles, its form of content, and its form of tool arguments."""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from llmlab.errors import InputError, UnsupportedError, warn
from llmlab.templates.messages import Message, plain_data
from llmlab.templates.template import Template
from llmlab.templates.traced import Origin, joined, tag_input, tagged

Messages = list[dict[str, Any]]
_TEXT_PARTS = ("text", "input_text", "output_text")


class Marker(dict[str, Any]):
    """The part that stands for an image, as a template gets it."""


def normalised(messages: Sequence[Message], template: Template) -> Messages:
    """The messages, changed to suit the template as llama.cpp changes them."""
    result = [
        _suited_message(m, f"messages[{index}]", template) for index, m in enumerate(messages)
    ]
    if result and result[0]["role"] == "system" and not template.probe().takes_system:
        return _without_system(result)
    return result


def stands_alone(messages: Sequence[Message], template: Template) -> bool:
    """Whether these messages can be rendered. A lone system message needs a template with that role."""
    roles = [message.role for message in messages]
    return template.probe().takes_system if roles in (["system"], ["developer"]) else bool(messages)


def _suited_message(message: Message, path: str, template: Template) -> dict[str, Any]:
    role = message.role
    if role == "developer" and "<|channel|>" not in template.source:  # gpt-oss has both roles
        role = "system"
    result = message | {
        "role": role,
        "content": _suited_content(message.get("content", ""), path, template),
    }
    if "reasoning_content" in message and "<|channel|>" in template.source:
        result = {"thinking": message["reasoning_content"], **result}  # gpt-oss's name for it
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise InputError(f"{path}.tool_calls must be a list of calls, as in OpenAI's API.")
        result["tool_calls"] = [
            _suited_call(c, f"{path}.tool_calls[{i}]", template) for i, c in enumerate(calls)
        ]
    return result


def _suited_content(content: Any, path: str, template: Template) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if template.probe().needs_parts else content
    if not isinstance(content, list | tuple):
        raise InputError(
            f"{path}.content must be text or a list of parts, not {type(content).__name__}."
        )
    if any(isinstance(part, Marker) for part in content):
        return _with_markers(content, path, template)
    texts = [_text_of(part, f"{path}.content[{index}]") for index, part in enumerate(content)]
    return (
        [{"type": "text", "text": text} for text in texts]
        if template.probe().takes_parts
        else "\n".join(texts)
    )


def _with_markers(content: Sequence[Any], path: str, template: Template) -> Any:
    """Parts, if the template writes the markers or needs parts. Otherwise one text."""
    parts = [
        part if isinstance(part, Marker) else {"text": _text_of(part, f"{path}.content[{index}]")}
        for index, part in enumerate(content)
    ]
    if template.probe().needs_parts or not all("text" in part for part in parts):
        return [{**part, "type": "text"} if "text" in part else dict(part) for part in parts]
    text = parts[0]["text"]
    for before, part in pairwise(
        parts
    ):  # llama.cpp parts two texts by a line break, but not an image
        is_beside_image = isinstance(before, Marker) or isinstance(part, Marker)
        text += part["text"] if is_beside_image else "\n" + part["text"]
    return text


def _text_of(part: Any, path: str) -> str:
    if isinstance(part, dict) and (kind := part.get("type", "text")) not in _TEXT_PARTS:
        raise UnsupportedError(
            f"{path} is a part of type {kind!r}, which llmlab does not take here."
        )
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise InputError(f'{path} must be like {{"type": "text", "text": "Hello"}}.')
    return text


def _suited_call(call: dict[str, Any], path: str, template: Template) -> dict[str, Any]:
    """A tool call with its arguments as a dict or as JSON text, whichever the template expects.

    OpenAI's API sends JSON text, which most templates would encode a second time.
    """
    function = call.get("function")
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    arguments, wants_object = function["arguments"], template.probe().takes_object_arguments
    if isinstance(arguments, str) and wants_object:
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}.function.arguments is not valid JSON: {error}.") from None
        arguments = plain_data(arguments, f"{path}.function.arguments")
    elif not isinstance(arguments, str) and not wants_object:
        arguments = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def _without_system(messages: Messages) -> Messages:
    if len(messages) == 1:
        raise InputError("This template has no system role. Add a user's message to put it in.")
    message = (
        "This template has no system role, so that text starts the next message, as in llama.cpp."
    )
    warn(message)
    messages = tag_input(messages, "messages")  # so that each text keeps its place in the input
    system, first = (m["content"] for m in messages[:2])
    if isinstance(system, str) and isinstance(first, str):
        content: Any = joined([system, tagged("\n", Origin(path="messages[0].content")), first])
    else:
        content = [
            p
            for c in (system, first)
            for p in ([{"type": "text", "text": c}] if isinstance(c, str) else c)
        ]
    return [messages[1] | {"content": content}, *messages[2:]]
