"""What llama.cpp does to messages before a template sees them, to suit them to that template."""

import json
from functools import lru_cache
from typing import Any

from llmlab.errors import InputError, UnsupportedError, warn
from llmlab.templates.template import Template
from llmlab.templates.traced import Origin, joined, tag_input, tagged

Messages = list[dict[str, Any]]
MARK = "zq7probe"  # text that no template has of its own
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_USER = {"role": "user", "content": "Hello"}


def normalised(messages: Messages, template: Template) -> Messages:
    result = [_message(m, f"messages[{index}]", template) for index, m in enumerate(messages)]
    if result and result[0]["role"] == "system" and not _takes_system(template):
        return _without_system(result)
    return result


def stands_alone(messages: Messages, template: Template) -> bool:
    """Whether these make a prompt. A system message may need a next one to be put in."""
    roles = [message["role"].strip().lower() for message in messages]
    return _takes_system(template) if roles in (["system"], ["developer"]) else bool(messages)


def _message(message: dict[str, Any], path: str, template: Template) -> dict[str, Any]:
    role = message["role"].strip().lower()
    if role == "developer" and "<|channel|>" not in template.source:  # gpt-oss has both roles
        role = "system"
    result = message | {
        "role": role,
        "content": suited_content(message.get("content", ""), path, template),
    }
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise InputError(f"{path}.tool_calls must be a list of calls, as in OpenAI's API.")
        result["tool_calls"] = [
            _call(c, f"{path}.tool_calls[{i}]", template) for i, c in enumerate(calls)
        ]
    return result


def suited_content(content: Any, path: str, template: Template) -> Any:
    if isinstance(content, str):
        needs_parts = not takes_text(template) and _takes_parts(template)
        return [{"type": "text", "text": content}] if needs_parts else content
    if not isinstance(content, list | tuple):
        raise InputError(
            f"{path}.content must be text or a list of text parts, not {type(content).__name__}."
        )
    texts = [_text_of(part, f"{path}.content[{index}]") for index, part in enumerate(content)]
    return (
        [{"type": "text", "text": text} for text in texts]
        if _takes_parts(template)
        else "\n".join(texts)
    )


def _text_of(part: Any, path: str) -> str:
    if isinstance(part, dict) and (kind := part.get("type", "text")) not in (
        "text",
        "input_text",
        "output_text",
    ):
        raise UnsupportedError(f"{path} is a part of type {kind!r}, and llmlab takes text alone.")
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise InputError(f'{path} must be like {{"type": "text", "text": "Hello"}}.')
    return text


def _call(call: dict[str, Any], path: str, template: Template) -> dict[str, Any]:
    """OpenAI's API sends arguments as a JSON string, which most templates would encode again."""
    function = call.get("function")
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    arguments, wants_object = function["arguments"], _takes_object_arguments(template)
    if isinstance(arguments, str) and wants_object:
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}.function.arguments is not valid JSON: {error}.") from None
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


def _shows_mark(template: Template, messages: Messages) -> bool:
    """Whether the marked text comes out, and not inside the printed form of a part."""
    text = template.probe(messages, True, **TOKENS) or ""
    return MARK in text and f"'text': '{MARK}" not in text and f'"text": "{MARK}' not in text


@lru_cache(maxsize=64)
def takes_text(template: Template) -> bool:
    return _shows_mark(template, [{"role": "user", "content": MARK}])


@lru_cache(maxsize=64)
def _takes_parts(template: Template) -> bool:
    return _shows_mark(template, [{"role": "user", "content": [{"type": "text", "text": MARK}]}])


@lru_cache(maxsize=64)
def _takes_system(template: Template) -> bool:
    if not (takes_text(template) or _takes_parts(template)):
        return True  # it fails even without a system message, and is left to give its own error
    chat = [{"role": "system", "content": MARK}, _USER]
    return _shows_mark(template, [_message(m, "", template) for m in chat])


@lru_cache(maxsize=64)
def _takes_object_arguments(template: Template) -> bool:
    def shows(arguments: Any) -> bool:
        call = {
            "id": "call00001",
            "type": "function",
            "function": {"name": "f", "arguments": arguments},
        }
        return _shows_mark(
            template, [_USER, {"role": "assistant", "content": "", "tool_calls": [call]}]
        )

    return shows({"a": MARK}) or not shows(json.dumps({"a": MARK}))
