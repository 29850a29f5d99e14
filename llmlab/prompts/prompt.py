"""A prompt, as text and as the tokens that the model is given."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, TypeAlias

from llmlab.cache.reuse import common_prefix
from llmlab.errors import InputError
from llmlab.images.picture import Picture
from llmlab.images.tiling import ImageId, Tiling
from llmlab.parsing.declared import with_declared
from llmlab.parsing.format import ReplyFormat
from llmlab.parsing.parser import Parser
from llmlab.parsing.reply import Reply
from llmlab.prompts.apis import CHAT
from llmlab.prompts.ollama import Setup
from llmlab.templates.messages import Message, MessageLike
from llmlab.templates.rendered import Rendered, ReplyContext, Span, overlapping
from llmlab.templates.template import Template
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import described, warn_of_dropped

_NO_TEMPLATE = "A raw prompt has no template, so all of its reply is read as content."


@dataclass(frozen=True)
class Spelling:
    """A place where the input spells a marker."""

    token: Token  # with its place in the prompt, and the path of the input
    is_read: bool  # as that token, as llama.cpp would; otherwise it stayed text
    can_forge: bool = True  # a control token or a turn's marker, and not one like <think>


@dataclass(frozen=True)
class TemplateStops:
    """Where the template says that a reply ends: at these tokens, or at these strings."""

    tokens: tuple[Token, ...] = ()
    words: tuple[str, ...] = ()

    @property
    def ids(self) -> frozenset[int]:
        return frozenset(token.id for token in self.tokens)


@dataclass(frozen=True)
class Chat:
    """Everything that a prompt is rendered from: messages, variables and the template."""

    messages: list[Message]
    add_generation_prompt: bool
    variables: Mapping[str, Any]  # tools, and anything else
    template: Template
    parse_special: bool
    now: datetime = field(compare=False)  # what the template's clock showed
    engine: str | None = None  # whose behaviour to copy; None if it did not come as a request
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)  # its other fields
    response_template: str | None = None  # as JSON, if the model declares its reply format
    roles: Mapping[str, str] = field(default_factory=dict, compare=False)  # BOS and EOS, as text
    route: str = CHAT  # the API that the request came in
    ollama: Setup | None = None  # what Ollama adds, if the model or the request is Ollama's
    tiling: Tiling | None = None  # how the model's projector lays an image out

    @property
    def written_format(self) -> ReplyFormat:
        """How the template writes a reply."""
        return self.template.reply_format({**self.roles, **self.variables})

    @property
    def reply_format(self) -> ReplyFormat:
        """How a reply is read: in the same way, unless the model declares another."""
        format = self.written_format
        return with_declared(format, self.response_template) if self.response_template else format


@dataclass(frozen=True)
class Prompt:
    """The text and tokens that a run starts from, as `Model.prompt` gives them."""

    text: str
    tokens: tuple[Token, ...] = field(repr=False)
    chat: Chat | None = field(default=None, repr=False)  # None for raw text or ids
    # The `llmlab.Model` that made it, or None. That class is in a higher layer.
    model: Any = field(default=None, repr=False, compare=False, metadata={"saved": False})
    spans: tuple[Span, ...] = field(default=(), repr=False)  # where each character came from
    spellings: tuple[Spelling, ...] = field(default=(), repr=False)
    stops: TemplateStops = field(default=TemplateStops(), repr=False)
    shared_prefix: str = field(default="", repr=False)  # what a context put at the start of `text`
    shared: int = field(default=0, repr=False)  # how many tokens that is, with any BOS
    notes: tuple[str, ...] = field(default=(), repr=False, compare=False)  # its warnings
    dropped: str = field(default="", repr=False)  # characters that the vocabulary cannot spell

    @property
    def ids(self) -> list[int]:
        """The token ids that the model reads."""
        return [token.id for token in self.tokens]

    @property
    def images(self) -> list[Picture]:
        """Its pictures, in order. Each has a `size`, and `pixels()` decodes it."""
        return [id.picture for id in self.ids if isinstance(id, ImageId) and not id.index]

    @property
    def template(self) -> Template | None:
        """The template that wrote it. None for raw text or ids."""
        return self.chat.template if self.chat else None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the messages that it was rendered from. Empty for raw text or ids."""
        return [dict(message) for message in self.chat.messages] if self.chat else []

    @property
    def variables(self) -> Mapping[str, Any]:
        """The template's other inputs, including any `tools`."""
        return self.chat.variables if self.chat else {}

    @property
    def reply_format(self) -> ReplyFormat:
        """How its template writes a thought, an answer and tool calls."""
        return self.chat.reply_format if self.chat else ReplyFormat(notes=(_NO_TEMPLATE,))

    def parse(self, text: str) -> Reply:
        """Read the text that a model wrote after this as a message: content, reasoning and calls."""
        return replace(self.parser().read(text), source=self)

    def parser(self, format: ReplyFormat | None = None) -> Parser:
        """A parser for a reply that comes in pieces. `format` replaces the template's."""
        is_prefill = self.chat and self.chat.messages and self.chat.messages[-1].is_reply
        context = ReplyContext(tools=self.variables.get("tools"), is_prefill=bool(is_prefill))
        return Rendered(self.text, self.spans, context).parser(format or self.reply_format)


PromptLike: TypeAlias = str | Iterable[int] | Prompt


@dataclass(frozen=True)
class Rewrite:
    """A place where adding a message made the template change earlier text."""

    at: int  # the first character that differs
    old: str  # what stood there, to the end of the earlier prompt
    span: Span  # where that character came from


@dataclass(frozen=True)
class Addition:
    """What one more message adds to a prompt. The template may also rewrite earlier text.

    `after.ids` is `before.ids[:kept] + ids`. `text` follows the text that the two have in common.
    """

    text: str
    ids: list[int]
    kept: int
    rewrite: Rewrite | None
    before: Prompt = field(repr=False)
    after: Prompt = field(repr=False)


def addition(before: Prompt, after: Prompt) -> Addition:
    same, kept = common_prefix(before.text, after.text), common_prefix(before.ids, after.ids)
    span = next(overlapping(before.spans, same, same + 1), None)
    rewrite = Rewrite(same, before.text[same:], span) if span else None
    return Addition(after.text[same:], after.ids[kept:], kept, rewrite, before, after)


def check_whole(name: str, dropped: Iterable[str]) -> None:
    """Refuse text with characters that the vocabulary lacks. llama.cpp would drop them in silence."""
    if characters := list(dropped):
        raise InputError(
            f"{name} has {described(characters[0])}, which this vocabulary cannot spell. "
            "Take it out, or write it another way."
        )


def as_llama_cpp_reads(prompt: Prompt) -> Prompt:
    """Accept a prompt that lost characters to the vocabulary, as llama.cpp does, but with a warning."""
    for character in prompt.dropped:
        warn_of_dropped(character)
    return replace(prompt, dropped="")


def drop_oldest_turns(
    messages: Sequence[MessageLike], to_prompt: Callable[[Sequence[MessageLike]], Prompt], room: int
) -> tuple[list[MessageLike], int]:
    """The messages that fit in `room` tokens, and how many turns were dropped. The latest always stays.

    A turn is a user's message with all that answers it. What precedes the first, such as the system
    message, stays too.
    """
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]

    def without(turns: int) -> list[MessageLike]:
        return [*messages[: starts[0]], *messages[starts[turns] :]] if turns else list(messages)

    def fits(turns: int) -> bool:
        return len(to_prompt(without(turns)).tokens) <= room

    dropped = 0 if fits(0) else bisect_left(range(len(starts) - 1), True, key=fits)
    return without(dropped), dropped
