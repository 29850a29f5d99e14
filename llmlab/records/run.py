"""The record of one request, from its prompt to the reason that it stopped."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.memory import Holding
from llmlab.cache.shift import Shift, ShiftRule
from llmlab.checks import check_count, some_of
from llmlab.constraints.constraint import Constraint
from llmlab.errors import FileError, InputError, UnsupportedError, warn
from llmlab.files import PathLike, as_path, check_not_input, check_output
from llmlab.layers.batch import Hooks
from llmlab.parsing.parser import Parser
from llmlab.parsing.reply import Reply
from llmlab.parsing.reported import reported_reply
from llmlab.phrases import count
from llmlab.prompts.cache_use import CacheUse
from llmlab.prompts.header import Header, as_prompt
from llmlab.prompts.prompt import Prompt
from llmlab.records.documents import REMOTE_RUN, RUN, is_run, read_run, run_fingerprint, write_run
from llmlab.records.step import Step
from llmlab.sampling.chain import Sampling
from llmlab.sampling.parsing import name_of
from llmlab.sampling.trace import SamplerTrace
from llmlab.stopping import Stop, StopKind, StopRules
from llmlab.templates.environment import REASONING
from llmlab.tokenizer.token import TokenType

# The fields of `Run.reported` in which a server gives a part of the reply.
BESIDE_THE_TEXT = ("reasoning_content", "reasoning", "refusal")
EVICTION = "eviction by"


@dataclass(frozen=True)
class Request:
    """The prompt and settings of a run. In a server's run, what the server did not report is None."""

    prompt: Prompt
    sampling: Sampling | None  # with a seed, so that the run can be repeated
    rules: StopRules
    n_ctx: int | None
    negative: tuple[int, ...] = ()  # the negative prompt's ids, if guidance is on
    shift: ShiftRule | None = field(default=None, metadata={"saved_as": "window"})  # context shift
    slot: int | None = None
    cache_prompt: bool = True
    is_prompt_assumed: bool = False  # if we made the prompt, and the server did not confirm it
    constraint: Constraint = field(default_factory=Constraint)
    is_for_chat_route: bool = False  # whether it went to a server as messages, and was parsed there
    lora: tuple[float, ...] = ()  # the scale of each of the model's adapters
    # The user's own functions, in words. A file holds these words, and never the functions.
    parts: tuple[str, ...] = ()
    hooks: Hooks = field(default_factory=dict, compare=False, metadata={"saved": False})

    @property
    def context_parts(self) -> tuple[str, ...]:
        """The functions that its context brought, in words."""
        return parts_in_words(self.hooks, self.shift.evict if self.shift else None)

    def parser(self, thoughts: bool = True) -> Parser:
        """A parser for this request's reply. Without `thoughts`, a thought stays in the content."""
        # An end token never reaches the text, so an end marker there is one that the model spelled.
        format = replace(self.prompt.reply_format, ends=())
        if not self.constraint.allows_calls:
            format = replace(format, calls=None, declared_calls=None, notes=())
        parser = self.prompt.parser(format if thoughts else replace(format, thought=None))
        parser.tools = parser.tools if self.constraint.allows_calls else {}
        return parser


