"""Measuring models on a text: one model's perplexity, and where two models disagree."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.buffer import plain_type
from llmlab.checks import check_count, check_type
from llmlab.errors import InputError, warn
from llmlab.interpret.activations import Guess
from llmlab.kernels.numpy.activations import log_softmax
from llmlab.model import Model
from llmlab.progress import Progress
from llmlab.prompts.prompt import check_whole
from llmlab.tokenizer.token import Token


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
    value = _perplexity_of(losses)
    spread = float(losses.std()) / math.sqrt(max(len(losses) - 1, 1))
    return Perplexity(value, value * spread, len(losses), len(starts), n_ctx)


def _perplexity_of(losses: Floats) -> float:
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


@dataclass(frozen=True, slots=True)
class Place:
    """One token of the text, and what the two models expected there. Pairs are (reference, other)."""

    token: Token
    kl: float  # the KL divergence, KL(reference ‖ other), in nats
    logprobs: tuple[float, float]  # of the token that really came
    best: tuple[Guess, Guess]

    @property
    def probabilities(self) -> tuple[float, float]:
        return math.exp(self.logprobs[0]), math.exp(self.logprobs[1])

    @property
    def agree(self) -> bool:
        return self.best[0].token.id == self.best[1].token.id


@dataclass(frozen=True)
class Comparison:
    """What `llmlab.compare` gives. Pairs are (reference, other)."""

    names: tuple[str, str]
    perplexities: tuple[float, float]
    mean_kl: float
    agreement: float  # the share of places where both would take the same token
    first: Token = field(repr=False)  # nothing comes before it, so it is not predicted
    places: tuple[Place, ...] = field(repr=False)


def compare(
    reference: Model,
    other: Model,
    text: str,
    *,
    n_ctx: int = 512,
    cache_type: str = "F32",
    progress: bool = False,
) -> Comparison:
    """Compare two models that share a vocabulary, such as one model before and after quantizing.

    Every token but the first is scored, in chunks of `n_ctx` that each start afresh. `other`
    stores its KV cache as `cache_type`, so a model beside itself shows what that costs.
    """
    for name, model in (("reference", reference), ("other", other)):
        check_type(name, model, Model, "what llmlab.load() gives")
    if reference.tokenizer.vocabulary.texts != other.tokenizer.vocabulary.texts:
        raise InputError(
            "The two models have different vocabularies, so their predictions cannot be lined up. "
            "Compare two versions of one model."
        )
    check_count("n_ctx", n_ctx, low=4)
    lossy = None if plain_type(cache_type) == "F32" else plain_type(cache_type)
    refuse = partial(check_whole, "The text")
    tokens = reference.tokenizer.tokenize(text, parse_special=False, on_drop=refuse)
    if len(tokens) < 2:
        raise InputError("text must have at least two tokens: one to read, and one to predict.")
    if min(n_ctx, len(tokens)) > (most := min(reference.trained_length, other.trained_length)):
        warn(f"n_ctx is cut to {most:,}, the length that the models were trained on.")
    n_ctx = min(n_ctx, most)
    bar = Progress("Comparing", len(tokens) - 1, "tokens", progress)
    places = list(bar.over(_places(reference, other, tokens, n_ctx, cache_type)))
    losses = -np.array([place.logprobs for place in places])
    return Comparison(
        names=(_label(reference, "F32" if lossy else None), _label(other, lossy)),
        perplexities=(_perplexity_of(losses[:, 0]), _perplexity_of(losses[:, 1])),
        mean_kl=float(np.mean([place.kl for place in places])),
        agreement=float(np.mean([place.agree for place in places])),
        first=tokens[0],
        places=tuple(places),
    )


def _places(
    reference: Model, other: Model, tokens: Sequence[Token], n_ctx: int, cache_type: str
) -> Iterator[Place]:
    ids = [token.id for token in tokens[:-1]]
    bos = ids[:1] if reference.tokenizer.vocabulary.add_bos else []  # every chunk needs its own
    for start in range(0, len(ids), n_ctx - len(bos)):
        lead = bos if start else []
        chunk = lead + ids[start : start + n_ctx - len(bos)]
        sides = ((reference, "F32"), (other, cache_type))
        rows = (_logprobs(model, chunk, len(lead), n_ctx, type) for model, type in sides)
        for index, (p, q) in enumerate(zip(*rows, strict=True), start=start + 1):
            token, (a, b) = tokens[index], reference.tokenizer.tokens([p.argmax(), q.argmax()])
            best = Guess(a, float(np.exp(p[a.id]))), Guess(b, float(np.exp(q[b.id])))
            kl = max(float(np.exp(p) @ (p - q)), 0.0)
            yield Place(token, kl, (float(p[token.id]), float(q[token.id])), best)


def _logprobs(
    model: Model, ids: Sequence[int], first: int, n_ctx: int, cache_type: str
) -> Iterator[Floats]:
    """Each position's log-probabilities, in float64: a small KL is a difference of near-equal numbers."""
    for logits in model.logits_in_batches(ids, first, n_ctx=n_ctx, cache_type=cache_type):
        yield from (log_softmax(row.astype(np.float64)) for row in logits)


def _label(model: Model, cache_type: str | None) -> str:
    label = f"{Path(model.file.location).name} ({model.file.bits_per_weight:.1f} bits a weight)"
    if cache_type is None:
        return label
    size = model.decoder.new_cache(1, cache_type).bytes_per_token
    return f"{label}, {cache_type} cache ({size:,} bytes a token)"
