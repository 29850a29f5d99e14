"""Where two models disagree: on a text, or on the replies of some chats."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.buffer import plain_type
from llmlab.checks import check_count, check_type
from llmlab.errors import InputError, warn
from llmlab.experiments.perplexity import perplexity_of
from llmlab.experiments.templates import stop_probability
from llmlab.interpret.activations import Guess
from llmlab.kernels.numpy.activations import log_softmax
from llmlab.model import Model
from llmlab.progress import Progress
from llmlab.prompts.prompt import Prompt, check_whole
from llmlab.quant.comparison import CustomFormat
from llmlab.rows import Rows, as_list
from llmlab.templates.messages import Message, as_messages
from llmlab.tokenizer.token import Token

MOST_CLOSING = 8  # tokens of the template's own that are read after a reply, to find where it stops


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
class ComparedReply:
    """One reply of a chat, as the two models predict it."""

    asked: str  # the message before it
    places: range  # its own, among the comparison's
    parts_at: int | None  # the first of them at which the two would take other tokens
    stop_probabilities: tuple[float, float]  # just after its text


@dataclass(frozen=True)
class Comparison:
    """What `llmlab.compare` gives. Pairs are (reference, other)."""

    names: tuple[str, str]
    perplexities: tuple[float, float]
    mean_kl: float
    agreement: float  # the share of places where both would take the same token
    first: Token | None = field(repr=False)  # of a text. Nothing comes before it to predict it
    places: tuple[Place, ...] = field(repr=False)
    replies: tuple[ComparedReply, ...] = field(default=(), repr=False)  # if it is on chats


def compare(
    reference: Model,
    other: Model | CustomFormat,
    text: str | Path | Iterable[Any],
    *,
    n_ctx: int = 512,
    cache_type: str = "F32",
    progress: bool = False,
) -> Comparison:
    """Compare two models that share a vocabulary, such as one model before and after quantizing or tuning.

    Of a text, every token but the first is scored, in chunks of `n_ctx` that each start afresh. Of a
    chat, or a list of chats, the replies are scored, whole and under `other`'s template. `other`
    stores its KV cache as `cache_type`, so a model beside itself shows what that costs.
    """
    check_type("reference", reference, Model, "what llmlab.load() gives")
    other = reference.with_weights(other) if isinstance(other, CustomFormat) else other
    check_type("other", other, Model, "what llmlab.load() gives, or a CustomFormat")
    if reference.tokenizer.vocabulary.texts != other.tokenizer.vocabulary.texts:
        raise InputError(
            "The two models have different vocabularies, so their predictions cannot be lined up. "
            "Compare two versions of one model."
        )
    check_count("n_ctx", n_ctx, low=4)
    lossy = None if plain_type(cache_type) == "F32" else plain_type(cache_type)
    if isinstance(text, str) and re.fullmatch(r"\S+\.(jsonl?|csv|parquet|txt)", text):
        raise InputError(f"text looks like a file's name. For its chats, give Path({text!r}).")
    if isinstance(text, str):
        first, places = _on_a_text(reference, other, text, n_ctx, cache_type, progress)
        replies: list[ComparedReply] = []
    else:
        first, places, replies, chats = None, [], [], _as_chats(text)
        for chat, variables in Progress("Comparing", len(chats), "chats", progress).over(chats):
            prompt = other.prompt(chat, False, **variables)
            _add_replies(reference, other, prompt, cache_type, places, replies)
    losses = -np.array([place.logprobs for place in places])
    return Comparison(
        names=(_label(reference, "F32" if lossy else None), _label(other, lossy)),
        perplexities=(perplexity_of(losses[:, 0]), perplexity_of(losses[:, 1])),
        mean_kl=float(np.mean([place.kl for place in places])),
        agreement=float(np.mean([place.agree for place in places])),
        first=first,
        places=tuple(places),
        replies=tuple(replies),
    )


def _on_a_text(
    reference: Model, other: Model, text: str, n_ctx: int, cache_type: str, progress: bool
) -> tuple[Token | None, list[Place]]:
    refuse = partial(check_whole, "The text")
    tokens = reference.tokenizer.tokenize(text, parse_special=False, on_drop=refuse)
    if len(tokens) < 2:
        raise InputError("text must have at least two tokens: one to read, and one to predict.")
    if min(n_ctx, len(tokens)) > (most := min(reference.trained_length, other.trained_length)):
        warn(f"n_ctx is cut to {most:,}, the length that the models were trained on.")
    places = _places(reference, other, tokens, min(n_ctx, most), cache_type)
    return tokens[0], list(Progress("Comparing", len(tokens) - 1, "tokens", progress).over(places))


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
            yield _place(tokens[index], p, q, reference)


def _place(token: Token, p: Floats, q: Floats, model: Model) -> Place:
    a, b = model.tokenizer.tokens([int(p.argmax()), int(q.argmax())])
    best = Guess(a, float(np.exp(p[a.id]))), Guess(b, float(np.exp(q[b.id])))
    kl = max(float(np.exp(p) @ (p - q)), 0.0)
    return Place(token, kl, (float(p[token.id]), float(q[token.id])), best)


def _as_chats(given: Any) -> list[tuple[list[Message], dict[str, Any]]]:
    """Each chat, with its variables for the template."""
    rows = [] if isinstance(given, Mapping) else list(Rows("text", given, ["messages"]))
    if broken := [row for row in rows if row.problem]:
        raise InputError(f"Line {broken[0].line} cannot be read. {broken[0].problem}.")
    listed = [given] if isinstance(given, Mapping) else [row.value for row in rows]
    is_one = listed and isinstance(listed[0], Mapping) and listed[0].keys() & {"role", "from"}
    chats = []
    for chat in [listed] if is_one else listed:
        own = {name: as_list(v) for name, v in chat.items()} if isinstance(chat, Mapping) else {}
        tools = {"tools": own["tools"]} if own.get("tools") else {}
        chats.append(
            (as_messages(own or chat), {**(own.get("chat_template_kwargs") or {}), **tools})
        )
    if not chats or not all(any(m.is_reply and m.text.strip() for m in c[1:]) for c, _ in chats):
        raise InputError("Give a text, or chats that each have a reply from the assistant.")
    return chats


def _add_replies(
    reference: Model,
    other: Model,
    prompt: Prompt,
    cache_type: str,
    places: list[Place],
    replies: list[ComparedReply],
) -> None:
    """Score each reply of one chat, with the stop token that follows it."""
    check_whole("A chat", prompt.dropped)
    ids, messages, before = prompt.ids, as_messages(prompt.messages), len(replies)
    if len(ids) > (most := min(reference.trained_length, other.trained_length)):
        raise InputError(f"A chat has {len(ids):,} tokens, and the models take {most:,}.")
    sides, stop_ids = ((reference, "F32"), (other, cache_type)), other.stop_ids | prompt.stops.ids
    # Row i has the two predictions for token i + 1.
    rows = enumerate(
        zip(*(_logprobs(model, ids, 0, len(ids), type) for model, type in sides), strict=True)
    )
    for number in (n for n, message in enumerate(messages) if n and message.is_reply):
        path = re.compile(rf"messages\[{number}\]\.(?!role)")
        if not (
            own := [
                i for i, token in enumerate(prompt.tokens) if i and path.match(token.path or "")
            ]
        ):
            continue
        first, end, start = own[0], own[-1] + 1, len(places)
        closing = list(
            takewhile(lambda token: not token.path, prompt.tokens[end : end + MOST_CLOSING])
        )
        after = []
        for index, (p, q) in rows:
            if first <= index + 1 < end + any(t.id in stop_ids for t in closing[:1]):
                places.append(_place(prompt.tokens[index + 1], p, q, reference))
            after += [(p, q)] * (index + 1 >= end)
            if index + 1 >= end + max(len(closing), 1) - 1:
                break
        a, b = (
            stop_probability(prompt, other, end, list(side)) for side in zip(*after, strict=True)
        )
        mine = range(start, len(places))
        parts_at = next((i for i in mine if not places[i].agree), None)
        replies.append(ComparedReply(messages[number - 1].text, mine, parts_at, (a, b)))
    if len(replies) == before:
        raise InputError("The template leaves a chat's replies out, or hides where they are.")


def _logprobs(
    model: Model, ids: Sequence[int], first: int, n_ctx: int, cache_type: str
) -> Iterator[Floats]:
    """Each position's log-probabilities, in float64: a small KL is a difference of near-equal numbers."""
    for logits in model.logits_in_batches(ids, first, n_ctx=n_ctx, cache_type=cache_type):
        yield from (log_softmax(row.astype(np.float64)) for row in logits)


def _label(model: Model, cache_type: str | None) -> str:
    label = f"{Path(model.file.location).name} ({model.file.bits_per_weight:.1f} bits a weight)"
    label = ", with ".join([label, *model.changes])
    if cache_type is None:
        return label
    size = model.decoder.new_cache(1, cache_type).bytes_per_token
    return f"{label}, {cache_type} cache ({size:,} bytes a token)"
