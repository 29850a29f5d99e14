"""The exercises on formats and on heads, and those that plug in a part of the student's own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llmlab.context import Context
from llmlab.exercises.marking import Hint, exercise, is_number, is_whole, list_of
from llmlab.experiments.evaluation.result import Evaluation
from llmlab.experiments.evaluation.statistics import interval
from llmlab.experiments.interventions import heads_off
from llmlab.experiments.sweep import sweep
from llmlab.kernels.numpy.attention import attend
from llmlab.model import Model
from llmlab.quant import CustomFormat
from llmlab.records.run import Run
from llmlab.templates.messages import MessageLike


@exercise("a whole number", lambda answer: is_whole(answer) and 0 < answer < 10**9)
def items_needed(n: int) -> Hint:
    low, high = interval(n // 2, n)
    if high - low > 0.101:
        return f"With {n:,} items it is {50 * (high - low):.1f} points either way."
    return None if n <= 420 else "That is enough, but far fewer would do."


@exercise("a number", is_number)
def coin_tosses(p: float, result: Evaluation) -> Hint:
    difference = result.compare(result.ranking[0], result.ranking[-1])
    if np.isclose(2 * p, difference.p, rtol=0.01, atol=0):
        return "That is one tail. Either format might have won, so double it."
    wins, losses = len(difference.wins), len(difference.losses)
    is_right = np.isclose(p, difference.p, rtol=0.01, atol=0)
    return (
        None if is_right else f"Of {wins + losses} tosses, count the ways to get {losses} or fewer."
    )


@exercise("a number", is_number)
def min_p_that_tames(
    min_p: float, model: Model, question: Sequence[MessageLike], score: Callable[[Run], bool]
) -> Hint:
    if not 0 <= min_p < 1:
        return "min_p is a share of the best token's probability: give one from 0 to just under 1."
    hot: dict[str, Any] = {"temperature": 3, "min_p": min_p, "max_tokens": 12}
    rows = sweep(model, [question], seeds=range(4), score=score, progress=False, **hot)
    if wrong := [row for row in rows if not row["score"]]:
        return f"Seed {wrong[0]['seed']} gives {wrong[0]['text']!r}. Let fewer tokens through."
    return None


@exercise(
    "a list of one to three (layer, head)",
    lambda a: list_of(list_of(is_whole, 2))(a) and 0 < len(a) < 4,
)
def stop_sooner(heads: Sequence[tuple[int, int]], model: Model, ids: list[int]) -> Hint:
    closer = [model.tokenizer.encode("<|im_end|>")]
    before, after = (np.exp(model.score(ids, closer, h)[0]) for h in (None, heads_off(heads)))
    return None if after > 1.2 * before else f"It goes from {before:.0%} to {after:.0%}."


@exercise("a function", callable)
def last_token_hook(hook: Callable[..., Any], model: Model, ids: list[int]) -> Hint:
    plain, hooked = (model.logits(ids, h) for h in (None, {"blk.22.heads": hook}))
    if not np.allclose(plain[:-1], hooked[:-1], atol=1e-3):
        return "It changes earlier tokens too. Use positions, which has each row's place."
    return "It changes nothing." if np.allclose(plain[-1], hooked[-1], atol=1e-3) else None


@exercise("a function", callable)
def three_levels(round: Callable[..., Any], weights: Any) -> Hint:
    rounded = CustomFormat("yours", 1.6, round)(rows := np.array(weights[:16]))
    if (most := max(len(np.unique(row)) for row in rounded)) > 3:
        return f"Some row has {most} different values."
    error = np.linalg.norm(rounded - rows) / np.linalg.norm(rows)
    return (
        None
        if error < 0.6
        else f"Its error is {error:.0%}. Try a smaller scale than the largest weight."
    )


@exercise("a function", callable)
def even_attention(function: Callable[..., Any], model: Model) -> Hint:
    right = model.with_attention(lambda q, k, v, scoring: attend(0 * q, k, v, scoring))
    yours, wanted = (m.logits([40, 50, 60, 70]) for m in (model.with_attention(function), right))
    is_right = np.allclose(yours, wanted, atol=0.05)
    return None if is_right else "Each token must take the plain mean of the values up to it."


@exercise("a function", callable)
def second_best(sampler: Callable[..., Any], model: Model) -> Hint:
    run = Context(model).complete("Once upon a time", samplers=[sampler], max_tokens=4, seed=0)
    ids = run.prompt.ids + run.ids
    order = np.argsort(-model.logits(ids[:-1])[-len(run.ids) :], axis=1)
    ranks = [int(np.flatnonzero(row == id)[0]) + 1 for row, id in zip(order, run.ids, strict=True)]
    return None if set(ranks) == {2} else f"The tokens that it took had the ranks {ranks}."
