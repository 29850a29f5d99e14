"""llama-server, through the routes that an application would use.

Text goes to its own /completion, which reports the most. A chat goes to its chat route, since only
that applies `response_format`, constrains tool calls, and parses them and the reasoning.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from llmlab.checks import one_or_many
from llmlab.client.api import (
    OF_A_CHAT,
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
from llmlab.client.connection import Connection
from llmlab.client.openai import (
    choice_text,
    entries_of,
    note_counts,
    note_ending,
    note_other_fields,
)
from llmlab.errors import InputError, TemplateError, UnsupportedError, warn
from llmlab.model import Model
from llmlab.prompts.body import ignored_settings, read_body
from llmlab.prompts.images import image_parts
from llmlab.prompts.prompt import Chat, Prompt
from llmlab.records.step import Step
from llmlab.sampling.chain import Sampling
from llmlab.sampling.settings import SETTINGS
from llmlab.stopping import StopKind
from llmlab.templates.environment import LLAMA_CPP
from llmlab.templates.template import Template
from llmlab.tokenizer.token import NO_ID, Token, TokenType

DROPPED = {"tfs_z", "cfg_scale", "cfg_negative_prompt"}  # llama-server lacks these; ours has them
# A stream skips a token that ends mid-character, and in a chat any that adds no message text.
UNSENT = Token(NO_ID, b"", TokenType.UNDEFINED)
CHAT = "/v1/chat/completions"


class LlamaTokens:
    """Turns a llama-server's ids into tokens: from the header if there is one, or else by asking."""

    def __init__(
        self, connection: Connection, header: Model | None, route: Mapping[str, str]
    ) -> None:
        self._connection, self._header, self._route = connection, header, route
        self._known: dict[int, Token] = {}

    def tokenize(self, text: str, add_special: bool = True) -> list[Token]:
        """Tokenize on the server. Its own pieces are kept, so that a header that differs shows up."""
        tokens = []
        for entry in self._tokenize(text, add_special=add_special, with_pieces=True):
            id, piece = entry["id"], entry["piece"]
            piece = piece.encode() if isinstance(piece, str) else bytes(piece)
            ours = self._from_header(id)
            tokens.append(ours if ours and ours.piece == piece else self._learn(id, piece))
        return tokens

    def token(self, id: int, printed: bytes = b"") -> Token:
        """The token for an id. Its `printed` bytes save a request, but a control token prints none."""
        if token := self._from_header(id) or self._known.get(id):
            return token
        body = {**self._route, "tokens": [id]}
        piece = printed or self._connection.ask("/detokenize", body)["content"].encode()
        if not printed and "\ufffd".encode() in piece:  # part of a character, whose bytes are lost
            return Token(id, b"", TokenType.UNDEFINED)
        return self._learn(id, piece)

    def _from_header(self, id: int) -> Token | None:
        if self._header and 0 <= id < len(self._header.tokenizer):
            return self._header.tokenizer.tokens([id])[0]
        return None

    def _learn(self, id: int, piece: bytes) -> Token:
        if id not in self._known:
            text = piece.decode(errors="replace")
            # Only a control token is read differently with `parse_special` off.
            is_control = (
                len(text) > 2
                and text[0] in "<["
                and (self._tokenize(text) != self._tokenize(text, parse_special=False))
            )
            self._known[id] = Token(
                id, piece, TokenType.CONTROL if is_control else TokenType.NORMAL
            )
        return self._known[id]

    def _tokenize(self, text: str, **options: bool) -> list[Any]:
        return self._connection.ask("/tokenize", {**self._route, "content": text, **options})[
            "tokens"
        ]


