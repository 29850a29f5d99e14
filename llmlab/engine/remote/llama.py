"""llama-server, through the routes that an application would use.

Text goes to its own /completion, which reports the most. A chat goes to its chat route, since only
that applies `response_format`, constrains tool calls, and parses them and the reasoning.
"""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from llmlab.engine.bodies import ignored_settings, read_body
from llmlab.engine.model import Model
from llmlab.engine.prompt import Chat, Prompt
from llmlab.engine.remote.choices import (
    entries_of,
    keep_the_rest,
    note_counts,
    note_ending,
    text_of,
)
from llmlab.engine.remote.dialect import Asked, Conversation, Dialect, Heard, Json, Steps, with_text
from llmlab.engine.remote.llama_tokens import LlamaTokens
from llmlab.engine.remote.record import reported_step
from llmlab.engine.remote.settings import Settings
from llmlab.engine.step import Step
from llmlab.errors import InputError, TemplateError, warn
from llmlab.sampling.settings import SETTINGS, Sampling
from llmlab.stopping.rules import StopKind
from llmlab.templates.environment import LLAMA_CPP
from llmlab.templates.template import Template
from llmlab.tokenizer.token import NO_ID, Token, TokenType

DROPPED = {"tfs_z", "cfg_scale", "cfg_negative_prompt"}  # llmlab's own server still has these
# A stream skips a token that ends mid-character, and in a chat any that adds nothing to the message.
UNSENT = Token(NO_ID, b"", TokenType.UNDEFINED)
CHAT = "/v1/chat/completions"


