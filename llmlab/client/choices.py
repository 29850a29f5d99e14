"""Reading a reply, or one chunk of it, in the shapes of OpenAI's API."""

import json
import math
from typing import Any

from llmlab.client.api import Json, Response
from llmlab.prompts.cache_use import CacheUse
from llmlab.stopping import StopKind

BESIDE_THE_TEXT = ("reasoning_content", "reasoning", "refusal")


def entries_of(logprobs: Json) -> list[Json]:
    """In the chat route's shape. The older route has a list for each fact."""
    if not logprobs.get("tokens"):
        return logprobs.get("content") or []
    tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
    return [
        {"token": token, "logprob": own}
        | {"top_logprobs": [{"token": t, "logprob": p} for t, p in (top or {}).items()]}
        for token, own, top in zip(
            logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True
        )
    ]


def _message(choice: Json) -> Json:
    return choice.get("message") or choice.get("delta") or {}


def choice_text(choice: Json) -> str:
    return choice.get("text") or _message(choice).get("content") or ""


def note_other_fields(reply: Json, choice: Json, response: Response) -> None:
    if any((reply.get("usage") or {}).values()):  # Ollama writes zeros until it has counted
        response.reported["usage"] = reply["usage"]
    if reply.get("timings"):
        response.reported["timings"] = reply["timings"]
    for name in BESIDE_THE_TEXT:
        if more := _message(choice).get(name):
            response.reported[name] = response.reported.get(name, "") + more
    for call in _message(choice).get("tool_calls") or ():
        _add_call(call, response, is_whole="message" in choice)


def _add_call(piece: Json, response: Response, is_whole: bool) -> None:
    """A stream sends each call in pieces, which its index ties together.

    Some servers give every call the same index, or none, so a new id also starts a new call.
    """
    calls: list[dict[str, Any]] = response.reported.setdefault("tool_calls", [])
    index, id = piece.get("index") or 0, piece.get("id")
    known = calls[response.calls[index]] if index in response.calls else None
    if is_whole or known is None or (id and known.get("id", id) != id):
        response.calls[index] = len(calls)
        calls.append({})
    call = calls[response.calls[index]]
    call |= {name: v for name, v in piece.items() if v and name not in ("index", "function")}
    if more := piece.get("function"):
        function = call.setdefault("function", {"name": "", "arguments": ""})
        function["name"] = more.get("name") or function["name"]
        arguments = more.get("arguments") or ""
        function["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)


def note_counts(response: Response) -> None:
    usage = response.reported.get("usage", {})
    response.prompt_tokens, response.tokens = (
        usage.get("prompt_tokens"),
        usage.get("completion_tokens"),
    )
    reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if "timings" in response.reported:
        response.note_timings(response.reported["timings"])
    elif reused is not None and response.prompt_tokens:
        response.cache = CacheUse(reused, response.prompt_tokens - reused)


def note_ending(choice: Json, response: Response, has_own_words: bool = False) -> None:
    """The API has one word for an end token and a stop string, and one for a limit and a full context.

    `has_own_words` is for a server that may have stop strings which the request did not give.
    """
    reason, rules, cause = (
        choice["finish_reason"],
        response.request.rules,
        choice.get("stop_reason"),
    )
    response.reported["finish_reason"] = reason
    last = response.steps[-1].token.id if response.steps else None
    # llama-server is one of those, and is what reports timings.
    has_no_words = not (rules.words or has_own_words or "timings" in response.reported)
    if reason == "length":
        is_full = (response.prompt_tokens or 0) + (response.tokens or 0) >= (
            response.request.n_ctx or math.inf
        )
        response.kind = (
            StopKind.CONTEXT if is_full and response.tokens != rules.max_tokens else StopKind.LIMIT
        )
    elif reason == "stop" and isinstance(cause, str):
        response.kind, response.word = StopKind.WORD, cause
    elif reason in ("stop", "tool_calls") and (
        "stop_reason" in choice or has_no_words or last in rules.ids
    ):
        response.kind, response.token_id = StopKind.EOS, last if last in rules.ids else cause
    else:
        response.kind = StopKind.UNKNOWN
