"""A server with OpenAI's API. vLLM adds a few fields and routes to it, and those are used too."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llmlab.engine.prompt import Prompt, as_prompt
from llmlab.engine.remote.dialect import Asked, Conversation, Dialect, Heard, Steps
from llmlab.engine.remote.record import ReportedUse, reported_step
from llmlab.engine.remote.settings import Settings
from llmlab.engine.step import Step
from llmlab.errors import InputError, UnsupportedError
from llmlab.stopping.rules import StopKind
from llmlab.tokenizer.token import NO_ID, Token, TokenType

Json = Mapping[str, Any]
STANDARD = {"temperature", "top_p", "seed", "stop", "max_tokens", "logit_bias"}
STANDARD |= {"presence_penalty", "frequency_penalty"}
VLLM = {name: name for name in ("top_k", "min_p", "ignore_eos")}
VLLM |= {"repeat_penalty": "repetition_penalty", "extra_stop_ids": "stop_token_ids"}
BAN = -100  # the lowest bias that the API takes
BESIDE_THE_TEXT = ("reasoning_content", "reasoning", "refusal", "tool_calls")


@dataclass
class Compatible(Dialect):
    is_vllm: bool

    def prompt(self, asked: Asked) -> Prompt:
        if isinstance(asked, Prompt):
            return asked
        if not self.is_vllm:
            raise UnsupportedError(
                "OpenAI's API has no way to ask for a prompt's tokens. With a header, a run still "
                "warns if the server counts another number of them."
            )
        ids = asked
        if not isinstance(ids, list):
            given = asked.body() if isinstance(asked, Conversation) else {"prompt": asked}
            ids = self.link.ask("/tokenize", {"model": self.name, **given})["tokens"]
        text = self.link.ask("/detokenize", {"model": self.name, "tokens": ids})["prompt"]
        return Prompt(text, tuple(self._token(id, b"") for id in ids))

    def ask(self, asked: Asked, settings: Settings, streaming: bool) -> tuple[Heard, Steps]:
        """It always streams, since that reports no less."""
        body, most = self._fields(settings), self.alternatives
        if isinstance(asked, Conversation):
            path = "/v1/chat/completions"
            body |= asked.body() | ({"logprobs": True, "top_logprobs": most} if most else {})
        else:
            path, given = (
                "/v1/completions",
                (asked.ids or asked.text) if isinstance(asked, Prompt) else asked,
            )
            # Without a null limit, this route would stop after 16 tokens.
            body = {"max_tokens": None, **body, "prompt": given} | (
                {"logprobs": most} if most else {}
            )
        prompt, is_assumed = self._prompt_on_record(asked)
        heard = self.hear(prompt, settings, self.header.stop_ids if self.header else frozenset())
        heard.sent = replace(heard.sent, is_prompt_assumed=is_assumed)
        return heard, self._streamed(path, {**body, **settings.extra}, heard)

    def _prompt_on_record(self, asked: Asked) -> tuple[Prompt, bool]:
        if isinstance(asked, Prompt):
            return asked, False
        if self.is_vllm:
            return self.with_origins(self.prompt(asked), asked), False
        if self.header is None:
            ids = asked if isinstance(asked, list) else []
            return Prompt(
                asked if isinstance(asked, str) else "", tuple(self._token(id, b"") for id in ids)
            ), False
        if isinstance(asked, Conversation):
            return asked.under(self.header, parse_special=True), True
        return as_prompt(self.header, asked), isinstance(asked, str)

    def _fields(self, settings: Settings) -> dict[str, Any]:
        names = {name: name for name in STANDARD} | (VLLM if self.is_vllm else {})
        given = settings.only(names, "vLLM" if self.is_vllm else "OpenAI's API")
        if any(isinstance(key, str) for key, _ in settings.biases(BAN)):
            raise InputError("On this server, logit_bias takes ids and not text.")
        if "logit_bias" in given:
            given["logit_bias"] = {str(id): amount for id, amount in settings.biases(BAN)}
        body = {names[name]: value for name, value in given.items()}
        body |= {"model": self.name, "stream": True, "stream_options": {"include_usage": True}}
        return body | ({"return_token_ids": True} if self.is_vllm else {})

    def _streamed(self, path: str, body: Json, heard: Heard) -> Steps:
        last: Json = {}
        with closing(self.link.events(path, body)) as events:
            for event in events:
                heard.reported |= {
                    name: event[name] for name in ("usage", "timings") if event.get(name)
                }
                for choice in event["choices"][:1]:
                    _keep_the_rest(choice.get("delta") or {}, heard)
                    yield from map(heard.add, self._steps(choice, heard.sent.rules.ids))
                    last = choice if choice.get("finish_reason") else last
        _note_counts(heard)
        if last:
            _note_ending(last, heard)

    def _steps(self, choice: Json, stop_ids: frozenset[int]) -> Iterator[Step]:
        """A chunk may have several tokens. Its text goes with the last."""
        text = choice.get("text") or (choice.get("delta") or {}).get("content") or ""
        entries, ids = _entries(choice.get("logprobs") or {}), choice.get("token_ids") or []
        if not entries:
            pieces = [*[""] * (len(ids) - 1), text] if ids or text else []
            entries = [{"token": piece, "logprob": math.nan} for piece in pieces]
        if len(ids) == len(entries):
            entries = [{**entry, "id": id} for entry, id in zip(entries, ids, strict=True)]
        for place, entry in enumerate(entries, start=1):
            token, logprob = self._pair(entry)
            top = sorted(map(self._pair, entry.get("top_logprobs") or ()), key=lambda p: -p[1])
            top = [(token if (t.piece, p) == (token.piece, logprob) else t, p) for t, p in top]
            yield reported_step(token, text * (place == len(entries)), logprob, top, stop_ids)

    def _pair(self, entry: Json) -> tuple[Token, float]:
        piece = bytes(entry.get("bytes") or ()) or entry["token"].encode(errors="replace")
        logprob = math.nan if entry["logprob"] is None else float(entry["logprob"])
        return self._token(entry.get("id", NO_ID), piece), logprob

    def _token(self, id: int, piece: bytes) -> Token:
        if self.header and 0 <= id < len(self.header.tokenizer):
            return self.header.tokenizer.tokens([id])[0]
        return self._by_piece.get(piece) or Token(id, piece, TokenType.UNDEFINED)

    @cached_property
    def _by_piece(self) -> dict[bytes, Token]:
        """Where two tokens have one piece, as a letter and its byte do, the later is the usual one."""
        tokens = (
            self.header.tokenizer.tokens(range(len(self.header.tokenizer))) if self.header else []
        )
        return {token.piece: token for token in tokens if token.piece}


def _entries(logprobs: Json) -> list[Json]:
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


def _keep_the_rest(delta: Json, heard: Heard) -> None:
    for name in BESIDE_THE_TEXT:
        if more := delta.get(name):
            heard.reported[name] = heard.reported.get(name, more[:0]) + more


def _note_counts(heard: Heard) -> None:
    usage = heard.reported.get("usage", {})
    heard.prompt_tokens, heard.tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
    reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if "timings" in heard.reported:
        heard.note_timings(heard.reported["timings"])
    elif reused is not None and heard.prompt_tokens:
        heard.cache = ReportedUse(reused, heard.prompt_tokens - reused)


def _note_ending(choice: Json, heard: Heard) -> None:
    """The API has one word for an end token and a stop string, and one for a limit and a full context."""
    reason, rules, cause = choice["finish_reason"], heard.sent.rules, choice.get("stop_reason")
    heard.reported["finish_reason"] = reason
    last = heard.steps[-1].token.id if heard.steps else None
    if reason == "length":
        is_full = (heard.prompt_tokens or 0) + (heard.tokens or 0) >= (heard.sent.n_ctx or math.inf)
        heard.kind = (
            StopKind.CONTEXT if is_full and heard.tokens != rules.max_tokens else StopKind.LIMIT
        )
    elif reason == "stop" and isinstance(cause, str):
        heard.kind, heard.word = StopKind.WORD, cause
    elif reason in ("stop", "tool_calls") and (
        "stop_reason" in choice or not rules.words or last in rules.ids
    ):
        heard.kind, heard.token_id = StopKind.EOS, last if last in rules.ids else cause
    else:
        heard.kind = StopKind.UNKNOWN