@dataclass(frozen=True)
class Run:
    """The record of one request, which `complete` and `chat` give, from a `Context` or a server."""

    text: str  # the reply, without any stop string or end token
    stop: Stop
    cache: CacheUse
    model_name: str = field(repr=False)
    kernels: str = field(repr=False)
    cache_type: str = field(repr=False)
    slot_lengths: tuple[int, ...] = field(repr=False)  # the tokens in every slot, when it ended
    seconds: float = field(repr=False, compare=False)  # its share of the model and the samplers
    prompt_seconds: float = field(repr=False, compare=False)  # the part spent on prefill
    request: Request = field(repr=False)
    steps: tuple[Step, ...] = field(repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False, compare=False)  # its warnings
    # A hash of the model's weights and settings. It is slow, so a run gets it only on being saved.
    fingerprint: str | None = field(default=None, repr=False, compare=False)
    is_made_here: bool = field(default=False, repr=False, compare=False, metadata={"saved": False})
    prompt_tokens: int | None = field(default=None, repr=False)  # by the engine's own count
    # For a server's run: where it is, its count of the reply, and whatever else it reported.
    url: str | None = field(default=None, repr=False)
    tokens_generated: int | None = field(default=None, repr=False)
    reported: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    holdings: tuple[Holding, ...] = field(default=(), repr=False)  # of its slot, when it ended
    changes: tuple[str, ...] = field(default=(), repr=False)  # as `Model.changes`
    evictions: tuple[Shift, ...] = field(default=(), repr=False)  # by a user's own rule
    guesses: int = field(default=0, repr=False, compare=False)  # that a draft made, right or wrong

    def __post_init__(self) -> None:
        if self.stop.step != (len(self.steps) - 1 if self.steps else None):
            raise InputError("A run must stop on its last step.")
        if not self.url:
            request, use = self.request, self.cache
            if None in (request.sampling, request.n_ctx, use.reused, use.evaluated, use.cause):
                raise InputError("Only a server's run may lack its settings or its cache counts.")
            object.__setattr__(self, "prompt_tokens", len(self.prompt.tokens))

    @cached_property
    def reply(self) -> Reply:
        """The reply as a message: its content, its reasoning and its tool calls."""
        if self.is_parsed_by_server:
            return replace(reported_reply({**self.reported, "content": self.text}), source=self)
        return replace(self.request.parser().read(self._text_with_markers()), source=self)

    @property
    def is_parsed_by_server(self) -> bool:
        """Whether `reply` is a server's own message, and `text` only its content."""
        has_parts = any(
            map(self.reported.get, ("tool_calls", *REASONING))
        )  # all that an old run has
        return self.request.is_for_chat_route or has_parts

    def _text_with_markers(self) -> str:
        """`text`, with any markers that a server, or a run saved in an older format, did not print."""
        rules, markers = self.request.rules, self.prompt.reply_format.markers
        tokens = [step.token for step in self.steps if step.token.id not in rules.ids]
        lacking = {t.id for t in tokens if t.piece and not rules.printed(t) and t.text in markers}
        if not lacking:
            return self.text
        rules = replace(rules, shown=rules.shown | lacking)
        text = b"".join(map(rules.printed, tokens)).decode(errors="replace")
        return text.partition(self.stop.word)[0] if self.stop.word else text

    @property
    def ids(self) -> list[int]:
        """Every token generated, including those of a stop string and an end token."""
        return [step.token.id for step in self.steps]

    @property
    def length(self) -> int | None:
        """How many tokens were generated. None if a server gave no count, and its steps may not be tokens."""
        if self.tokens_generated is not None:
            return self.tokens_generated
        are_tokens = all(step.token.id >= 0 or step.alternatives for step in self.steps)
        return len(self.steps) if are_tokens else None

    @property
    def prompt(self) -> Prompt:
        """The prompt that the reply continues, including any shared prefix."""
        return self.request.prompt

    @property
    def sampling(self) -> Sampling | None:
        """The settings that were used, with the seed."""
        return self.request.sampling

    @property
    def shifts(self) -> tuple[Shift, ...]:
        """The context shifts: each time that the context was full, and its middle was discarded."""
        if self.evictions or any(part.startswith(EVICTION) for part in self.request.parts):
            return self.evictions
        rule = self.request.shift
        return rule.shifts(len(self.prompt.tokens), len(self.steps)) if rule else ()

    @property
    def why_stopped(self) -> str:
        """Why the reply ended, in a sentence or two."""
        return " ".join(filter(None, [_ending(self), shift_story(self)]))

    @property
    def stopping(self) -> "Stopping":
        """How near it came to stopping at each step. `explore` replays it."""
        return Stopping(self)

    def trace(self, step: int = 0) -> SamplerTrace:
        """What the samplers did at `step`, on the whole vocabulary. This runs the model again.

        It raises rather than show a step that contradicts the one on record.
        """
        if not self.steps:
            raise InputError("This run has no steps, so no sampler ran.")
        check_count("step", step, low=-len(self.steps), high=len(self.steps) - 1)
        return self.require_model().replay(self, step)

    def require_model(self) -> Any:
        """The `llmlab.Model` that made it. If that is not at hand, raises an error that says what to do."""
        if self.url:
            raise UnsupportedError(
                f"This needs the model's own logits, and this run was made by the server at {self.url}. "
                "What it reported is in run.steps."
            )
        if self.prompt.model is None:
            raise InputError(
                f"This needs the model, {self.model_name}, and the run was opened without it. "
                "Use llmlab.Run.load(path, model). What it recorded is in run.steps."
            )
        self._check_same(model := self.prompt.model)
        if self.request.parts != (at_hand := (*model.parts, *self.request.context_parts)):
            made, now = (
                " and ".join(parts) or "no parts of your own"
                for parts in (self.request.parts, at_hand)
            )
            raise InputError(
                f"This run was made with {made}, and is opened with {now}. Make it again."
            )
        if (self.kernels == "rounded") != (model.kernels_name == "rounded"):
            raise InputError(f"This run was made with kernels={self.kernels!r}. Load the model so.")
        return model

    def _check_same(self, model: Header) -> None:
        if self.fingerprint is not None and self.fingerprint != run_fingerprint(model.file):
            raise InputError(
                f"This run was made with another model: {self.model_name!r:.80}, whose weights, "
                "adapters or overrides differ from this one's. Load that, or open the run without a model."
            )

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write it as JSON, which `Run.load` opens without the model.

        Without `overwrite`, it replaces nothing but another saved run.
        """
        path, model, saved = as_path(path), self.prompt.model, self
        check_not_input(path, model.file.inputs if model else [])
        check_output(path, overwrite, is_run)
        if model and self.fingerprint is None and self.is_made_here:
            with suppress(FileError):  # the record is worth saving even if its model has gone
                saved = replace(self, fingerprint=run_fingerprint(model.file))
        write_run(path, REMOTE_RUN if self.url else RUN, saved, overwrite)
        return path

    @classmethod
    def load(cls, path: PathLike, model: Header | None = None) -> "Run":
        """Open a saved run. With its `model`, it can also be traced and continued."""
        run = read_run(as_path(path), cls)
        if model is None:
            return run
        if not isinstance(model, Header):
            raise InputError(f"model must be what llmlab.load() gives, not {type(model).__name__}.")
        if len(run.request.lora) == len(model.adapters) > 0:
            model = model.with_lora_scales(run.request.lora)  # type: ignore[attr-defined]
        if not model.file.is_remote:  # whose weights are not fetched until they are needed
            run._check_same(model)
        if model.name != run.model_name and not run.url and not run.fingerprint:
            warn(f"This run was made with {run.model_name!r}, and not with {model.name!r}.")
        prompt = as_prompt(model, run.prompt) if run.prompt.tokens else run.prompt
        return replace(run, request=replace(run.request, prompt=prompt))


@dataclass(frozen=True)
class Stopping:
    """How near a run came to stopping, step by step."""

    run: Run

    @property
    def probabilities(self) -> Floats:
        """[steps]: the model's total probability for the stop tokens, before any sampler."""
        return np.array([step.stop_probability for step in self.run.steps])

    @property
    def chances(self) -> Floats:
        """[steps]: the same, after the samplers."""
        return np.array([step.stop_chance for step in self.run.steps])

    @property
    def closest(self) -> int | None:
        """The step at which a stop token was likeliest, if that is known."""
        probabilities = self.probabilities
        return None if np.isnan(probabilities).all() else int(np.nanargmax(probabilities))