@dataclass
class Llama(Dialect):
    props: Json

    def prompt(self, asked: Asked) -> Prompt:
        if isinstance(asked, Prompt):
            return asked
        if isinstance(asked, str):
            return Prompt(asked, tuple(self._tokens.tokenize(asked)))
        if isinstance(asked, list):
            tokens = tuple(map(self._tokens.token, asked))
            return Prompt(b"".join(t.piece for t in tokens).decode(errors="replace"), tokens)
        body = {"model": self.name, **asked.body(), "return_tokens": True}
        rendered = self.link.ask("/apply-template", body)
        prompt = self.prompt(rendered["prompt"])
        ids = rendered.get("tokens", prompt.ids)  # which llmlab's own server adds
        return prompt if ids == prompt.ids else replace(self.prompt(ids), text=prompt.text)

    def expected(self, model: Model, chat: Conversation, parse_special: bool = False) -> Prompt:
        return model.request(chat.body(), LLAMA_CPP, parse_special=parse_special)

    def ask(self, asked: Asked, settings: Settings, streaming: bool) -> tuple[Heard, Steps]:
        body, prompt = self._fields(settings) | {"stream": streaming}, self.prompt(asked)
        if isinstance(asked, Conversation):
            return self._ask_chat(asked, prompt, body, settings)
        if not isinstance(asked, Prompt):
            prompt = self.with_origins(prompt, asked)
        body |= {"prompt": prompt.ids or prompt.text, **settings.extra}
        heard = self.hear(prompt, settings, self._stop_ids)
        return heard, self._streamed(body, heard) if streaming else self._whole(body, heard)

    def _ask_chat(
        self, chat: Conversation, prompt: Prompt, body: dict[str, Any], settings: Settings
    ) -> tuple[Heard, Steps]:
        for_tools = chat.fields.get("tools") and self.props.get("chat_template_tool_use")
        template = for_tools or self.props.get("chat_template")
        prompt = self.with_origins(prompt, chat, template)
        if template and not prompt.chat:
            _warn_of_ignored(chat, template)
        # Here an id comes only with a probability. `logprobs` is refused in a stream with tools.
        body |= {"n_probs": self.alternatives or 1, "timings_per_token": body["stream"]}
        body |= {"verbose": True, **chat.body()}  # newer builds then add /completion's reply
        heard = self.hear(prompt, settings, self._stop_ids)
        heard.sent = replace(heard.sent, sampling=self._sampling_under(body))
        send = self._streamed_chat if body["stream"] else self._whole_chat
        return heard, send(body, heard)

    def _fields(self, settings: Settings) -> dict[str, Any]:
        is_ours = str(self.props.get("build_info")).startswith("llmlab")
        known = {*SETTINGS, "stop", "max_tokens", "cache_prompt", "id_slot", "n_keep", "n_discard"}
        body = settings.only(known if is_ours else known - DROPPED, "llama-server")
        if "max_tokens" in body:
            body["n_predict"] = body.pop("max_tokens")
        if "logit_bias" in body:
            body["logit_bias"] = settings.biases(ban=False)
        usual = {"model": self.name, "n_probs": self.alternatives, "return_tokens": True}
        return {**usual, "seed": Sampling().seeded().seed, **body}  # so that it can be repeated

    def _whole(self, body: Json, heard: Heard) -> Steps:
        """This has every id. It lacks the probabilities of a stop string and of part-characters."""
        reply = self.link.ask("/completion", body)
        self._note_ending(reply, heard)
        yield from heard.add_whole(self._steps(reply), reply["content"])
        _note_end_token(heard)

    def _steps(self, reply: Json) -> list[Step]:
        entries = deque(reply.get("completion_probabilities") or ())
        return [
            self._step(id, entries.popleft() if entries and entries[0]["id"] == id else {})
            for id in reply["tokens"]
        ]

    def _whole_chat(self, body: Json, heard: Heard) -> Steps:
        reply = self.link.ask(CHAT, body)
        choice = reply["choices"][0]
        keep_the_rest(reply, choice, heard)
        if native := reply.get("__verbose"):
            self._note_ending(native, heard)
        steps = self._steps(native) if native else self._steps_of(choice)
        yield from heard.add_whole(steps, text_of(choice))
        self._end_chat(choice, native, heard)
        if heard.kind == StopKind.UNKNOWN:
            _tell_endings_apart(heard)

    def _streamed_chat(self, body: Json, heard: Heard) -> Steps:
        last: Json = {}
        native, early = None, ""
        body = {**body, "stream_options": {"include_usage": True}}
        with closing(self.link.events(CHAT, body)) as events:
            for event in (event for event in events if "prompt_progress" not in event):
                choice = (event["choices"] or [{}])[0]
                keep_the_rest(event, choice, heard)
                steps, text = self._steps_of(choice), text_of(choice)
                so_far = event.get("timings", {}).get("predicted_n", 0)
                skipped = [reported_step(UNSENT, "")] * (so_far - len(heard.steps) - len(steps))
                if steps:  # which come with the last of a token's chunks
                    text, early = early + text, ""
                    yield from map(heard.add, with_text([*skipped, *steps], text))
                else:
                    early += text
                    yield from map(heard.add, skipped)
                last = choice if choice.get("finish_reason") else last
                native = event.get("__verbose", native)
        heard.text += early
        if native:
            self._note_ending(native, heard)
        if last:
            self._end_chat(last, native, heard)

    def _steps_of(self, choice: Json) -> list[Step]:
        return [self._step(e["id"], e) for e in entries_of(choice.get("logprobs") or {})]

    def _end_chat(self, choice: Json, native: Json | None, heard: Heard) -> None:
        heard.reported["finish_reason"] = choice["finish_reason"]
        if native:
            _note_end_token(heard)
        else:
            note_counts(heard)
            note_ending(choice, heard, has_own_words=True)

    def _sampling_under(self, body: Json) -> Sampling | None:
        """The defaults that the server reports, under the request's own settings."""
        defaults = self.props.get("default_generation_settings", {}).get("params")
        return _sampling(defaults, body) if defaults else None

    def _streamed(self, body: Json, heard: Heard) -> Steps:
        with closing(self.link.events("/completion", body)) as events:
            for event in (event for event in events if "prompt_progress" not in event):
                ids = [] if event["stop"] else event["tokens"]
                for _ in range(event["tokens_predicted"] - len(heard.steps) - len(ids)):
                    yield heard.add(reported_step(UNSENT, ""))
                entries = {e["id"]: e for e in event.get("completion_probabilities") or ()}
                steps = [self._step(id, entries.get(id, {})) for id in ids]
                text, rules = event["content"], heard.sent.rules
                if rules.words and event["tokens_predicted"] == rules.max_tokens:
                    text = _unsent(heard, steps) or text
                yield from map(heard.add, with_text(steps, text))
                if event["stop"]:
                    self._note_ending(event, heard)
        heard.text += _unsent(heard, [])
        _note_end_token(heard)

    def _step(self, id: int, entry: Json) -> Step:
        entry = entry if self.alternatives else {}
        top = [
            (self._tokens.token(other["id"], bytes(other["bytes"])), _number(other["logprob"]))
            for other in entry.get("top_logprobs", ())
        ]
        logprob = _number(entry["logprob"]) if "logprob" in entry else math.nan
        return reported_step(self._tokens.token(id), "", logprob, top, self._stop_ids)

    def _note_ending(self, reply: Json, heard: Heard) -> None:
        used = reply["generation_settings"]
        limit = used["n_predict"] if used["n_predict"] >= 0 else None
        heard.tokens, heard.prompt_tokens = reply["tokens_predicted"], reply["tokens_evaluated"]
        kinds = {kind.value: kind for kind in (StopKind.EOS, StopKind.WORD, StopKind.LIMIT)}
        heard.kind = kinds.get(reply["stop_type"], StopKind.UNKNOWN)
        if heard.kind == StopKind.LIMIT and reply["truncated"] and heard.tokens != limit:
            heard.kind = StopKind.CONTEXT
        heard.word = reply["stopping_word"] or None
        heard.cache = replace(heard.cache, slot=reply["id_slot"])
        heard.note_timings(reply["timings"])
        rules = replace(heard.sent.rules, words=tuple(used["stop"]), max_tokens=limit)
        heard.sent = replace(heard.sent, sampling=_sampling(used), rules=rules)
        heard.reported |= {
            name: reply[name] for name in ("timings", "generation_settings", "truncated")
        }

    @cached_property
    def _tokens(self) -> LlamaTokens:
        return LlamaTokens(self.link, self.header, {"model": self.name})

    @cached_property
    def _stop_ids(self) -> frozenset[int]:
        """The server names only one of its stop tokens."""
        eos = self._tokens.tokenize(self.props.get("eos_token") or "", add_special=False)
        named = frozenset(token.id for token in eos if len(eos) == 1)
        return named | self.header.stop_ids if self.header else named


