"""A step works out its details only when they are read."""

import pickle
import tracemalloc

import numpy as np
import pytest

from llmlab import Context, Sampling
from llmlab.records import step as steps
from llmlab.records.step import describe
from llmlab.tokenizer.token import Token, TokenType


def tokens(ids):
    return [Token(id, b"", TokenType.NORMAL) for id in ids]


def top_k(candidates, history):
    return candidates.where(candidates.logits >= np.sort(candidates.logits)[-40])


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"top_k": 0}, {"samplers": [top_k]}])
def test_they_are_what_the_whole_trace_gives(model, monkeypatch, settings):
    def run():
        return Context(model).complete("hello", max_tokens=4, seed=0, **settings)

    later = run()
    monkeypatch.setattr(steps, "FEW", 0)
    assert pickle.loads(pickle.dumps(later.steps)) == run().steps
    best = np.argsort(-model.logits(later.prompt.ids)[-1])[:20]
    assert [each.token.id for each in later.steps[0].alternatives] == best.tolist()


@pytest.mark.parametrize("top_k", [0, 40])
def test_until_then_it_keeps_nothing_as_large_as_the_vocabulary(top_k):
    logits = np.random.default_rng(0).normal(0, 9, 100_000)
    Sampling().apply(logits)  # which makes the ids that all steps share
    tracemalloc.start()
    kept = [describe(Sampling(top_k=top_k).apply(logits), 0, tokens) for _ in range(10)]
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 50_000 * len(kept)
