"""A prompt, as text and as the tokens that the model is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from llmlab.templates.messages import Message
from llmlab.tokenizer.token import Token

if TYPE_CHECKING:
    from llmlab.engine.model import Model


@dataclass(frozen=True)
class Chat:
    """What a template was given."""

    messages: Sequence[Message]
    add_generation_prompt: bool
    variables: Mapping[str, Any]  # tools, and anything else


@dataclass(frozen=True)
class Prompt:
    """What `Model.prompt` gives, and what every run starts from."""

    text: str
    tokens: tuple[Token, ...] = field(repr=False)
    chat: Chat | None = field(default=None, repr=False)  # None for raw text or ids
    model: "Model | None" = field(default=None, repr=False, compare=False)

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]
