"""llama-server, through its own routes, which report more than those that copy OpenAI's."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llmlab.engine.prompt import Prompt
from llmlab.engine.remote.dialect import Asked, Conversation, Dialect, Heard, Json, Steps, with_text
from llmlab.engine.remote.llama_tokens import LlamaTokens
from llmlab.engine.remote.record import reported_step
from llmlab.engine.remote.settings import Settings
from llmlab.engine.step import Step
from llmlab.errors import InputError
from llmlab.sampling.settings import SETTINGS, Sampling
from llmlab.stopping.rules import StopKind
from llmlab.tokenizer.token import NO_ID, Token, TokenType

DROPPED = {"tfs_z", "cfg_scale", "cfg_negative_prompt"}  # llmlab's own server still has these
UNSENT = Token(NO_ID, b"", TokenType.UNDEFINED)  # a stream skips a token that ends mid-character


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

    def ask(self, asked: Asked, settings: Settings, streaming: bool) -> tuple[Heard, Steps]:
        body, prompt = self._fields(settings), self.prompt(asked)
        if not isinstance(asked, Prompt):
            template = self.props.get("chat_template") if isinstance(asked, Conversation) else None
            prompt = self.with_origins(prompt, asked, template)
        body |= {"prompt": prompt.ids or prompt.text, "stream": streaming, **settings.extra}
        heard = self.hear(prompt, settings, self._stop_ids)
        return heard, self._streamed(body, heard) if streaming else self._whole(body, heard)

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
        entries = deque(reply.get("completion_probabilities") or ())
        steps = [
            self._step(id, entries.popleft() if entries and entries[0]["id"] == id else {})
            for id in reply["tokens"]
        ]
        yield from heard.add_whole(steps, reply["content"])
        _note_end_token(heard)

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
        heard.reported = {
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
    heard.token_id = heard.steps[-1].token.id if heard.steps else None


def _number(value: float | None) -> float:
    return -math.inf if value is None else float(value)  # which the server writes as null


def _sampling(used: Json) -> Sampling | None:
    """None if the server used something that llmlab has no name for."""
    plain: dict[str, Any] = {
        name: float(f"{value:.6g}") if isinstance(value, float) else value  # they were float32
        for name, value in used.items()
        if name in SETTINGS
    }
    plain["logit_bias"] = [(b["token"], _number(b["bias"])) for b in used.get("logit_bias", ())]
    try:
        return Sampling(**plain)
    except InputError:
        return None