def parts_in_words(hooks: Hooks, evict: Callable[..., Any] | None) -> tuple[str, ...]:
    hooked = [f"hooks on {some_of(sorted(hooks), 6)}"] if hooks else []
    return (*hooked, *([f"{EVICTION} {name_of(evict)}"] if evict else []))


def _ending(run: Run) -> str:
    tokens = "an unknown number of tokens" if run.length is None else count(run.length, "token")
    after = f"after {tokens}"
    match run.stop.kind:
        case StopKind.UNKNOWN:
            return (
                f"Stopped {after}. The server did not say whether on an end token or a stop string."
            )
        case StopKind.EOS if run.stop.token_id not in run.ids[-1:]:
            return f"Stopped {after}, on an end token that the server did not show."
        case StopKind.EOS:
            token = run.steps[-1].token
            shown = token.text if token.special else repr(token.text)
            return f"Stopped {after}, on the end token {shown} (id {token.id})."
        case StopKind.WORD:
            return f"Stopped {after}, on the stop string {run.stop.word!r}, which is cut off."
        case StopKind.LIMIT if run.length not in (None, run.request.rules.max_tokens):
            return f"Cut off {after}, by the server's own limit or context. {_missed_stop(run)}".rstrip()
        case StopKind.LIMIT:
            return f"Cut off {after}, at the token limit. {_missed_stop(run)}".rstrip()
        case StopKind.CONTEXT:
            full = "prompt and reply fill the context"
            full += f" of {run.request.n_ctx:,}" if run.request.n_ctx else ""
            return f"Cut off {after}: {full}. {_missed_stop(run)}".rstrip()
        case StopKind.CANCELLED:
            return f"Cancelled {after}."


def _missed_stop(run: Run) -> str:
    """For a reply that was cut off: any point at which it nearly stopped by itself."""
    for number, step in enumerate(run.steps, start=1):
        if step.token.type == TokenType.CONTROL and step.token.id not in run.request.rules.shown:
            return (
                f"Token {number:,} was {step.token.text}, which prints as nothing and is not one "
                "of this request's stop tokens."
            )
        if stage := step.stop_overtaken_by:
            return f"At token {number:,} a stop token led, until the stage {stage} pushed it down."
    return ""


def shift_story(run: Run) -> str:
    if not (shifts := run.shifts):
        return ""
    first = min(shifts, key=lambda shift: (shift.step, shift.kept))
    times = "once," if len(shifts) == 1 else f"{len(shifts):,} times, first"
    return (
        f"The context shifted {times} before token {first.step + 1:,}: the first {first.kept:,} "
        f"stayed, and the next {first.discarded:,} went."
    )
