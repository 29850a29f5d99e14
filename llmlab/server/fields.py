"""The fields of each route, and what happens to those that llmlab does not act on."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from llmlab.checks import some_of
from llmlab.errors import InputError, UnsupportedError, warn
from llmlab.records.step import TOP
from llmlab.sampling.settings import SETTINGS

Limit = Annotated[int, Field(ge=-1)]  # -1 leaves it to the server
Count = Annotated[int, Field(ge=1)]
Top = Annotated[int, Field(ge=0, le=TOP)]

# Names for one setting. The first that is given wins.
SYNONYMS = (("n_predict", "max_completion_tokens", "max_tokens"), ("n_cmpl", "n"))
# Fields that llmlab refuses: the feature that each needs, and the values that leave it off.
LACKING: dict[str, tuple[str, tuple[Any, ...]]] = {
    "grammar_lazy": ("triggers for a grammar of your own", (False,)),
    "grammar_triggers": ("triggers for a grammar of your own", ([],)),
    "functions": ("the old way to give tools", ([],)),
    "image_data": ("images", ([],)),
    "multimodal_data": ("images", ([],)),
    "audio": ("audio", ()),
    "modalities": ("audio", (["text"],)),
    "preserved_tokens": ("printing control tokens in a reply", ([],)),
    "echo": ("the prompt's own text and probabilities", (False,)),
    "suffix": ("filling in the middle", ("",)),
    "best_of": ("choosing among replies", (1,)),
    "n_indent": ("stopping by indentation", (0,)),
    "t_max_predict_ms": ("time limits", (0, -1)),
}
# Fields that only label a request. They are accepted without a warning.
LABELS = {"model", "user", "metadata", "service_tier"}
# With these values, a field asks for what llmlab does anyway.
ALREADY = {"store": False}


class Fields(BaseModel, strict=True, extra="allow"):
    pass


class Tokenize(Fields):
    content: Any = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Fields):
    tokens: list[Any] = []


class StreamOptions(Fields):
    include_usage: bool | None = None


class Scale(BaseModel, strict=True):
    id: int
    scale: float = 0.0


class Scales(Fields):
    lora: list[Scale] = []


class Generation(Scales):
    """The fields of every route that generates. Sampler settings arrive as extras: `Sampling` checks them."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n_predict: Limit | None = None
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    n_cmpl: Count | None = None
    n: Count = 1
    stop: Any = None
    n_probs: Top = 0
    post_sampling_probs: bool = False
    return_tokens: bool = False
    timings_per_token: bool = False
    cache_prompt: bool | None = None
    id_slot: Limit = -1
    n_keep: Limit | None = None
    n_discard: Annotated[int, Field(ge=0)] | None = None
    system_prompt: str | None = None
    verbose: bool = False
    grammar: str = ""
    json_schema: Any = None
    response_format: dict[str, Any] = {}

    @property
    def limit(self) -> int:
        limits = (self.n_predict, self.max_completion_tokens, self.max_tokens, -1)
        return next(limit for limit in limits if limit is not None)

    @property
    def copies(self) -> int:
        return self.n_cmpl or self.n

    @property
    def alternatives(self) -> int:
        """How many top tokens to report at each step. With 0, there are no probabilities at all."""
        return self.n_probs

    def unused(self) -> Iterator[str]:
        """The fields that another field overrules, or that need one that is not there."""
        for synonyms in SYNONYMS:
            given = [name for name in synonyms if name in self.model_fields_set]
            for name in given[1:]:
                if getattr(self, name) != getattr(self, given[0]):
                    yield f"{name} (beside {given[0]})"
        if self.post_sampling_probs and not self.alternatives:
            yield "post_sampling_probs (without n_probs)"
        if self.timings_per_token and not self.stream:
            yield "timings_per_token (without stream)"
        yield from (f"stream_options.{name:.40}" for name in self.stream_options.model_extra or ())


class Completion(Generation):
    prompt: Any
    response_fields: list[str] = []
    logprobs: Top | None = None

    @property
    def alternatives(self) -> int:
        return self.n_probs or self.logprobs or 0

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if self.logprobs not in (None, self.alternatives):
            yield "logprobs (beside n_probs)"


class Chat(Generation):
    messages: Annotated[list[Any], Field(min_length=1)]
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_format: str | None = None
    reasoning_budget_tokens: Limit | None = None
    thinking_budget_tokens: Limit | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: Top | None = None

    @property
    def reasoning_budget(self) -> int | None:
        budgets = (self.reasoning_budget_tokens, self.thinking_budget_tokens)
        return next((budget for budget in budgets if budget not in (None, -1)), None)

    @property
    def alternatives(self) -> int:
        if self.logprobs and not self.n_probs:
            return TOP if self.top_logprobs is None else self.top_logprobs
        return self.n_probs

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if self.top_logprobs not in (None, self.alternatives):
            yield "top_logprobs (beside n_probs)"
        if self.thinking_budget_tokens not in (None, self.reasoning_budget):
            yield "thinking_budget_tokens (beside reasoning_budget_tokens)"


F = TypeVar("F", bound=Fields)


def read(kind: type[F], given: Mapping[str, Any]) -> F:
    """Validate a body as `kind`. Refuse a field that needs a missing feature, and warn of unknown ones."""
    for name, (feature, off) in LACKING.items():
        if name in given and given[name] not in off:
            raise UnsupportedError(f"{name} needs what llmlab lacks: {feature}. Leave it out.")
    try:
        fields = kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    known = [*kind.model_fields, *(SETTINGS if issubclass(kind, Generation) else ())]
    taken = {*known, *LACKING, *LABELS, *(n for n, v in ALREADY.items() if given.get(n) is v)}
    # An application that works with llama-server must work here, so unknown fields only warn.
    if unknown := [name[:40] for name in given if name not in taken]:
        near = difflib.get_close_matches(unknown[0], known, 1, cutoff=0.85)
        hint = f" Did you mean {near[0]}?" if near and len(unknown) == 1 else ""
        warn(f"These fields have no effect here: {some_of(unknown)}.{hint}")
    return fields
