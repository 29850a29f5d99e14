"""A server with OpenAI's API, and its replies. vLLM adds a few fields and routes, which are used too."""

import math
import re
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llmlab.client.api import (
    Api,
    Conversation,
    Input,
    Json,
    Response,
    Settings,
    Steps,
    reported_step,
    with_text,
)
from llmlab.errors import InputError, ServerError, UnsupportedError, warn
from llmlab.parsing.reported import add_call
from llmlab.prompts.cache_use import CacheUse
from llmlab.prompts.header import as_prompt
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import BESIDE_THE_TEXT
from llmlab.records.step import Step
from llmlab.stopping import StopKind
from llmlab.tokenizer.token import NO_ID, Token, TokenType

STANDARD = {"temperature", "top_p", "seed", "stop", "max_tokens", "logit_bias"}
STANDARD |= {"presence_penalty", "frequency_penalty"}
VLLM = {name: name for name in ("top_k", "min_p", "ignore_eos")}
VLLM |= {"repeat_penalty": "repetition_penalty", "extra_stop_ids": "stop_token_ids"}
OF_TOOLS = ("tool_choice", "parallel_tool_calls")
BAN = -100  # the lowest bias that the API takes
UNLIKELY = -9999  # in place of a log-probability, for a token that is not among the top 20
COMMON_CAP = 5  # the most alternatives that many servers allow


@dataclass
class OpenAIApi(Api):
    base: str  # what comes before /chat/completions: "/v1", or nothing
    is_vllm: bool = False
    # Learnt from the server's refusals: its name for the token limit, and its cap on alternatives.
    limit_name: str = "max_tokens"
    cap: int | None = None

    def prompt(self, given: Input) -> Prompt:
        if isinstance(given, Prompt):
            return given
        if not self.is_vllm:
            raise UnsupportedError(
                "OpenAI's API has no way to ask for a prompt's tokens. With a header, a run still "
                "warns if the server counts another number of them."
            )
        ids = given
        if not isinstance(ids, list):
            body = given.prompt_body() if isinstance(given, Conversation) else {"prompt": given}
            counted = self.connection.ask("/tokenize", {"model": self.name, **body})
            ids, self.n_ctx = counted["tokens"], self.n_ctx or counted.get("max_model_len")
        text = self.connection.ask("/detokenize", {"model": self.name, "tokens": ids})["prompt"]
        return Prompt(text, tuple(self._token(id, b"") for id in ids))

    def ask(self, given: Input, settings: Settings, streaming: bool) -> tuple[Response, Steps]:
        body = self._fields(settings) | {"stream": streaming}
        if "response_format" in body and not (self.is_vllm or isinstance(given, Conversation)):
            raise InputError("This server reads json_schema only beside messages. Send those.")
        prompt, is_assumed = self._prompt_on_record(given)
        if isinstance(given, Conversation):
            body |= given.body()
        else:
            body["prompt"] = (given.ids or given.text) if isinstance(given, Prompt) else given
            # With no limit, this route stops after 16 tokens. vLLM does so even for null.
            is_counted = prompt.tokens and not is_assumed
            room = max(self.n_ctx - len(prompt.tokens), 1) if self.n_ctx and is_counted else None
            body.setdefault("max_tokens", room)
        response = self.new_response(
            prompt, settings, self.header.stop_ids if self.header else frozenset()
        )
        response.request = replace(response.request, is_prompt_assumed=is_assumed)
        return response, self._reply(body, settings.extra, response)

    def _reply(self, body: Json, extra: Json, response: Response) -> Steps:
        """Send the request. If the server refuses `logprobs` or `max_tokens`, adjust that and try again."""
        is_chat, send = "messages" in body, self._streamed if body["stream"] else self._whole
        path = f"{self.base}/chat/completions" if is_chat else f"{self.base}/completions"
        most = self.alternatives if self.cap is None else self.cap
        limit_name = self.limit_name if is_chat else "max_tokens"
        while True:
            fields = {limit_name if name == "max_tokens" else name: v for name, v in body.items()}
            if most:
                fields |= (
                    {"logprobs": True, "top_logprobs": most} if is_chat else {"logprobs": most}
                )
            try:
                yield from send(path, fields | dict(extra), response)
                break
            except ServerError as error:
                said = str(error) if error.status in (400, 403, 422) else ""
                if most and re.search(r"log_?probs", said, re.IGNORECASE):
                    most = COMMON_CAP if most > COMMON_CAP else 0
                elif is_chat and "max_tokens" in fields and "max_completion_tokens" in said:
                    limit_name = "max_completion_tokens"
                else:
                    raise
        self.limit_name = limit_name if is_chat else self.limit_name
        if most < self.alternatives:
            self._note_cap(most, response)

    def _note_cap(self, most: int, response: Response) -> None:
        has = f"at most {most}" if most else "no probabilities"
        note = f"The server refuses {self.alternatives} alternatives, so each token has {has}."
        response.notes.append(note)
        if self.cap != most:
            self.cap = most
            warn(note)

    def _prompt_on_record(self, given: Input) -> tuple[Prompt, bool]:
        """The prompt to record in the run, and whether it is only assumed to be the server's."""
        if isinstance(given, Prompt):
            return given, False
        if self.is_vllm:
            return self.with_origins(self.prompt(given), given), False
        if self.header and isinstance(given, Conversation):
            return self.expected(self.header, given, parse_special=True), True
        if self.header and not isinstance(given, Conversation):
            return as_prompt(self.header, given), isinstance(given, str)
        tokens = tuple(self._token(id, b"") for id in given) if isinstance(given, list) else ()
        return Prompt(given if isinstance(given, str) else "", tokens), False

    def _fields(self, settings: Settings) -> dict[str, Any]:
        names = {name: name for name in (*STANDARD, *OF_TOOLS, "json_schema")}
        names |= VLLM if self.is_vllm else {}
        given = settings.only(names, "vLLM" if self.is_vllm else "OpenAI's API")
        if any(isinstance(key, str) for key, _ in settings.biases(BAN)):
            raise InputError("On this server, logit_bias takes ids and not text.")
        if "logit_bias" in given:
            given["logit_bias"] = {str(id): amount for id, amount in settings.biases(BAN)}
        body = with_response_format({names[name]: value for name, value in given.items()})
        return body | {"model": self.name} | ({"return_token_ids": True} if self.is_vllm else {})

    def _whole(self, path: str, body: Json, response: Response) -> Steps:
        reply = self.connection.ask(path, body)
        choice = reply["choices"][0]
        note_other_fields(reply, choice, response)
        yield from response.add_whole(
            self._steps(choice, response.request.rules.ids), choice_text(choice)
        )
        note_counts(response)
        note_ending(choice, response, self._has_own_stop_strings(reply))

    def _streamed(self, path: str, body: Json, response: Response) -> Steps:
        last: Json = {}
        body = {**body, "stream_options": {"include_usage": True}}
        with closing(self.connection.events(path, body)) as events:
            for event in events:
                choice = (event.get("choices") or [{}])[0]
                note_other_fields(event, choice, response)
                steps = self._steps(choice, response.request.rules.ids)
                yield from map(response.add, with_text(steps, choice_text(choice)))
                last = event if choice.get("finish_reason") else last
        note_counts(response)
        if last:
            note_ending(last["choices"][0], response, self._has_own_stop_strings(last))

    def _has_own_stop_strings(self, reply: Json) -> bool:
        """Whether this is Ollama, even behind a gateway. It also stops on its Modelfile's strings."""
        return reply.get("system_fingerprint") == "fp_ollama"

    def _steps(self, choice: Json, stop_ids: frozenset[int]) -> list[Step]:
        """A step for each token of a choice. With no probabilities and no ids, all its text is one step."""
        entries, ids = entries_of(choice.get("logprobs") or {}), choice.get("token_ids") or []
        if not entries and (ids or choice_text(choice)):
            pieces = [""] * len(ids) if len(ids) > 1 else [choice_text(choice)]
            entries = [{"token": piece, "logprob": None} for piece in pieces]
        if len(ids) == len(entries):
            entries = [{**entry, "id": id} for entry, id in zip(entries, ids, strict=True)]
        steps = []
        for entry in entries:
            token, logprob = self._pair(entry)
            others = map(self._pair, entry.get("top_logprobs") or ())
            top = sorted((p for p in others if not math.isnan(p[1])), key=lambda p: -p[1])
            top = [(token if (t.piece, p) == (token.piece, logprob) else t, p) for t, p in top]
            steps.append(reported_step(token, "", logprob, top, stop_ids))
        return steps

    def _pair(self, entry: Json) -> tuple[Token, float]:
        piece = bytes(entry.get("bytes") or ()) or entry["token"].encode(errors="replace")
        is_known = entry["logprob"] is not None and entry["logprob"] > UNLIKELY
        logprob = float(entry["logprob"]) if is_known else math.nan
        return self._token(entry.get("id", NO_ID), piece), logprob

    def _token(self, id: int, piece: bytes) -> Token:
        if self.header and 0 <= id < len(self.header.tokenizer):
            return self.header.tokenizer.tokens([id])[0]
        return self._by_piece.get(piece) or Token(id, piece, TokenType.UNDEFINED)

    @cached_property
    def _by_piece(self) -> dict[bytes, Token]:
        """The header's tokens by piece. Where two share one, as a letter and its byte do, the later wins."""
        if self.header is None:
            return {}
        tokens = self.header.tokenizer.tokens(range(len(self.header.tokenizer)))
        return {token.piece: token for token in tokens if token.piece}


