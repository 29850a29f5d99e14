"""What a client got from a server: raw text, or a message that the server has already parsed."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from llmlab.checks import check_text
from llmlab.errors import InputError
from llmlab.parsing.other_apis import Counts, as_chat_events, counts_in, is_of_another_api
from llmlab.parsing.reply import Problem, Reply, ToolCall
from llmlab.parsing.values import Malformed, whole_value

_NOTE = "A server parsed this reply, so the text that the model wrote is not known."
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_SHAPES = (
    "reply must be raw text, an assistant's message, or a response or a stream from OpenAI's "
    "Chat Completions or Responses, Anthropic's Messages, llama-server or Ollama."
)
Json = Mapping[str, Any]


@dataclass(frozen=True)
class Received:
    """One reply, with what the server said about its end. Either `text` or `message` is set."""

    text: str = ""
    message: Json | None = None
    reason: str | None = None  # "stop", "length" and so on, as OpenAI's finish_reason, or "refused"
    word: str | None = None  # the stop string that ended it
    unread: tuple[str, ...] = ()  # the parts of the response that were left out
    counts: Counts = field(default_factory=Counts)


def received(given: Any) -> Received:
    """Read a reply as a user has it: as text, as a response, or as the events of a stream."""
    if isinstance(given, str):
        check_text("reply", given)
        if not (events := _events_in(given)):
            return Received(given)
    else:
        events = list(given) if isinstance(given, list | tuple) else [given]
        events = [each.model_dump() if hasattr(each, "model_dump") else each for each in events]
    if not events or not all(map(is_from_a_server, events)):
        raise InputError(_SHAPES)
    try:
        return replace(_joined(as_chat_events(events)), counts=counts_in(events))
    except (LookupError, TypeError, AttributeError):
        raise InputError(f"This response is not whole. {_SHAPES}") from None


def _events_in(text: str) -> list[Json]:
    """The JSON in a saved response or stream. It is empty for a model's own text, even JSON."""
    text = re.sub(
        r"\AHTTP/[\d.]+ \d+.*?\n\s*\n", "", text.removeprefix("\ufeff"), flags=re.DOTALL
    ).strip()
    for parts in ([text], stream_lines(text)):
        try:
            values = list(map(json.loads, parts))
        except (ValueError, RecursionError):
            continue
        else:
            values = values[0] if len(values) == 1 and isinstance(values[0], list) else values
            if any(
                isinstance(each, dict) and isinstance(each.get("messages"), list) for each in values
            ):
                raise InputError(
                    "reply holds a request. Give that as the request, and here what came back."
                )
            is_stream = text.startswith(("data:", "event:"))
            return values if is_stream or all(map(is_from_a_server, values)) else []
    if re.match(
        r'(?:data: *)?\{.{0,400}"(?:choices" *: *\[\s*\{|object" *: *"chat\.)', text, re.DOTALL
    ):
        raise InputError(
            "reply starts as a server's response does, but is not valid JSON. Copy all of it."
        )
    return []


def stream_lines(text: str) -> list[str]:
    """The JSON of each event, in server-sent events or in JSON Lines."""
    lines = (line.removeprefix("data:").strip() for line in re.split(r"[\r\n]+", text))
    return [line for line in lines if line not in ("", "[DONE]") and not re.match(":|event:", line)]


def is_from_a_server(event: Any) -> bool:
    if not isinstance(event, Mapping):
        return False
    choices, error = event.get("choices"), event.get("error")
    return bool(
        (isinstance(choices, list) and all(map(_is_a_choice, choices)))
        or (
            "done" in event and (isinstance(event.get("message"), Mapping) or "model" in event)
        )  # Ollama
        or (
            "content" in event and ("stop_type" in event or isinstance(event.get("stop"), bool))
        )  # llama-server
        or event.get("role") == "assistant"
        or is_of_another_api(event)
        or (isinstance(error, Mapping) and "message" in error and len(event) == 1 < len(error))
    )


def _is_a_choice(choice: Any) -> bool:
    parts = {"message", "delta", "finish_reason"}
    return isinstance(choice, Mapping) and bool(choice.keys() & parts)


