"""A fixed start for every prompt of a context, which goes through the model only once."""

from dataclasses import dataclass, field, replace
from typing import Any

from llmlab.cache.kv import KVCache
from llmlab.checks import check_text
from llmlab.engine.lane import Lane
from llmlab.engine.model import Model
from llmlab.engine.prompt import Prompt, check_whole
from llmlab.errors import InputError
from llmlab.templates.rendered import Span
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

PATH = "shared_prefix"


@dataclass(frozen=True, eq=False)
class SharedPrefix:
    """It never changes. So a request that has one can go on with it after it has been replaced."""

    text: str
    tokens: tuple[Token, ...] = field(repr=False)  # with BOS, if the vocabulary adds one
    cache: KVCache = field(repr=False)

    def before(self, prompt: Prompt, tokenizer: Tokenizer) -> Prompt:
        """The prompt with this prefix, in place of its BOS and of any prefix that it had."""
        bos = tokenizer.added_bos
        skip = prompt.shared or (len(bos) if prompt.ids[: len(bos)] == bos else 0)
        by = len(self.text) - len(prompt.shared_prefix)
        spans = [_moved(span, by) for span in prompt.spans if span.end > len(prompt.shared_prefix)]
        return replace(
            prompt,
            text=self.text + prompt.text.removeprefix(prompt.shared_prefix),
            tokens=(*self.tokens, *(_moved(token, by) for token in prompt.tokens[skip:])),
            spans=(Span(0, len(self.text), None, PATH), *spans) if spans else (),
            spellings=tuple(replace(s, token=_moved(s.token, by)) for s in prompt.spellings),
            shared_prefix=self.text,
            shared=len(self.tokens),
        )


def evaluate_prefix(model: Model, text: str, cache: KVCache) -> SharedPrefix:
    check_text("shared_prefix", text)
    tokenizer = model.tokenizer
    plain = tokenizer.tokenize(text, False, on_drop=lambda c: check_whole("shared_prefix", c))
    own = [replace(token, path=PATH) for token in plain]
    tokens = (*tokenizer.tokens(tokenizer.added_bos), *own)
    if len(tokens) > cache.limit - 2:
        raise InputError(
            f"shared_prefix has {len(tokens):,} tokens, which leaves no room for a prompt and a "
            f"reply in a context of {cache.limit:,}. Shorten it, or raise n_ctx."
        )
    Lane(model, cache).read_alone([token.id for token in tokens])
    return SharedPrefix(text, tokens, cache)


def _moved(part: Any, by: int) -> Any:
    return part if part.start is None else replace(part, start=part.start + by, end=part.end + by)
