"""One request of a log or a proxy, with what was found out about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from llmlab.doctor.finding import Finding
from llmlab.errors import gathering_warnings
from llmlab.parsing.other_apis import Counts
from llmlab.parsing.reported import Received
from llmlab.prompts.cache_use import CacheUse
from llmlab.prompts.chat import render_chat
from llmlab.prompts.header import as_prompt
from llmlab.prompts.origins import with_origin
from llmlab.prompts.prompt import Chat, Prompt
from llmlab.traffic.log import Row
from llmlab.traffic.reader import Reader


@dataclass(eq=False)
class Request:
    number: int  # from 1
    row: Row = field(repr=False)
    conversation: int | None = None  # from 1. None if it has no prompt
    length: int | None = None  # of its prompt, in tokens
    cache: CacheUse = field(default_factory=CacheUse)  # with the server's counts, if it gave any
    forecast: int | None = field(default=None, repr=False)  # what we expected it to reuse
    reread: int = field(default=0, repr=False)  # tokens of an earlier request that were read again
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = field(
        default=(), repr=False
    )  # disagreements, and what was not checked
    reply: Received | None = field(default=None, repr=False)
    error: str | None = field(default=None, repr=False)  # the server's
    chat: Chat | None = field(default=None, repr=False)
    reader: Reader | None = field(default=None, repr=False)

    @property
    def body(self) -> Mapping[str, Any]:
        return self.row.body

    @property
    def counts(self) -> Counts:
        """What the server reported."""
        return self.reply.counts if self.reply else Counts()

    @property
    def ending(self) -> str:
        """How the reply ended, in the server's word, or "" if that is not known."""
        if self.row.has_left and not (self.reply and self.reply.reason):
            return "the client left"
        if self.error or (self.row.status or 0) >= 400:
            return f"error {self.row.status or ''}".strip()
        return (self.reply and self.reply.reason) or ""

    @property
    def prompt(self) -> Prompt | None:
        """Its prompt, with the origin of each token. It is made anew each time, since it can be large."""
        if not (reader := self.reader) or self.length is None:
            return None
        with gathering_warnings():
            if not self.chat:
                return raw_prompt(reader, self.body["prompt"])
            if reader.tokenizer is reader.model.tokenizer:
                return reader.model.prompt_of_chat(self.chat)
            return _with_servers_tokens(reader, self.chat)


def raw_prompt(reader: Reader, given: Any) -> Prompt:
    if isinstance(given, str):
        return Prompt(given, tuple(reader.tokenizer.tokens(reader.encode(given, add_special=True))))
    return as_prompt(reader.model, given)


def _with_servers_tokens(reader: Reader, chat: Chat) -> Prompt:
    rendered, tokens, at = render_chat(reader.model.tokenizer, chat), [], 0
    data = rendered.text.encode()
    characters = [
        n for n, character in enumerate(rendered.text) for _ in character.encode()
    ]  # by byte
    for token in reader.sketch(chat).tokens:
        # The tokenizer may add a BOS or a space that the text does not have.
        piece = next(
            (p for p in (token.piece, token.piece[1:]) if p and data.startswith(p, at)), b""
        )
        if piece:
            token = replace(token, start=characters[at], end=characters[at + len(piece) - 1] + 1)
        tokens.append(with_origin(token, rendered))
        at += len(piece)
    return Prompt(rendered.text, tuple(tokens), chat, spans=rendered.spans)
