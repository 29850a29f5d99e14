"""A prompt, as text and as the tokens that the model is given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeAlias

from llmlab.checks import check_text
from llmlab.engine.origins import Spelling
from llmlab.engine.template_stops import TemplateStops
from llmlab.errors import InputError
from llmlab.templates.messages import Message
from llmlab.templates.rendered import Span
from llmlab.templates.template import Template
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import described, warn_of_dropped

if TYPE_CHECKING:
    from llmlab.engine.model import Model


@dataclass(frozen=True)
class Chat:
    """What a template was given."""

    messages: Sequence[Message]
    add_generation_prompt: bool
    variables: Mapping[str, Any]  # tools, and anything else
    template: Template
    parse_special: bool
    now: datetime = field(compare=False)  # what the template's clock showed
    engine: str | None = None  # whose habits to follow, if it was a request
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the request's others


@dataclass(frozen=True)
class Prompt:
    """What `Model.prompt` gives, and what every run starts from."""

    text: str
    tokens: tuple[Token, ...] = field(repr=False)
    chat: Chat | None = field(default=None, repr=False)  # None for raw text or ids
    model: "Model | None" = field(
        default=None, repr=False, compare=False, metadata={"saved": False}
    )
    spans: tuple[Span, ...] = field(default=(), repr=False)  # where each character came from
    spellings: tuple[Spelling, ...] = field(default=(), repr=False)
    stops: TemplateStops = field(default=TemplateStops(), repr=False)
    shared_prefix: str = field(default="", repr=False)  # what a context put at the start of `text`
    shared: int = field(default=0, repr=False)  # how many tokens that is, with any BOS
    notes: tuple[str, ...] = field(default=(), repr=False, compare=False)  # its warnings
    dropped: str = field(default="", repr=False)  # characters that the vocabulary cannot spell

    @property
    def ids(self) -> list[int]:
        """What the model reads."""
        return [token.id for token in self.tokens]

    @property
    def template(self) -> Template | None:
        """The template that wrote it. None for raw text or ids."""
        return self.chat.template if self.chat else None

    @property
    def messages(self) -> Sequence[Message]:
        """What the template was given. Empty for raw text or ids."""
        return self.chat.messages if self.chat else []

    @property
    def variables(self) -> Mapping[str, Any]:
        """What else the template was given, with any `tools`."""
        return self.chat.variables if self.chat else {}


PromptLike: TypeAlias = str | Iterable[int] | Prompt


def as_prompt(model: "Model", given: PromptLike) -> Prompt:
    prompt = _tokenized(model, given)
    if not prompt.tokens:
        check_whole("prompt", prompt.dropped)
        raise InputError("prompt is empty. The model needs at least one token to go on from.")
    return prompt


def check_whole(name: str, dropped: Iterable[str]) -> None:
    """llama.cpp would go on without such characters, and so answer another prompt."""
    if characters := list(dropped):
        raise InputError(
            f"{name} has {described(characters[0])}, which this vocabulary cannot spell. "
            "Take it out, or write it another way."
        )


def as_llama_cpp_reads(prompt: Prompt) -> Prompt:
    """Let it run without the characters that the vocabulary lacks, and say so."""
    for character in prompt.dropped:
        warn_of_dropped(character)
    return replace(prompt, dropped="")


def _tokenized(model: "Model", prompt: PromptLike) -> Prompt:
    tokenizer = model.tokenizer
    if isinstance(prompt, Prompt):
        if prompt.model is not model:
            fits = all(0 <= id < len(tokenizer) for id in prompt.ids)
            same = tokenizer.tokens(prompt.ids) if fits else []
            if [token.piece for token in same] != [token.piece for token in prompt.tokens]:
                raise InputError(
                    "prompt was made with another vocabulary. Use this model's prompt()."
                )
        return replace(prompt, model=model)
    if isinstance(prompt, str):
        check_text("prompt", prompt)
        dropped: list[str] = []
        tokens = tokenizer.tokenize(prompt, on_drop=dropped.append)
        return Prompt(prompt, tuple(tokens), model=model, dropped="".join(dropped))
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
        raise InputError("prompt is a list of messages. Pass model.prompt(messages) instead.")
    ids = tokenizer.check_ids(prompt, "prompt")
    # As in any other prompt, the text leaves out a BOS that the tokenizer would add.
    added = ids[:1] == tokenizer.added_bos
    text = tokenizer.decode(ids[1:] if added else ids, special=True)
    return Prompt(text, tuple(tokenizer.tokens(ids)), model=model)