@dataclass
class LlamaServerApi(Api):
    props: Json

    def prompt(self, given: Input) -> Prompt:
        if isinstance(given, Prompt):
            return given
        if isinstance(given, str):
            return Prompt(given, tuple(self._tokens.tokenize(given)))
        if isinstance(given, list):
            tokens = tuple(map(self._tokens.token, given))
            return Prompt(b"".join(t.piece for t in tokens).decode(errors="replace"), tokens)
        body = {"model": self.name, **given.body(), "return_tokens": True}
        rendered = self.connection.ask("/apply-template", body)
        prompt = self.prompt(rendered["prompt"])
        if any(image_parts(given.messages)):
            return replace(
                prompt, notes=("The server does not show an image's tokens, so these lack it.",)
            )
        ids = rendered.get("tokens", prompt.ids)  # which llmlab's own server adds
        return prompt if ids == prompt.ids else replace(self.prompt(ids), text=prompt.text)

    def expected(self, model: Model, chat: Conversation, parse_special: bool = False) -> Prompt:
        return model.request(chat.body(), LLAMA_CPP, parse_special=parse_special)

    def ask(self, given: Input, settings: Settings, streaming: bool) -> tuple[Response, Steps]:
        body, prompt = self._fields(settings) | {"stream": streaming}, self.prompt(given)
        if isinstance(given, Conversation):
            return self._ask_chat(given, prompt, body, settings)
        if not isinstance(given, Prompt):
            prompt = self.with_origins(prompt, given)
        body |= {"prompt": prompt.ids or prompt.text, **settings.extra}
        response = self.new_response(prompt, settings, self._stop_ids)
        send = self._streamed if streaming else self._whole
        return response, send(body, response)

    def _ask_chat(
        self, chat: Conversation, prompt: Prompt, body: dict[str, Any], settings: Settings
    ) -> tuple[Response, Steps]:
        for_tools = chat.fields.get("tools") and self.props.get("chat_template_tool_use")
        template = for_tools or self.props.get("chat_template")
        prompt = self.with_origins(prompt, chat, template)
        if template and not prompt.chat:
            _warn_of_ignored(chat, template)
        # Here an id comes only with a probability. `logprobs` is refused in a stream with tools.
        body |= {"n_probs": self.alternatives or 1, "timings_per_token": body["stream"]}
        body |= {"verbose": True, **chat.body()}  # newer builds then add /completion's reply
        response = self.new_response(prompt, settings, self._stop_ids)
        response.request = replace(response.request, sampling=self._sampling_under(body))
        send = self._streamed_chat if body["stream"] else self._whole_chat
        return response, send(body, response)

    def _fields(self, settings: Settings) -> dict[str, Any]:
        is_ours = str(self.props.get("build_info")).startswith("llmlab")
        known = {*SETTINGS, "stop", "max_tokens", "cache_prompt", "id_slot", "n_keep", "n_discard"}
        known |= {"json_schema", "grammar", "lora", *OF_A_CHAT}
        body = settings.only(known if is_ours else known - DROPPED, "llama-server")
        if "max_tokens" in body:
            body["n_predict"] = body.pop("max_tokens")
        if "reasoning_budget" in body:  # newer builds also have another name for it
            body["thinking_budget_tokens"] = body.pop("reasoning_budget")
        if isinstance(body.get("tool_choice"), dict) and not is_ours:
            raise UnsupportedError(
                'llama-server ignores a tool_choice that names a tool. Offer only that tool, with "required".'
            )
        if "lora" in body:
            body["lora"] = [
                {"id": id, "scale": s} for id, s in enumerate(one_or_many(body["lora"]))
            ]
        if "logit_bias" in body:
            body["logit_bias"] = settings.biases(ban=False)
        usual = {"model": self.name, "n_probs": self.alternatives, "return_tokens": True}
        return {**usual, "seed": Sampling().seeded().seed, **body}  # so that it can be repeated

    def _whole(self, body: Json, response: Response) -> Steps:
        """/completion, not streamed. It has every id, but not the probabilities of a stop string
        or of a token that ends mid-character.
        """
        reply = self.connection.ask("/completion", body)
        self._note_ending(reply, response)
        yield from response.add_whole(self._steps(reply), reply["content"])
        _note_end_token(response)

    def _steps(self, reply: Json) -> list[Step]:
        entries = deque(reply.get("completion_probabilities") or ())
        return [
            self._step(id, entries.popleft() if entries and entries[0]["id"] == id else {})
            for id in reply["tokens"]
        ]

    def _whole_chat(self, body: Json, response: Response) -> Steps:
        reply = self.connection.ask(CHAT, body)
        choice = reply["choices"][0]
        note_other_fields(reply, choice, response)
        if native := reply.get("__verbose"):
            self._note_ending(native, response)
        steps = self._steps(native) if native else self._steps_of(choice)
        yield from response.add_whole(steps, choice_text(choice))
        self._end_chat(choice, native, response)
        if response.kind == StopKind.UNKNOWN:
            _tell_endings_apart(response)

    def _streamed_chat(self, body: Json, response: Response) -> Steps:
        last: Json = {}
        native, early = None, ""
        body = {**body, "stream_options": {"include_usage": True}}
        with closing(self.connection.events(CHAT, body)) as events:
            for event in (event for event in events if "prompt_progress" not in event):
                choice = (event["choices"] or [{}])[0]
                note_other_fields(event, choice, response)
                steps, text = self._steps_of(choice), choice_text(choice)
                so_far = event.get("timings", {}).get("predicted_n", 0)
                skipped = [reported_step(UNSENT, "")] * (so_far - len(response.steps) - len(steps))
                if steps:  # which come with the last of a token's chunks
                    text, early = early + text, ""
                    yield from map(response.add, with_text([*skipped, *steps], text))
                else:
                    early += text
                    yield from map(response.add, skipped)
                last = choice if choice.get("finish_reason") else last
                native = event.get("__verbose", native)
        response.text += early
        if native:
            self._note_ending(native, response)
        if last:
            self._end_chat(last, native, response)

    def _steps_of(self, choice: Json) -> list[Step]:
        return [self._step(e["id"], e) for e in entries_of(choice.get("logprobs") or {})]

    def _end_chat(self, choice: Json, native: Json | None, response: Response) -> None:
        response.reported["finish_reason"] = choice["finish_reason"]
        if native:
            _note_end_token(response)
        else:
            note_counts(response)
            note_ending(choice, response, has_own_stop_strings=True)

    def _sampling_under(self, body: Json) -> Sampling | None:
        """The server's default sampler settings, overridden by those in `body`."""
        defaults = self.props.get("default_generation_settings", {}).get("params")
        return _sampling(defaults, body) if defaults else None

    def _streamed(self, body: Json, response: Response) -> Steps:
        with closing(self.connection.events("/completion", body)) as events:
            for event in (event for event in events if "prompt_progress" not in event):
                ids = [] if event["stop"] else event["tokens"]
                for _ in range(event["tokens_predicted"] - len(response.steps) - len(ids)):
                    yield response.add(reported_step(UNSENT, ""))
                entries = {e["id"]: e for e in event.get("completion_probabilities") or ()}
                steps = [self._step(id, entries.get(id, {})) for id in ids]
                text, rules = event["content"], response.request.rules
                if rules.words and event["tokens_predicted"] == rules.max_tokens:
                    text = _unsent(response, steps) or text
                yield from map(response.add, with_text(steps, text))
                if event["stop"]:
                    self._note_ending(event, response)
        response.text += _unsent(response, [])
        _note_end_token(response)

    def _step(self, id: int, entry: Json) -> Step:
        entry = entry if self.alternatives else {}
        top = [
            (self._tokens.token(other["id"], bytes(other["bytes"])), _number(other["logprob"]))
            for other in entry.get("top_logprobs", ())
        ]
        logprob = _number(entry["logprob"]) if "logprob" in entry else math.nan
        return reported_step(self._tokens.token(id), "", logprob, top, self._stop_ids)

    def _note_ending(self, reply: Json, response: Response) -> None:
        used = reply["generation_settings"]
        limit = used["n_predict"] if used["n_predict"] >= 0 else None
        response.tokens = reply["tokens_predicted"]
        response.prompt_tokens = reply["tokens_evaluated"]
        kinds = {kind.value: kind for kind in (StopKind.EOS, StopKind.WORD, StopKind.LIMIT)}
        response.kind = kinds.get(reply["stop_type"], StopKind.UNKNOWN)
        if response.kind == StopKind.LIMIT and reply["truncated"] and response.tokens != limit:
            response.kind = StopKind.CONTEXT
        response.word = reply["stopping_word"] or None
        response.cache = replace(response.cache, slot=reply["id_slot"])
        response.note_timings(reply["timings"])
        rules = replace(response.request.rules, words=tuple(used["stop"]), max_tokens=limit)
        response.request = replace(response.request, sampling=_sampling(used), rules=rules)
        response.reported |= {
            name: reply[name] for name in ("timings", "generation_settings", "truncated")
        }

    @cached_property
    def _tokens(self) -> LlamaTokens:
        return LlamaTokens(self.connection, self.header, {"model": self.name})

    @cached_property
    def _stop_ids(self) -> frozenset[int]:
        """The server's EOS token, which is the only stop token that it names, and the header's."""
        eos = self._tokens.tokenize(self.props.get("eos_token") or "", add_special=False)
        named = frozenset(token.id for token in eos if len(eos) == 1)
        return named | self.header.stop_ids if self.header else named


