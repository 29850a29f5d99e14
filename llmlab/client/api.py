"""What the client needs from every kind of server: the settings to send, and the reply that it collects."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from llmlab.checks import check_count, check_names, check_type, some_of
from llmlab.client.connection import Connection
from llmlab.constraints.constraint import TOOL_CHOICES, schema_text
from llmlab.engine.request import REQUEST_SETTINGS
from llmlab.errors import InputError, LLMLabError, UnsupportedError, gathering_warnings, warn
from llmlab.model import Model
from llmlab.prompts.body import OF_THE_PROMPT, read_body
from llmlab.prompts.cache_use import CacheUse
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import Request
from llmlab.records.step import Choice, Step, StopToken
from llmlab.sampling.chain import Sampling
from llmlab.sampling.settings import SETTINGS
from llmlab.stopping import StopChecker, StopKind, StopRules, stop_strings
from llmlab.templates.environment import TRANSFORMERS
from llmlab.templates.messages import Message, plain_data
from llmlab.tokenizer.token import Token

# Fields that the run's record depends on, so that `extra` may not set them.
RECORDED = {"n", "n_cmpl", "stream", "stop", "response_fields", "prompt", "messages"}
LIMITS = ("n_predict", "max_completion_tokens", "max_tokens")  # as llama-server ranks them
OF_A_CHAT = ("tool_choice", "parallel_tool_calls", "reasoning_budget")

Json = Mapping[str, Any]
Steps = Generator[Step, None, None]


@dataclass(frozen=True)
class Settings:
    """A request's settings, checked as for a local run. Each `Api` turns them into its server's fields."""

    given: Mapping[str, Any]  # only those that were set: the server has its own defaults
    extra: Mapping[str, Any]  # fields that go to the server as they are

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> "Settings":
        check_names("setting", settings, [*SETTINGS, *REQUEST_SETTINGS, "extra"])
        given = {name: value for name, value in settings.items() if value is not None}
        base, extra = given.pop("sampling", Sampling()), given.pop("extra", {})
        check_type("sampling", base, Sampling, "an llmlab.Sampling")
        check_type("extra", extra, Mapping, "a dict of the server's own fields")
        if taken := sorted(extra.keys() & RECORDED):
            raise InputError(
                f"extra cannot have {taken[0]}, since the run's record depends on that."
            )
        sampling = replace(base, **{name: given[name] for name in SETTINGS if name in given})
        changed = [name for name in SETTINGS if getattr(base, name) != getattr(Sampling, name)]
        # A whole Sampling also means its defaults for these, which servers disagree on.
        usual = ["temperature", "top_p"] if settings.get("sampling") else []
        names = [name for name in SETTINGS if name in {*given, *changed, *usual}]
        given |= {name: getattr(sampling, name) for name in names}
        if any(map(callable, sampling.samplers)):
            raise UnsupportedError("A sampler of your own cannot run on a server. Take it out.")
        for name in {"max_tokens", "id_slot"} & given.keys():
            check_count(name, given[name])
        if words := stop_strings(given.pop("stop", None)):
            given["stop"] = words
        if given.get("template_stops") is False:  # which is what a server does anyway
            del given["template_stops"]
        if "json_schema" in given:
            given["json_schema"] = json.loads(schema_text("json_schema", given["json_schema"]))
        if isinstance(tool := given.get("tool_choice"), str) and tool not in TOOL_CHOICES:
            given["tool_choice"] = {"type": "function", "function": {"name": tool}}
        return cls(plain_data(given, "settings"), plain_data(extra, "extra"))

    def only(self, known: Collection[str], server: str) -> dict[str, Any]:
        """The given settings. Raises if one is not `known`, since the server would silently ignore it."""
        if others := [name for name in self.given if name not in known]:
            raise UnsupportedError(
                f"{server} has no request field for {some_of(others)}. Leave that out, or give the "
                "server's own fields as extra={...}."
            )
        return dict(self.given)

    def check_for(self, given: "Input") -> None:
        """Refuse a setting that only a chat route reads, if `given` goes to another route."""
        others = [name for name in OF_A_CHAT if name in self.given]
        if others and not isinstance(given, Conversation):
            raise InputError(f"A server reads {some_of(others)} only beside messages. Send those.")

    @property
    def limit(self) -> int | None:
        fields = {**self.given, **self.extra}
        limits = (fields[name] for name in LIMITS if isinstance(fields.get(name), int))
        return next((limit for limit in limits if limit >= 0), None)

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(self.given.get("stop", ()))

    def biases(self, ban: Any) -> list[tuple[int | str, Any]]:
        pairs = self.given.get("logit_bias", ())
        return [(key, ban if amount == -math.inf else amount) for key, amount in pairs]


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    fields: Json  # the rest of the request, such as its tools, as the server gets them

    def body(self) -> dict[str, Any]:
        return {"messages": self.messages, **self.fields}

    def prompt_body(self) -> dict[str, Any]:
        return {"messages": self.messages} | {
            name: value for name, value in self.fields.items() if name in OF_THE_PROMPT
        }


Input = str | list[int] | Prompt | Conversation


@dataclass
class Response:
    """What a server has sent of one reply so far. What it does not report stays None or NaN."""

    request: Request
    steps: list[Step] = field(default_factory=list)
    text: str = ""
    kind: StopKind | None = None  # set once it has said that the reply is over
    word: str | None = None
    token_id: int | None = None  # of the end token
    cache: CacheUse = field(default_factory=CacheUse)
    prompt_tokens: int | None = None
    tokens: int | None = None
    prompt_seconds: float = math.nan
    reported: dict[str, Any] = field(default_factory=dict)
    calls: dict[int, int] = field(default_factory=dict)  # a streamed call's index -> its place
    notes: list[str] = field(default_factory=list)

    def add(self, step: Step) -> Step:
        self.steps.append(step)
        self.text += step.text
        return step

    def add_whole(self, steps: Sequence[Step], text: str) -> Steps:
        """Add the steps of a reply that was not streamed, working out the text sent and held at each."""
        checker = StopChecker(StopRules(frozenset(), self.request.rules.words, len(steps), None))
        for step in steps:
            sent = "" if checker.stop else checker.push(step.token.id, step.token.printed)
            self.add(replace(step, text=sent, held=checker.held))
        if self.text != text and steps:  # some token's bytes are unknown
            self.steps = with_text([replace(step, text="", held="") for step in steps], text)
        self.text = text
        yield from self.steps

    def note_timings(self, timings: Mapping[str, Any]) -> None:
        """Take the cache counts and prefill time from the `timings` that llama-server adds to a reply."""
        self.cache = replace(
            self.cache, reused=timings.get("cache_n"), evaluated=timings.get("prompt_n")
        )
        self.prompt_seconds = timings.get("prompt_ms", math.nan) / 1000


@dataclass
class Api(ABC):
    """One kind of server. A subclass knows its routes, its fields and the format of its replies."""

    connection: Connection
    name: str
    n_ctx: int | None
    header: Model | None
    alternatives: int

    @abstractmethod
    def prompt(self, given: Input) -> Prompt:
        """The text and tokens that the server makes of `given`."""

    @abstractmethod
    def ask(self, given: Input, settings: Settings, streaming: bool) -> tuple[Response, Steps]:
        """An empty response, and the generator of steps that fills it. Iterating sends the request."""

    def new_response(
        self, prompt: Prompt, settings: Settings, stop_ids: frozenset[int]
    ) -> Response:
        rules = StopRules(stop_ids, settings.words, settings.limit, None)
        return Response(Request(prompt, None, rules, self.n_ctx))

    def expected(self, model: Model, chat: Conversation, parse_special: bool = False) -> Prompt:
        """The prompt that this server should make, worked out from the model's header."""
        opens, variables = read_body(chat.prompt_body(), TRANSFORMERS)
        return model.prompt(chat.messages, opens, parse_special=parse_special, variables=variables)

    def with_origins(self, theirs: Prompt, given: Input, template: str | None = None) -> Prompt:
        """The server's prompt, or ours if it has the same ids, since ours knows each token's origin."""
        if (model := self.header) is None:
            return theirs
        if not isinstance(given, Conversation):
            return replace(theirs, model=model)
        for source in dict.fromkeys([None, template]):
            for parse_special in (True, False):
                with suppress(LLMLabError):
                    with gathering_warnings() as warned:
                        chosen = model.with_template(source) if source else model
                        ours = self.expected(chosen, given, parse_special)
                    if ours.ids == theirs.ids:
                        for note in warned:
                            warn(note)
                        # The ids match the server's, so the "Not checked" notes are left out.
                        return replace(ours, notes=tuple(warned))
        warn("The server's prompt is not the one that the header gives. diff() shows where.")
        return replace(theirs, model=model)


def with_text(steps: Sequence[Step], text: str) -> list[Step]:
    """The steps, with `text` on the last: a server may send one piece of text for several tokens."""
    return [*steps[:-1], *(replace(last, text=text) for last in steps[-1:])]


def reported_step(
    token: Token,
    text: str,
    logprob: float = math.nan,
    top: Sequence[tuple[Token, float]] = (),
    stop_ids: frozenset[int] = frozenset(),
) -> Step:
    """A `Step` from a server's report, which has no samplers, and only the stop tokens among `top`."""
    alternatives = tuple(Choice(*pair, math.nan, None) for pair in top)
    stops = tuple(
        StopToken(other, own, math.nan, None, rank, None)
        for rank, (other, own) in enumerate(top, start=1)
        if other.id in stop_ids
    )
    choice = next((c for c in alternatives if c.token == token and c.logprob == logprob), None)
    return Step(choice or Choice(token, logprob, math.nan, None), text, "", alternatives, (), stops)
