"""How llama-server turns a request into a template's input. `tests/prompts/test_requests.py` checks it.

The server does not pass a request on as it came. It keeps the fields that it knows, rebuilds the
tools, adds variables, and has a few special cases, which it detects by words in the template.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

from llmlab.checks import check_text
from llmlab.errors import InputError
from llmlab.prompts.normalising import Marker, Messages, normalised
from llmlab.templates.environment import LLAMA_CPP
from llmlab.templates.messages import Message, MessageLike, plain_data
from llmlab.templates.probe import TOKENS
from llmlab.templates.rendered import Rendered, Span
from llmlab.templates.template import Template
from llmlab.templates.traced import runs_of, tag_input

MESSAGE_FIELDS = ("role", "content", "reasoning_content", "name", "tool_call_id", "tool_calls")
# preserve_reasoning is llama.cpp's one name for these. False marks those that mean the opposite.
PRESERVING = {
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
    "drop_thinking": False,
}
# Two checks that llama-server cuts out of templates, since they would refuse valid requests.
_CUT = re.compile(
    r'\{%- if "<\|channel\|>analysis<\|message\|>" in message\.content or [^%]*%\}'
    r"|\{%- if \(message\['content'\] is none or [^%]*\|length == 0\) %\}"
)
# For some formats, detected by these words, llama-server hard-codes the tags around reasoning.
_THINK = ("<think>", "</think>")
_OWN_TAGS = (
    (["'<|tool_call>call:'"], ("<|channel>thought\n", "<channel|>")),  # Gemma 4
    (["<|tool_calls_section_begin|>", "<|tool_call_begin|>"], _THINK),  # Kimi K2
    (["List of tools: "], _THINK),  # LFM2
    (["Write your thoughts between <think></think>"], _THINK),  # Granite 3.3
    (["<|START_THINKING|>", "<|START_ACTION|>"], ("<|START_THINKING|>", "<|END_THINKING|>")),
)


def template_for(template: Template) -> Template:
    source = _CUT.sub("{%- if false %}", template.source)
    return template.in_dialect(LLAMA_CPP) if source == template.source else _parsed(source)


@lru_cache(maxsize=8)
def _parsed(source: str) -> Template:
    return Template(source).in_dialect(LLAMA_CPP)


def variables_for(given: Mapping[str, Any], template: Template, now: datetime) -> dict[str, Any]:
    """The template's variables: the server's own, overridden by the request's tools and kwargs."""
    own = {
        "datetime": f"{now:%b %d %Y}",
        "date_string": f"{now:%d %b %Y}",
        "enable_thinking": bool(_thought_tags(template)),
    }
    if isinstance(given.get("enable_thinking"), str):
        raise InputError("llama-server refuses enable_thinking as text. Send true or false.")
    if isinstance(preserve := given.get("preserve_reasoning"), bool):
        own |= {name: preserve == sense for name, sense in PRESERVING.items()}
    tools = [_tool(tool, f"tools[{n}]") for n, tool in enumerate(given.get("tools") or ())]
    return own | dict(given) | ({"tools": tools} if tools else {})


def doubts(messages: Sequence[Message]) -> Iterator[str]:
    """Where our prompt may differ from llama-server's, whose own probes we do not match everywhere."""
    if any(isinstance(message.get("content"), list) for message in messages):
        yield "whether llama-server joins a message's parts, which it does for most templates"
    if messages and messages[-1].is_reply and not messages[-1].get("tool_calls"):
        yield "the tags that llama-server puts before a prefill, which differ for a few templates"


def _tool(tool: Any, path: str) -> dict[str, Any]:
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict) or tool.get("type") != "function" or "name" not in function:
        raise InputError(
            f'llama-server refuses {path}. Write it as {{"type": "function", "function": {{"name": …}}}}.'
        )
    usual = {"name": "", "description": "", "parameters": {}}
    return {"type": "function", "function": {k: function.get(k, v) for k, v in usual.items()}}


def messages_for(given: Sequence[MessageLike], template: Template) -> Messages:
    source = template.source
    messages = normalised([_known_fields(m, template) for m in given], template)
    if "<|channel|>" in source:  # gpt-oss
        return list(map(_with_thinking, messages))
    if all(word in source for word in ("[SYSTEM_PROMPT]", "[TOOL_CALLS]", "[ARGS]")):
        return messages if "[CALL_ID]" in source else list(map(_with_parts, _tagged(messages)))
    if "'<|tool_call>call:'" in source and "{#- OpenAI Chat Completions:" not in source:
        return _results_beside_calls(_tagged(messages))  # Gemma 4's first templates
    return messages