def _unsent(response: Response, more: Sequence[Step]) -> str:
    """The text that the server held back for a stop string, and never sends if it then hits a limit."""
    pieces = (step.token.printed for step in (*response.steps, *more))
    printed = b"".join(pieces).decode(errors="replace")
    is_cut = any(word in printed for word in response.request.rules.words)
    return printed[len(response.text) :] if printed.startswith(response.text) and not is_cut else ""


def _note_end_token(response: Response) -> None:
    last = response.steps[-1].token if response.steps else UNSENT
    response.token_id = None if last == UNSENT else last.id


def _tell_endings_apart(response: Response) -> None:
    """Decide between an end token, which a whole reply lists, and a stop string, whose tokens it omits."""
    last, words = response.steps[-1].token if response.steps else None, response.request.rules.words
    if response.reported["finish_reason"] not in ("stop", "tool_calls"):
        return
    if last and len(response.steps) == response.tokens:
        response.kind, response.token_id = StopKind.EOS, last.id
    elif len(words) == 1 and (last is None or last.printed):
        response.kind, response.word = StopKind.WORD, words[0]


def _warn_of_ignored(chat: Conversation, source: str) -> None:
    """Warn of settings that have no effect, as `Model.request` does, from the server's template alone."""
    opens, variables = read_body(chat.body(), LLAMA_CPP)
    with suppress(TemplateError):
        given = (list(chat.messages), opens, variables, Template(source), True, datetime.now())
        for each in ignored_settings(Chat(*given, LLAMA_CPP, chat.fields)):
            warn(f"{each.why} {each.fix}")


def _number(value: float | None) -> float:
    return -math.inf if value is None else float(value)  # the server writes -inf as null


def _sampling(used: Json, given: Json | None = None) -> Sampling | None:
    """The settings that the server `used`, overridden by `given`. None if llmlab cannot express them."""
    plain: dict[str, Any] = {
        name: float(f"{value:.6g}") if isinstance(value, float) else value  # they were float32
        for name, value in used.items()
        if name in SETTINGS
    }
    plain["logit_bias"] = [(b["token"], _number(b["bias"])) for b in used.get("logit_bias", ())]
    try:
        return Sampling(**plain | {n: v for n, v in (given or {}).items() if n in SETTINGS})
    except InputError:
        return None
