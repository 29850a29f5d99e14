"""Perplexity: how well a model predicts a text."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from llmlab.arrays import Floats
from llmlab.checks import check_count, check_type
from llmlab.errors import InputError
from llmlab.kernels.numpy.activations import log_softmax
from llmlab.model import Model
from llmlab.progress import Progress
from llmlab.prompts.prompt import check_whole


@dataclass(frozen=True)
class Perplexity:
    """How many tokens a model is, in effect, choosing between at each step of a text."""

    value: float
    uncertainty: float  # one standard error
    scored: int  # tokens
    chunks: int
    n_ctx: int

    def __float__(self) -> float:
        return self.value


def perplexity(
    model: Model,
    text: str,
    *,
    n_ctx: int = 512,
    chunks: int | None = None,
    cache_type: str = "F32",
    progress: bool = False,
) -> Perplexity:
    """The model's perplexity on `text`, measured as `llama-perplexity` does.

    The text is cut into chunks of `n_ctx` tokens, and any remainder is dropped. Only the second
    half of a chunk is scored, so that every prediction has enough context.
    """
    check_type("model", model, Model, "what llmlab.load() gives")
    check_count("n_ctx", n_ctx, low=8, high=model.trained_length)
    ids = model.tokenizer.encode(
        text, parse_special=False, on_drop=partial(check_whole, "The text")
    )
    if len(ids) < n_ctx:
        raise InputError(
            f"The text has {len(ids):,} tokens, and one chunk takes {n_ctx:,}. "
            "Give more text, or lower n_ctx (-c)."
        )
    if chunks is not None:
        check_count("chunks", chunks, low=1)
    starts = range(0, len(ids) - n_ctx + 1, n_ctx)[:chunks]
    bos = model.tokenizer.added_bos
    losses = np.concatenate([
        _second_half(model, bos + ids[start + len(bos) : start + n_ctx], cache_type)
        for start in Progress("Perplexity", len(starts), "chunks", progress).over(starts)
    ])  # fmt: skip
    value = perplexity_of(losses)
    spread = float(losses.std()) / math.sqrt(max(len(losses) - 1, 1))
    return Perplexity(value, value * spread, len(losses), len(starts), n_ctx)


def perplexity_of(losses: Floats) -> float:
    """exp of the mean loss. A token's loss is its negative log-likelihood."""
    with np.errstate(over="ignore"):
        return float(np.exp(losses.mean(dtype=np.float64)))


def _second_half(model: Model, ids: list[int], cache_type: str) -> Floats:
    first = len(ids) // 2
    batches = model.logits_in_batches(ids, first, cache_type=cache_type)
    rows = (row for logits in batches for row in logits)
    return np.array(
        [-log_softmax(row)[id] for row, id in zip(rows, ids[first + 1 :], strict=False)]
    )
