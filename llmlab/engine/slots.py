"""A context's slots: which one a prompt gets, and what it can reuse there."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from llmlab.cache.kv import KVCache, Stored
from llmlab.cache.reuse import FreeSlot, choose_slot, common_prefix
from llmlab.checks import check_text
from llmlab.errors import InputError
from llmlab.prompts.cache_use import NO_PROMPT, Cached, CacheUse, explain_reuse, with_rollback
from llmlab.prompts.prompt import Prompt, check_whole
from llmlab.templates.rendered import Span
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

REMEMBERED = 32  # requests that have left the cache, so that a later miss can be called an eviction


class Slot:
    """A KV cache, and the request that last used it."""

    def __init__(self, number: int, cache: KVCache) -> None:
        self.number, self.cache = number, cache
        self.prompt, self.reply = NO_PROMPT, ""
        self.last_used = 0
        self.lora: tuple[float, ...] = ()  # the adapters' scales, under which it was filled

    def __repr__(self) -> str:
        return f"<Slot {self.number}: {len(self.cache):,} tokens>"

    @property
    def ids(self) -> list[int]:
        """What a prompt could reuse."""
        return self.cache.exact_ids

    def suits(self, prompt: Prompt) -> bool:
        """Whether its keys and values are those that the prompt's model would compute."""
        return self.lora == prompt.model.lora_scales or not self.cache.ids

    @property
    def nbytes(self) -> int:
        """The memory that its keys, values, states and checkpoints take."""
        return self.cache.nbytes(len(self.cache), len(self.checkpoints))

    @property
    def checkpoints(self) -> tuple[int, ...]:
        """The positions that its recurrent or windowed layers can go back to."""
        return self.cache.checkpoints

    @property
    def cached(self) -> Cached:
        """What it holds, for explaining a miss."""
        return Cached(
            list(self.cache.ids), len(self.ids), self.prompt, self.reply, self.checkpoints
        )


PREFIX_PATH = "shared_prefix"


@dataclass(frozen=True, eq=False)
class SharedPrefix:
    """Text that starts every prompt of a context, with its own cache. It is evaluated only once.

    It never changes, so a request can go on with it after the context has been given another.
    """

    text: str
    tokens: tuple[Token, ...] = field(repr=False)  # with BOS, if the vocabulary adds one
    cache: KVCache = field(repr=False)

    @classmethod
    def of(cls, text: str, tokenizer: Tokenizer, cache: KVCache) -> "SharedPrefix":
        """The caller then prefills `cache` with its tokens."""
        check_text("shared_prefix", text)
        plain = tokenizer.tokenize(text, False, on_drop=lambda c: check_whole("shared_prefix", c))
        tokens = (
            *tokenizer.tokens(tokenizer.added_bos),
            *(replace(t, path=PREFIX_PATH) for t in plain),
        )
        if len(tokens) > cache.limit - 2:
            raise InputError(
                f"shared_prefix has {len(tokens):,} tokens, which leaves no room for a prompt and a "
                f"reply in a context of {cache.limit:,}. Shorten it, or raise n_ctx."
            )
        return cls(text, tokens, cache)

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
            spans=(Span(0, len(self.text), None, PREFIX_PATH), *spans) if spans else (),
            spellings=tuple(replace(s, token=_moved(s.token, by)) for s in prompt.spellings),
            shared_prefix=self.text,
            shared=len(self.tokens),
        )


def _moved(part: Any, by: int) -> Any:
    return part if part.start is None else replace(part, start=part.start + by, end=part.end + by)


class SlotPool:
    def __init__(self, tokenizer: Tokenizer, caches: list[KVCache], as_llama_server: bool) -> None:
        self.slots = tuple(Slot(number, cache) for number, cache in enumerate(caches))
        self._tokenizer, self._as_llama_server = tokenizer, as_llama_server
        self._evicted: deque[Cached] = deque(maxlen=max(REMEMBERED, 2 * len(caches)))
        self._clock = count(1)

    def choose(self, among: Iterable[Slot], prompt: Prompt) -> Slot:
        free = [
            FreeSlot(s.number, s.ids if s.suits(prompt) else [], len(s.prompt.tokens), s.last_used)
            for s in among
        ]
        return self.slots[choose_slot(free, prompt.ids, prompt.shared, self._as_llama_server)]

    def forecast(
        self, slot: Slot, prompt: Prompt, prefix: SharedPrefix | None, reuse: bool = True
    ) -> CacheUse:
        """Decide how much of `slot` a prompt reuses, and find why it is no more. `hand_over` acts on this.

        The rule itself is `plan_reuse`, in `cache/reuse.py`.
        """
        ids = prompt.ids
        shared = prefix.cache.reusable(len(ids) - 1) if prefix else 0
        if not slot.suits(prompt):
            note = "The slot was emptied, since it was filled under other scales of the adapters."
            use = replace(explain_reuse(self._tokenizer, Cached(), prompt), notes=(note,))
        elif reuse:
            # What some slot still has was not evicted, even if this prompt cannot have that slot.
            held = max(shared, *(common_prefix(other.ids, ids) for other in self.slots))
            earlier = [*self._evicted, *(other.cached for other in self.slots)]
            evicted = [old for old in reversed(earlier) if common_prefix(old.ids, ids) > held]
            use = explain_reuse(self._tokenizer, slot.cached, prompt, evicted)
            reusable = max(slot.cache.reusable(use.reused or 0), shared)
            use = with_rollback(use, self._tokenizer, slot.cached, reusable, slot.cache.memory, "")
        else:
            lost = tuple(self._tokenizer.tokens(slot.ids))
            use = replace(explain_reuse(self._tokenizer, Cached(), prompt), lost=lost)
        from_slot = use.reused or 0
        reused = max(from_slot, shared)  # the shared prefix can always be copied in
        return replace(
            use,
            reused=reused,
            evaluated=len(ids) - reused,
            evicted=max(use.evicted - (reused - from_slot), 0),
            shared=shared,
            slot=slot.number,
        )

    def hand_over(
        self, slot: Slot, prompt: Prompt, prefix: SharedPrefix | None, reuse: bool
    ) -> CacheUse:
        """Give `slot` to `prompt`. Its cache keeps only what that can reuse."""
        use = self.forecast(slot, prompt, prefix, reuse)
        reused = use.reused or 0
        self._remember(slot)
        if not slot.suits(prompt):
            slot.cache.keep(0)
        slot.lora = prompt.model.lora_scales
        if (
            prefix
            and slot.cache.reusable(min(reused, common_prefix(slot.ids, prompt.ids))) < reused
        ):
            slot.cache.fill(prefix.cache.ids, prefix.cache.stored())
        slot.cache.keep(reused)
        slot.cache.plan_checkpoints(len(prompt.tokens))
        slot.prompt, slot.reply = prompt, ""
        self.touch(slot)
        return use

    def restore(self, slot: Slot, cached: Cached, stored: Stored, lora: tuple[float, ...]) -> None:
        self._remember(slot)
        slot.cache.keep(0)
        slot.lora = lora
        slot.cache.fill(cached.ids[: cached.exact], stored)
        slot.prompt, slot.reply = cached.prompt, cached.reply
        self.touch(slot)

    def touch(self, slot: Slot) -> None:
        slot.last_used = next(self._clock)

    def _remember(self, slot: Slot) -> None:
        if slot.cache.ids:
            self._evicted.append(slot.cached)
