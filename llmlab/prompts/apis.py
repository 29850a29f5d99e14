"""Requests in the other APIs, turned into OpenAI's chat request as the servers turn them.

llama-server does this for OpenAI's Responses and Anthropic's Messages. Ollama's own API differs from
the chat request mostly in its names.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from llmlab.checks import check_names, some_of
from llmlab.errors import InputError, warn

Json = dict[str, Any]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
OLLAMA_CHAT, OLLAMA_GENERATE = OLLAMAS = "/api/chat", "/api/generate"
ROUTES = (CHAT, RESPONSES, MESSAGES, *OLLAMAS)
_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image")
_SAME_IN_ANTHROPICS = ("model", "temperature", "top_p", "top_k", "stream", "chat_template_kwargs")
_READ_IN_ANTHROPICS = ("system", "messages", "tools", "tool_choice", "stop_sequences", "max_tokens")


def route_of(body: Mapping[str, Any], is_ollama: bool = False) -> str:
    """The API that a body is written for, judged by the fields that only that one has."""
    if "input" in body and "messages" not in body:
        return RESPONSES
    if is_ollama and "prompt" in body and "messages" not in body:
        return OLLAMA_GENERATE
    if is_ollama and body.keys() & {"think", "keep_alive", "format"}:
        return OLLAMA_CHAT
    parts = [p for m in _dicts(body.get("messages")) for p in _dicts(m.get("content"))]
    is_anthropics = any("input_schema" in tool for tool in _dicts(body.get("tools"))) or any(
        part.get("type") in _BLOCKS[:2] or "signature" in part for part in parts
    )
    return MESSAGES if is_anthropics else CHAT


def as_chat_request(body: Mapping[str, Any], route: str) -> Json:
    """A part that the server drops in silence gets a warning."""
    check_names("route", [route], ROUTES)
    given = {name: value for name, value in body.items() if value is not None}
    readers = {
        RESPONSES: _of_responses,
        MESSAGES: _of_anthropic,
        **dict.fromkeys(OLLAMAS, _of_ollama),
    }
    try:
        return readers[route](given) if route in readers else dict(body)
    except KeyError as error:
        raise InputError(f"This request to {route} lacks the field {error}.") from None
    except (TypeError, AttributeError, IndexError):
        raise InputError(f"A field of this request to {route} has the wrong type.") from None


def _dicts(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _of_responses(body: Json) -> Json:
    if body.pop("previous_response_id", None):
        raise InputError("previous_response_id is not supported. Send the whole chat as input.")
    items, system = body.pop("input"), body.pop("instructions", None)
    messages: list[Json] = [] if system is None else [{"role": "system", "content": system}]
    listed: list[Json] = [{"role": "user", "content": items}] if isinstance(items, str) else items
    for item in listed:
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            content = item["output"] if isinstance(item["output"], str) else _parts(item["output"])
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
            continue
        if kind == "message" and item["role"] != "assistant":
            messages.append({"role": item["role"], "content": _parts(item["content"])})
            continue
        # A reply's thought, text and calls come as items of their own, and go back into one message.
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        reply = messages[-1]
        if kind == "message":
            reply["content"] += _parts(item["content"])
        elif kind == "function_call":
            call = _call(item["call_id"], item["name"], item["arguments"])
            reply.setdefault("tool_calls", []).append(call)
        elif kind == "reasoning":
            reply["reasoning_content"] = item["content"][0]["text"]
        else:
            raise InputError(f"input has an item of type {kind!r:.40}, which is not supported.")
    tools = body.pop("tools", [])
    if others := [str(tool.get("type")) for tool in tools if tool.get("type") != "function"]:
        warn(f"Only tools of type function reach the model, and not {some_of(others)}.")
    functions = [
        {
            "type": "function",
            "function": {k: v for k, v in tool.items() if k not in ("type", "strict")},
        }
        for tool in tools
        if tool.get("type") == "function"
    ]
    body |= {"max_tokens": body.pop("max_output_tokens")} if "max_output_tokens" in body else {}
    return body | {"messages": messages} | ({"tools": functions} if functions else {})


def _parts(content: Any) -> list[Json]:
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [{"type": "text", "text": part["text"]} if "text" in part else part for part in parts]


def _of_anthropic(body: Json) -> Json:
    chat = {name: body[name] for name in _SAME_IN_ANTHROPICS if name in body}
    if unread := sorted(body.keys() - {*chat, *_READ_IN_ANTHROPICS, "thinking", "metadata"}):
        warn(f"These fields have no effect on {MESSAGES}: {some_of(unread)}.")
    system = "".join(map(_without_stamp, _texts(body.get("system", ""))))
    chat["messages"] = [{"role": "system", "content": system}] * ("system" in body)
    chat["messages"] += [each for message in body["messages"] for each in _unpacked(message)]
    chat["max_tokens"] = body.get("max_tokens", 4096)
    for tool in body.get("tools", ()):
        function = {"name": tool["name"], "description": tool.get("description", "")}
        function["parameters"] = tool.get("input_schema", {})
        chat.setdefault("tools", []).append({"type": "function", "function": function})
    if choice := body.get("tool_choice"):
        forced = {
            "any": "required",
            "tool": {"type": "function", "function": {"name": choice.get("name")}},
        }
        chat["tool_choice"] = forced.get(choice["type"], choice["type"])
    if (thinking := body.get("thinking", {})).get("type") == "enabled":
        chat["thinking_budget_tokens"] = thinking.get("budget_tokens", 10_000)
    elif thinking.get("type") == "disabled":
        warn('thinking "disabled" has no effect. Send enable_thinking in chat_template_kwargs.')
    return chat | ({"stop": body["stop_sequences"]} if "stop_sequences" in body else {})


def _texts(content: Any) -> list[str]:
    if isinstance(content, str):
        return [content]
    if others := [str(block.get("type")) for block in content if block.get("type") != "text"]:
        warn(
            f"A block of type {others[0]:.40} is dropped from a system message or a tool's result."
        )
    return [block["text"] for block in content if block.get("type") == "text"]


def _without_stamp(text: str) -> str:
    """One client stamps each system message anew. llama-server blanks that, to keep its cache."""
    return re.sub(r"(?s)\A(x-anthropic-billing-header:.*?cch=).{5};", r"\1fffff;", text)


def _unpacked(message: Json) -> Iterator[Json]:
    """A message's blocks as one message, and then one for each tool's result."""
    if not isinstance(blocks := message["content"], list):
        yield message
        return

    def of(*kinds: str) -> list[Json]:
        return [block for block in blocks if block.get("type") in kinds]

    if others := [
        str(block.get("type")) for block in blocks if block.get("type") not in ("text", *_BLOCKS)
    ]:
        warn(f"A block of type {others[0]:.40} does not reach the model.")
    fields = {
        "content": _parts(of("text", "image")),
        "reasoning_content": "".join(block["thinking"] for block in of("thinking")),
        "tool_calls": [_call(b["id"], b["name"], _compact(b["input"])) for b in of("tool_use")],
    }
    if own := {name: value for name, value in fields.items() if value}:
        yield {"role": message["role"], "content": "", **own}
    for result in of("tool_result"):
        text = "".join(_texts(result.get("content") or ""))
        yield {"role": "tool", "tool_call_id": result["tool_use_id"], "content": text}


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _of_ollama(body: Json) -> Json:
    """Its `options` stay as they are. The OpenAI route has no such field, so the route must be kept too."""
    if "messages" not in body:
        if unread := [
            name for name in ("raw", "suffix", "template", "context", "images") if body.get(name)
        ]:
            raise InputError(f"llmlab does not model {some_of(unread)} on {OLLAMA_GENERATE}.")
        system = [{"role": "system", "content": text}] if (text := body.pop("system", "")) else []
        body["messages"] = [*system, {"role": "user", "content": body.pop("prompt")}]
    if any(message.get("images") for message in body["messages"]):
        raise InputError("llmlab does not model how Ollama puts an image in a prompt.")
    # The two names for a thought trade places, so that the one that Ollama ignores is still ignored.
    names = {
        "thinking": "reasoning",
        "reasoning": "thinking",
        "tool_name": "name",
        "name": "tool_name",
    }
    messages = [
        {"content": "", **{names.get(k, k): v for k, v in m.items()}} for m in body["messages"]
    ]
    for name in ("reasoning", "reasoning_effort"):
        if body.pop(name, None):
            warn(f"Ollama's own API does not read {name}. Send think.")
    if (think := body.pop("think", None)) is not None:
        body["reasoning_effort"] = (
            think if isinstance(think, str) else "medium" if think else "none"
        )
    return body | {"messages": messages}