def _known_fields(message: MessageLike, template: Template) -> Message:
    kept = Message(role="", content="")
    kept |= {name: message[name] for name in MESSAGE_FIELDS if message.get(name)}
    parts = kept["content"]
    is_text = isinstance(parts, list) and all(isinstance(p, dict) and "text" in p for p in parts)
    if (
        is_text and not any(isinstance(p, Marker) for p in parts) and template.probe().takes_text
    ):  # even if the template could take the parts
        kept["content"] = "\n".join(str(part["text"]) for part in parts).lstrip("\n")
    if isinstance(calls := kept.get("tool_calls"), list):
        kept["tool_calls"] = list(map(_call, calls))
    return kept


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.keys() >= {"name", "arguments"}:
        raise InputError("llama-server needs each tool call's function, with a name and arguments.")
    rebuilt = {"type": "function", "function": {k: function[k] for k in ("name", "arguments")}}
    return rebuilt | ({"id": call["id"]} if call.get("id") else {})


def _tagged(messages: Messages) -> Messages:
    """Tag each text with its path in the request, so that it keeps its origin when it is moved."""
    return tag_input(messages, "messages")


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    if "reasoning_content" not in message:
        return message
    kept = {k: v for k, v in message.items() if k != "content" or "tool_calls" not in message}
    return kept | {"thinking": message["reasoning_content"]}


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] not in ("system", "assistant"):
        return message
    content, thought = message["content"], message.pop("reasoning_content", None)
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {
        "content": [{"type": "thinking", "thinking": thought}] * bool(thought) + parts
    }


def _results_beside_calls(messages: Messages) -> Messages:
    """Merge tool results, and the answer that follows them, into the turn that made the calls."""
    turns: Messages = []
    for message in messages:
        turn = turns[-1] if turns else {}
        is_open = "tool_calls" in turn and "content" not in turn
        if is_open and message["role"] == "tool":
            turn.setdefault("tool_responses", []).append(
                _response(message, turn["tool_calls"], len(turn.get("tool_responses", ())))
            )
        elif message["role"] == "assistant" and "tool_calls" in message:
            turns.append({name: value for name, value in message.items() if name != "content"})
        elif is_open and message["role"] == "assistant" and message["content"]:
            turn["content"] = message["content"]
        else:
            turns.append(message)
    return turns


def _response(result: dict[str, Any], calls: list[Any], number: int) -> dict[str, Any]:
    name = calls[number]["function"]["name"] if number < len(calls) else result.get("tool_call_id")
    response = result["content"]
    try:
        parsed, path = json.loads(response), runs_of(response)[0][1].path
    except (ValueError, TypeError, RecursionError):  # it is plain text
        return {"name": name or "", "response": response}
    return {
        "name": name or "",
        "response": tag_input(plain_data(parsed, path or "A tool's result"), path),
    }


def prefilled(
    opened: Rendered, reply: Mapping[str, Any], path: str, part: str, template: Template
) -> Rendered:
    """Append an assistant prefill, left open in its field `part`. The template never sees this text."""
    thought, content = reply.get("reasoning_content", ""), reply["content"]
    check_text(f"{path}.reasoning_content", thought)
    if not (tags := _thought_tags(template)):
        return _extended(opened, [(content, f"{path}.content")] * (part == "content"))
    start, end = tags
    # The generation prompt may already have opened the reasoning, or closed an empty block of it.
    own = max(
        (span.end for span in opened.spans if span.path and not span.path.endswith("role")),
        default=0,
    )
    found = [at for tag in tags if (at := opened.text.find(tag.strip(), own)) >= 0]
    pieces = [(start, None), (thought, f"{path}.reasoning_content")]
    pieces += [(end, None), (content, f"{path}.content")] * (part == "content")
    return _extended(opened.part(0, min(found, default=len(opened.text))), pieces)


def _extended(rendered: Rendered, pieces: list[tuple[Any, Any]]) -> Rendered:
    text, spans = rendered.text, list(rendered.spans)
    for piece, path in pieces:
        spans += [Span(len(text), len(text) + len(piece), None, path)] * bool(piece)
        text += piece
    return Rendered(text, tuple(spans))


@lru_cache(maxsize=32)
def _thought_tags(template: Template) -> tuple[str, str] | None:
    """The tags that open and close the reasoning, or None if the template has none."""
    for words, tags in _OWN_TAGS:
        if all(word in template.source for word in words):
            return tags
    asks = {"role": "user", "content": "zq7asks"}
    answers = {"role": "assistant", "content": "zq7answer", "reasoning_content": "zq7thought"}

    def after_asking(messages: Messages, **more: Any) -> str:
        chat = messages_for(messages, template)
        return (template.try_render(chat, len(chat) == 1, **TOKENS, **more) or "").partition(
            "zq7asks"
        )[2]

    whole = after_asking([asks, answers], enable_thinking=True)
    if around := re.search(
        r"((?:<\|channel\|>\w+)?[<\[][^<\[]*)zq7thought(.*)zq7answer", whole, re.DOTALL
    ):
        return around[1], around[2]
    openings = "".join(after_asking([asks], enable_thinking=on) for on in (True, False))
    named = re.search(r"</?(\w*(?:think|thought)\w*)>", openings)
    return (f"<{named[1]}>", f"</{named[1]}>") if named else None
