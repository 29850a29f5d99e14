"""The log-probability of a continuation, after a prompt that is read only once."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.cache.reuse import common_prefix
from llmlab.checks import check_memory, check_text, some_of
from llmlab.engine.prefill import LOGIT_ROWS, run_together
from llmlab.errors import InputError, LongPromptError
from llmlab.kernels import Kernels
from llmlab.kernels.numpy.activations import log_softmax
from llmlab.layers.batch import Chunk, Hooks
from llmlab.layers.decoder import Decoder
from llmlab.prompts.header import Header
from llmlab.prompts.prompt import Prompt, check_whole
from llmlab.tokenizer.tokenizer import Tokenizer

FORK_BYTES = 2**28  # of cache, that are copied at one time


class Question(NamedTuple):
    context: list[int]
    continuations: list[list[int]]
    note: str = ""  # if some continuation joined with the prompt's last token


def as_question(model: Header, prompt: Prompt, continuations: Sequence[Any]) -> Question:
    """The ids to read, and those to score. Each continuation is text, or else each is ids."""
    check_whole("prompt", prompt.dropped)
    texts = [each for each in continuations if isinstance(each, str)]
    if not continuations or not all(map(len, continuations)) or 0 < len(texts) < len(continuations):
        raise InputError("Give some continuations that are not empty: all as text, or all as ids.")
    if not texts:
        ids = [model.tokenizer.check_ids(each) for each in continuations]
        return _fitting(model, Question(prompt.ids, ids))
    for text in texts:
        check_text("A continuation", text)
    return _fitting(model, _cut(model.tokenizer, prompt, texts))


def _cut(tokenizer: Tokenizer, prompt: Prompt, texts: list[str]) -> Question:
    """Tokenize the prompt and each text together, and cut them apart as lm-evaluation-harness does.

    It moves any white space that ends the prompt to the continuation, which then gets the tokens
    that lie past the prompt's own number.
    """
    refuse = partial(check_whole, "A continuation")
    alone = [tokenizer.encode(text, add_special=False, on_drop=refuse) for text in texts]
    own, together = prompt.ids, partial(_encode_like, tokenizer, prompt)
    if (again := together(prompt.text)) != own:  # it came as ids, or has an image
        wholes = [together(prompt.text + text) for text in texts]
        rests = [whole[len(again) :] if whole[: len(again)] == again else [] for whole in wholes]
        return Question(own, [rest or each for rest, each in zip(rests, alone, strict=True)])
    context, wholes = (
        together(prompt.text.rstrip()) or own,
        [together(prompt.text + t) for t in texts],
    )
    fused = [text for text, whole in zip(texts, wholes, strict=True) if whole[: len(own)] != own]
    # A template's last line break is no part of a reply. And one that is within a token, as in
    # ":\n", would be lost altogether by the harness's rule.
    if not fused and (prompt.chat or own[: len(context)] != context):
        context = own
    ids = [whole[len(context) :] or each for whole, each in zip(wholes, alone, strict=True)]
    if not fused:
        return Question(context, ids)
    scored = (
        f"{t!r:.30} as {tokenizer.decode(ids[texts.index(t)], special=True)!r:.30}" for t in fused
    )
    note = (
        f"A continuation joins with the prompt's last token, {prompt.tokens[-1].text!r}. So after "
        f"{tokenizer.decode(context[-3:], special=True)!r}, this scores {some_of(list(scored), 4)}."
    )
    return Question(context, ids, note)


def _encode_like(tokenizer: Tokenizer, prompt: Prompt, text: str) -> list[int]:
    """The ids of a text that starts as the prompt does: with its BOS, and with its messages as text."""
    stay_text = {each.token.start for each in prompt.spellings if not each.is_read}
    bos = [token.id for token in prompt.tokens[:1] if token.start is None]
    places = tokenizer.places(text, True, lambda found: found.start in stay_text, lambda _: None)
    return bos + [id for id, _, _ in places]


def _fitting(model: Header, question: Question) -> Question:
    length = len(question.context) + max(map(len, question.continuations)) - 1
    if length > model.trained_length:
        raise LongPromptError(
            f"The prompt and a continuation have {length:,} tokens, and this model takes "
            f"{model.trained_length:,}.",
            length,
        )
    return question


class Scorer:
    """Scores questions. What they all start with is read once, and is kept for the next call."""

    def __init__(self, decoder: Decoder, kernels: Kernels, hooks: Hooks | None = None) -> None:
        self._decoder, self._kernels, self._hooks = decoder, kernels, hooks or {}
        self._shared: KVCache | None = None

    def __call__(self, questions: Sequence[Question]) -> list[Floats]:  # each is [continuations]
        short = self._decoder.rope.short_context if self._decoder.rope else 0
        lengths = [len(q.context) + max(map(len, q.continuations)) - 1 for q in questions]
        # Phi-3 chooses its RoPE by a cache's limit, so questions on either side cannot share one.
        if min(lengths) <= short < max(lengths):
            return [self([question])[0] for question in questions]
        contexts = [question.context[:-1] for question in questions]
        start = reduce(lambda a, b: a[: common_prefix(a, b)], contexts)
        shared = self.after(start, short if max(lengths) <= short else 2**31)
        check_memory("Its cache", 3 * shared.nbytes(max(lengths)), "Use a shorter prompt.")
        at_once = max(FORK_BYTES // max(shared.nbytes(max(lengths)), 1), 1)
        groups = (questions[at : at + at_once] for at in range(0, len(questions), at_once))
        return [scores for group in groups for scores in self._score(shared, group, at_once)]

    def after(self, ids: list[int], n_ctx: int) -> KVCache:
        """The shared cache, holding just these ids."""
        if self._shared is None or self._shared.limit != n_ctx:
            self._shared = self._decoder.new_cache(n_ctx)
        cache = self._shared
        cache.keep(common_prefix(cache.ids, ids))
        if missing := ids[len(cache.ids) :]:
            self._run([Chunk(cache, missing, self._hooks)])
        return cache

    def _score(
        self, shared: KVCache, questions: Sequence[Question], at_once: int
    ) -> Iterator[Floats]:
        asked = [Chunk(shared.fork(), q.context[len(shared.ids) :], self._hooks) for q in questions]
        last_rows = np.stack([x[-1] for x in self._run(asked)])
        firsts = log_softmax(self._decoder.logits(last_rows, self._kernels))  # [questions, ids]
        totals = [
            row[[ids[0] for ids in q.continuations]].astype(float)
            for row, q in zip(firsts, questions, strict=True)
        ]
        # A continuation of one token is done. Each longer one goes on from a copy of its question's cache.
        longer = [
            (n, c, ids)
            for n, q in enumerate(questions)
            for c, ids in enumerate(q.continuations)
            if ids[1:]
        ]
        for at in range(0, len(longer), at_once):
            group = longer[at : at + at_once]
            chunks = [Chunk(asked[n].cache.fork(), ids[:-1], self._hooks) for n, _, ids in group]
            logprobs = self._logprobs(
                np.concatenate(self._run(chunks)), [id for *_, ids in group for id in ids[1:]]
            )
            for n, c, ids in group:
                totals[n][c] += sum(next(logprobs) for _ in ids[1:])
        return iter(totals)

    def _run(self, chunks: list[Chunk]) -> list[Floats]:
        return run_together(self._decoder, self._kernels, chunks)

    def _logprobs(self, x: Floats, ids: list[int]) -> Iterator[float]:
        for at in range(0, len(x), LOGIT_ROWS):
            rows = log_softmax(self._decoder.logits(x[at : at + LOGIT_ROWS], self._kernels))
            yield from rows[np.arange(len(rows)), ids[at : at + LOGIT_ROWS]].tolist()