def _joined(events: list[Json]) -> Received:
    texts: dict[str, list[str]] = {"content": [], "reasoning_content": []}
    calls: list[dict[str, Any]] = []
    places: dict[int, int] = {}
    is_parsed, reason, word, unread = False, None, None, set()
    for event in events:
        if error := event.get("error"):
            said = str(error.get("message") if isinstance(error, Mapping) else error)
            if unparsed := re.match(r"Failed to parse input at pos \d+: ", said):  # llama-server's
                return Received(said[unparsed.end() :], reason="refused")
            raise InputError(f"This response is an error, and holds no reply: {said:.300}")
        for place, choice in enumerate(event.get("choices", [event])):
            if choice.get("index", place) not in (0, None):
                unread.add("the response's other choices")
                continue
            message = choice if "role" in choice else choice.get("message", choice.get("delta"))
            is_parsed |= message is not None
            raw = next(
                (choice[name] for name in ("text", "response", "content") if name in choice), ""
            )
            message = (
                {"content": raw, "thinking": choice.get("thinking")} if message is None else message
            )
            texts["content"].append(_text_of(message.get("content"), unread))
            texts["reasoning_content"].append(next(filter(None, map(message.get, _THOUGHTS)), ""))
            for call in message.get("tool_calls") or ():
                add_call(calls, places, call, is_whole="delta" not in choice)
            ending = {"limit": "length", "eos": "stop", "word": "stop"}.get(choice.get("stop_type"))
            reason = choice.get("finish_reason") or choice.get("done_reason") or ending or reason
            cause = choice.get("stopping_word") or choice.get("stop_reason")
            word = cause if isinstance(cause, str) and "role" not in choice else word
    whole = {name: "".join(pieces) for name, pieces in texts.items()}
    check_text("reply", "".join(whole.values()))
    if is_parsed or whole["reasoning_content"]:
        return Received("", {**whole, "tool_calls": calls}, reason, word, tuple(sorted(unread)))
    return Received(whole["content"], None, reason, word, tuple(sorted(unread)))


def _text_of(content: Any, unread: set[str]) -> str:
    if not isinstance(content, list):
        return content or ""
    unread |= {f"the reply's {part['type']!s:.40} part" for part in content if "text" not in part}
    return "".join(part.get("text", "") for part in content)


def add_call(
    calls: list[dict[str, Any]], places: dict[int, int], piece: Json, is_whole: bool
) -> None:
    """Add a tool call, or a streamed piece of one. `places` maps a piece's index to its call.

    Some servers give every call the same index, or none, so a new id also starts a new call.
    """
    index, id = piece.get("index") or 0, piece.get("id")
    known = calls[places[index]] if index in places else None
    if is_whole or known is None or (id and known.get("id", id) != id):
        places[index] = len(calls)
        calls.append({})
    call = calls[places[index]]
    call |= {name: v for name, v in piece.items() if v and name not in ("index", "function")}
    if more := piece.get("function"):
        function = call.setdefault("function", {"name": "", "arguments": ""})
        function["name"] = more.get("name") or function["name"]
        arguments = more.get("arguments") or ""
        function["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)


def reported_reply(message: Json) -> Reply:
    """From an assistant's message in OpenAI's format, or in Ollama's."""
    reasoning = str(next(filter(None, map(message.get, _THOUGHTS)), ""))
    calls, problems = [], []
    for number, call in enumerate(message.get("tool_calls") or ()):
        function = call.get("function") or {}
        given = function.get("arguments") or {}
        try:
            arguments = whole_value(given) if isinstance(given, str) else given
            if not isinstance(arguments, Mapping):
                raise Malformed(0, "they are not an object")
        except Malformed as fault:
            why = f"The arguments of tool_calls[{number}] do not parse: {fault}."
            problems.append(Problem("tool-call-malformed", fault.at, why))
            continue
        id, name = (str(each or "") for each in (call.get("id"), function.get("name")))
        written = given if isinstance(given, str) else ""
        calls.append(ToolCall(id, name, dict(arguments), written=written))
    return Reply(str(message.get("content") or ""), reasoning, calls, problems, notes=(_NOTE,))