def with_response_format(body: dict[str, Any]) -> dict[str, Any]:
    """The same fields, with any `json_schema` as OpenAI's API takes it."""
    if "json_schema" in body:
        named = {"name": "reply", "schema": body.pop("json_schema")}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    return body


def entries_of(logprobs: Json) -> list[Json]:
    """A choice's log-probabilities, one entry a token as in the chat route. The older route has lists."""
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
        calls = response.reported.setdefault("tool_calls", [])
        add_call(calls, response.calls, call, is_whole="message" in choice)


def note_counts(response: Response) -> None:
    usage = response.reported.get("usage", {})
    response.prompt_tokens = usage.get("prompt_tokens")
    response.tokens = usage.get("completion_tokens")
    reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if "timings" in response.reported:
        response.note_timings(response.reported["timings"])
    elif reused is not None and response.prompt_tokens:
        response.cache = CacheUse(reused, response.prompt_tokens - reused)


def note_ending(choice: Json, response: Response, has_own_stop_strings: bool = False) -> None:
    """Work out which rule ended the reply, from a `finish_reason` that is often ambiguous.

    "stop" is an end token or a stop string, and "length" is the token limit or a full context.
    `has_own_stop_strings` is for a server that may add some which the request did not give.
    """
    reason, cause = choice["finish_reason"], choice.get("stop_reason")
    rules = response.request.rules
    response.reported["finish_reason"] = reason
    last = response.steps[-1].token.id if response.steps else None
    # Only llama-server reports timings, and it too may have stop strings of its own.
    has_no_words = not (rules.words or has_own_stop_strings or "timings" in response.reported)
    if reason == "length":
        length = (response.prompt_tokens or 0) + (response.tokens or 0)
        is_full = length >= (response.request.n_ctx or math.inf)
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