def _unsent(heard: Heard, more: Sequence[Step]) -> str:
    """At a limit, the server never sends what it was holding back for a stop string."""
    pieces = (step.token.printed for step in (*heard.steps, *more))
    printed = b"".join(pieces).decode(errors="replace")
    is_cut = any(word in printed for word in heard.sent.rules.words)
    return printed[len(heard.text) :] if printed.startswith(heard.text) and not is_cut else ""


def _note_end_token(heard: Heard) -> None:
    last = heard.steps[-1].token if heard.steps else UNSENT
    heard.token_id = None if last == UNSENT else last.id


def _tell_endings_apart(heard: Heard) -> None:
    """A whole reply lists its end token, and leaves out the tokens of a stop string."""
    last, words = heard.steps[-1].token if heard.steps else None, heard.sent.rules.words
    if heard.reported["finish_reason"] not in ("stop", "tool_calls"):
        return
    if last and len(heard.steps) == heard.tokens:
        heard.kind, heard.token_id = StopKind.EOS, last.id
    elif len(words) == 1 and (last is None or last.printed):
        heard.kind, heard.word = StopKind.WORD, words[0]


def _warn_of_ignored(chat: Conversation, source: str) -> None:
    """As `Model.request` would, from the server's template alone."""
    opens, variables = read_body(chat.body(), LLAMA_CPP)
    with suppress(TemplateError):
        given = (chat.messages, opens, variables, Template(source), True, datetime.now())
        for each in ignored_settings(Chat(*given, LLAMA_CPP, chat.fields)):
            warn(f"{each.why} {each.fix}")


def _number(value: float | None) -> float:
    return -math.inf if value is None else float(value)  # which the server writes as null


def _sampling(used: Json, asked: Json | None = None) -> Sampling | None:
    """None if the server used something that llmlab has no name for."""
    plain: dict[str, Any] = {
        name: float(f"{value:.6g}") if isinstance(value, float) else value  # they were float32
        for name, value in used.items()
        if name in SETTINGS
    }
    plain["logit_bias"] = [(b["token"], _number(b["bias"])) for b in used.get("logit_bias", ())]
    try:
        return Sampling(**plain | {n: v for n, v in (asked or {}).items() if n in SETTINGS})
    except InputError:
        return None
