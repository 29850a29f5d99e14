"""Making many long prompts quickly, and guessing the tokens of the replies between them.

A prompt with the origin of every token takes seconds when it is long. Following a cache needs only
the ids, and one request shares most of those with the last.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llmlab.cache.reuse import common_prefix
from llmlab.errors import LLMLabError
from llmlab.model import Model
from llmlab.prompts import llama_cpp, ollama
from llmlab.prompts.chat import fitted, render_chat
from llmlab.prompts.images import image_parts
from llmlab.prompts.markers import template_stops
from llmlab.prompts.prompt import Chat, Prompt
from llmlab.templates.environment import LLAMA_CPP, OLLAMA, REASONING, TRANSFORMERS
from llmlab.templates.messages import Message, as_messages
from llmlab.templates.template import without_origins
from llmlab.tokenizer.tokenizer import Tokenizer

MOST_STRETCHES = 8192  # whose ids are remembered
_ASKS = Message(role="user", content="Hi")


class Reader:
    """One model's prompts, as one engine makes them."""

    def __init__(self, model: Model, engine: str, tokenizer: Tokenizer | None = None) -> None:
        self.model, self.engine = model, engine
        self.tokenizer = tokenizer or model.tokenizer  # which is the server's, if we have no header
        self._memo: dict[tuple[str, str], list[int]] = {}

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        if len(self._memo) > MOST_STRETCHES:
            self._memo.clear()
        return self.tokenizer.encode(text, add_special, on_drop=lambda _: None, memo=self._memo)

    def text(self, chat: Chat) -> str:
        if chat.messages and chat.messages[-1].is_reply:  # a prefill is placed by its origins
            return render_chat(self.model.tokenizer, chat).text
        with without_origins():
            return render_chat(self.model.tokenizer, chat).text

    def sketch(self, chat: Chat) -> Prompt:
        """The prompt, with tokens that do not know where they came from."""
        if any(image_parts(chat.messages)):  # its text alone would not give its ids
            return self.model.prompt_of_chat(chat)
        chat = fitted(chat, self.model.tokenizer, self.encode)
        text = self.text(chat)
        ids = self.encode(text, add_special=chat.engine != TRANSFORMERS)
        if chat.ollama and (
            cut := ollama.too_many(len(ids), chat.ollama, bool(self.tokenizer.added_bos))
        ):
            del ids[cut.start : cut.stop]
            chat = replace(chat, ollama=replace(chat.ollama, cut=len(cut)))
        return Prompt(text, tuple(self.tokenizer.tokens(ids)), chat)

    def written(self, chat: Chat, reply: Mapping[str, Any]) -> list[int]:
        """The ids that the model most likely wrote for this message, without the one that ended it.

        They are what the template writes for it as a last turn. The chat before hardly matters.
        """
        thought = next(filter(None, map(reply.get, REASONING)), "")
        field = "reasoning" if chat.engine == OLLAMA else "reasoning_content"
        plain = {"role": "assistant", "content": reply.get("content") or "", field: thought or None}
        [message] = as_messages([plain | {"tool_calls": reply.get("tool_calls") or None}])
        setup = chat.ollama and replace(chat.ollama, skipped=0)
        short = replace(chat, messages=[_ASKS], add_generation_prompt=True, ollama=setup)
        opened, whole = self.text(short), ""
        with suppress(LLMLabError):
            whole = self.text(replace(short, messages=[_ASKS, message, _ASKS]))
            # As the template itself closes a last turn, where an engine would go on with it.
            whole = self._as_last_turn(short, message) or whole
        start = common_prefix(opened, whole)
        text = whole[start:] if whole else message.text
        if thought and thought.strip() not in text and (tags := chat.reply_format.thought):
            is_open = opened.rstrip().endswith(tags.opens.text.strip())
            text = tags.opens.text * (not is_open) + thought + tags.closes.text + message.text
        before, together = self.encode(opened[-200:]), self.encode(opened[-200:] + text)
        ids = together[len(before) :] if together[: len(before)] == before else self.encode(text)
        return self._up_to_its_end(ids, chat)

    def _as_last_turn(self, short: Chat, message: Message) -> str:
        variables = {**short.variables, "continue_final_message": False}
        closed = replace(
            short, messages=[_ASKS, message], add_generation_prompt=False, variables=variables
        )
        if short.engine == LLAMA_CPP:
            template = llama_cpp.template_for(short.template)
            variables = llama_cpp.variables_for(variables, template, short.now)
            closed = replace(closed, engine=None, template=template, variables=variables)
        return self.text(closed)

    def _up_to_its_end(self, ids: Sequence[int], chat: Chat) -> list[int]:
        own = self.model.tokenizer
        stops = [*template_stops(chat.template, own, {}).tokens, *own.tokens(own.stop_ids)]
        pieces, tokens = {token.piece for token in stops}, self.tokenizer.tokens(ids)
        return list(ids[: next((n for n, t in enumerate(tokens) if t.piece in pieces), None)])
