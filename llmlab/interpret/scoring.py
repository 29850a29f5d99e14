"""The log-probability of a continuation, after a prompt that is read only once."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.cache.reuse import common_prefix
from llmlab.checks import check_memory, check_text
from llmlab.engine.prefill import LOGIT_ROWS, run_together
from llmlab.errors import InputError, LongPromptError
from llmlab.kernels import Kernels
from llmlab.kernels.numpy.activations import log_softmax
from llmlab.layers.batch import Chunk, Hooks
from llmlab.layers.decoder import Decoder
from llmlab.prompts.header import Header
from llmlab.prompts.prompt import Prompt, check_whole

FORK_BYTES = 2**28  # of cache, that are copied at one time


class Question(NamedTuple):
    context: list[int]
    continuations: list[list[int]]
    note: str = ""  # if some continuation joined with the prompt's last token


def as_question(model: Header, prompt: Prompt, continuations: Sequence[Any]) -> Question:
    """Cut the two into tokens as lm-evaluation-harness does.

    Any white space that ends the prompt moves to the continuation. Then the two are tokenized
    together, and the continuation gets the tokens that lie past the prompt's own number.
    """
    check_whole("prompt", prompt.dropped)
    tokenizer, texts = model.tokenizer, [each for each in continuations if isinstance(each, str)]
    if (
        not continuations
        or not all(len(each) for each in continuations)
        or 0 < len(texts) < len(continuations)
    ):
        raise InputError("Give some continuations that are not empty: all as text, or all as ids.")
    for text in texts:
        check_text("A continuation", text)
    stay_text = {each.token.start for each in prompt.spellings if not each.is_read}
    added = [token.id for token in prompt.tokens[:1] if token.start is None]

    def encode(text: str) -> list[int]:
        dropped: list[str] = []
        places = tokenizer.places(
            text, True, lambda found: found.start in stay_text, dropped.append
        )
        check_whole("A continuation", dropped)
        return added + [id for id, _, _ in places]

    def alone(text: str) -> list[int]:
        return tokenizer.encode(
            text, add_special=False, on_drop=lambda c: check_whole("A continuation", c)
        )

    if not texts:
        return _fitting(
            model, Question(prompt.ids, [tokenizer.check_ids(each) for each in continuations])
        )
    if (
        encode(prompt.text) != prompt.ids
    ):  # it was given as ids, which its text would not bring back
        return _fitting(model, Question(prompt.ids, list(map(alone, texts))))
    context, wholes = (
        encode(prompt.text.rstrip()) or prompt.ids,
        [encode(prompt.text + text) for text in texts],
    )
    ids = [whole[len(context) :] or alone(text) for whole, text in zip(wholes, texts, strict=True)]
    fused = [
        text
        for whole, text in zip(wholes, texts, strict=True)
        if whole[: len(prompt.ids)] != prompt.ids
    ]
    if not fused:
        return _fitting(model, Question(context, ids))
    scored = tokenizer.decode(ids[texts.index(fused[0])], special=True)
    note = (
        f"{fused[0]!r:.40} joins with the prompt's last token, {prompt.tokens[-1].text!r}. As in "
        f"lm-evaluation-harness, it is scored as {scored!r:.40}."
    )
    return _fitting(model, Question(context, ids, note))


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
        if min(lengths) <= short < max(lengths):  # Phi-3 chooses its RoPE by the length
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
        firsts = log_softmax(
            self._decoder.logits(last_rows, self._kernels)
        )  # [questions, vocabulary]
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
