"""Responses from OpenAI's Responses API and Anthropic's Messages, as chat events, and any server's counts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Json = Mapping[str, Any]
_OF_ANTHROPIC = ("message_", "content_block_", "ping")
_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_calls",
}
_DELTAS = {"response.output_text.delta": "content", "response.reasoning_text.delta": "reasoning"}


@dataclass(frozen=True)
class Counts:
    """The tokens that a server reports. What it does not report is None."""

    prompt: int | None = None
    reused: int | None = None
    generated: int | None = None


def is_of_another_api(event: Json) -> bool:
    kind = str(event.get("type"))
    return kind.startswith(("response.", *_OF_ANTHROPIC)) or event.get("object") == "response"


def as_chat_events(events: Sequence[Json]) -> list[Json]:
    """Events in any other shape stay as they are."""
    wholes = [each.get("response", each) for each in events if is_of_another_api(each)]
    if done := [each for each in wholes if isinstance(each, Mapping) and each.get("output")]:
        return list(_of_a_response(done[-1]))
    return [chat for event in events for chat in _of_an_event(event)]


def _delta(reason: str | None = None, **delta: Any) -> Json:
    return {"choices": [{"delta": delta, "finish_reason": reason}]}


def _call(index: int, id: str | None, name: str | None, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return _delta(tool_calls=[{"index": index, "id": id, "function": function}])


def _of_a_response(response: Json) -> Iterator[Json]:
    for index, item in enumerate(response["output"]):
        text = "".join(part.get("text", "") for part in item.get("content") or ())
        if item["type"] == "function_call":
            yield _call(index, item["call_id"], item["name"], item["arguments"])
        else:
            yield _delta(reasoning=text) if item["type"] == "reasoning" else _delta(content=text)
    has_calls = any(item["type"] == "function_call" for item in response["output"])
    yield _delta(
        "length"
        if response.get("status") == "incomplete"
        else "tool_calls"
        if has_calls
        else "stop"
    )


def _of_an_event(event: Json) -> Iterator[Json]:
    kind = event.get("type")
    if kind == "message" and isinstance(event.get("content"), list):
        yield from (_of_a_block(index, block) for index, block in enumerate(event["content"]))
        yield _delta(_REASONS.get(event.get("stop_reason", "")))
    elif kind in ("content_block_start", "content_block_delta"):
        yield _of_a_block(
            event["index"], event.get("delta") or {**event["content_block"], "input": None}
        )
    elif kind == "message_delta":
        yield _delta(_REASONS.get(event["delta"].get("stop_reason")))
    elif kind in _DELTAS:
        yield _delta(**{_DELTAS[kind]: event["delta"]})
    else:
        yield _delta() if is_of_another_api(event) else event


def _of_a_block(index: int, block: Json) -> Json:
    if block["type"] not in ("tool_use", "input_json_delta"):
        return _delta(content=block.get("text"), reasoning=block.get("thinking"))
    whole = "" if block.get("input") is None else json.dumps(block["input"], ensure_ascii=False)
    return _call(index, block.get("id"), block.get("name"), block.get("partial_json", whole))


def counts_in(events: Sequence[Json]) -> Counts:
    """Each API has its own names for them, and a stream may spread them over several events."""
    found: dict[str, int] = {}

    def gather(holder: Any) -> None:
        for name, value in holder.items() if isinstance(holder, Mapping) else ():
            if type(value) is int and value >= 0:
                found[name] = value
            elif name in ("usage", "timings", "message", "response") or name.endswith("_details"):
                gather(value)

    def first(*names: str) -> int | None:
        return next((found[name] for name in names if name in found), None)

    for event in events:
        gather(event)
    prompt = first("prompt_tokens", "prompt_eval_count", "input_tokens")
    if "prompt_n" in found and "cache_n" in found:
        prompt = found["prompt_n"] + found["cache_n"]
    elif prompt is not None:  # Anthropic's input_tokens leaves these out
        prompt += found.get("cache_read_input_tokens", 0) + found.get(
            "cache_creation_input_tokens", 0
        )
    return Counts(
        prompt,
        first("cache_n", "cached_tokens", "cache_read_input_tokens"),
        first("predicted_n", "completion_tokens", "output_tokens", "eval_count"),
    )
