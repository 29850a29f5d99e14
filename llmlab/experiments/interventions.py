"""Finding which parts of a model matter, with hooks: ablation, patching, attribution and steering."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.cache.reuse import common_prefix
from llmlab.checks import check_count, check_names, check_type, one_or_many
from llmlab.engine.prefill import run_together
from llmlab.errors import InputError
from llmlab.interpret.parts import UserHooks, as_hooks
from llmlab.interpret.scoring import FORK_BYTES, Scorer
from llmlab.kernels.numpy.activations import log_softmax
from llmlab.layers.attention import CachedAttention
from llmlab.layers.basic import LayerNorm
from llmlab.layers.batch import Chunk, sees_ahead
from llmlab.layers.blocks import Gemma4Block
from llmlab.model import Model
from llmlab.models.steering import ControlVector
from llmlab.progress import Progress
from llmlab.prompts.cache_use import PromptOrChat, prompt_of
from llmlab.prompts.header import as_prompt
from llmlab.prompts.prompt import Prompt, check_whole
from llmlab.tokenizer.token import Token

Trial = tuple[int, UserHooks]  # hooks, and the first position that they change


@dataclass(frozen=True, eq=False)
class Effects:
    """A number for each layer and column. NaN is for a part that the layer does not have."""

    title: str
    meaning: str = field(repr=False)
    values: Floats = field(repr=False)  # [layers, columns]
    columns: tuple[str, ...] = field(repr=False)
    baseline: float  # what the values are changes to
    prompt: Prompt = field(repr=False)

    def largest(self, count: int = 5, sign: int = 1) -> list[tuple[int, int]]:
        """The (layer, column) of the highest values, or with `sign=-1` of the lowest."""
        order = np.argsort(-sign * self.values, axis=None)[
            : min(count, int(np.isfinite(self.values).sum()))
        ]
        return [divmod(int(index), len(self.columns)) for index in order]


def heads_off(heads: Iterable[tuple[int, int]]) -> dict[str, Any]:
    """Hooks that set the output of each (layer, head) to zero."""

    def zeroed(chosen: list[int], x: Floats) -> Floats:  # [tokens, heads, value_dim]
        for head in chosen:
            check_count("A head", head, high=x.shape[1] - 1)
        x[:, chosen] = 0
        return x

    pairs = one_or_many(heads)
    if not all(len(one_or_many(pair)) == 2 for pair in pairs):
        raise InputError("heads must be a list of (layer, head), such as [(3, 0)].")
    layers = dict.fromkeys(layer for layer, _ in pairs)
    return {
        f"blk.{n}.heads": partial(zeroed, [h for layer, h in pairs if layer == n]) for n in layers
    }


def ablate_heads(
    model: Model, prompt: PromptOrChat, token: int | str, *, last_only: bool = False
) -> Effects:
    """Switch off each head in turn, and see how the log-probability of `token` after `prompt` changes.

    With `last_only`, a head is off only at the prompt's last token, which is much quicker.
    """
    read, wanted = _read(model, prompt), _one_token(model, token)
    layers, start = model.decoder.attention_layers, len(read.tokens) - 1 if last_only else 0
    places = [(layer, head) for layer, each in layers.items() for head in range(each.heads)]
    if not places:
        raise InputError("This model has no attention heads.")
    trials: list[Trial] = [(start, {}), *((start, heads_off([place])) for place in places)]
    baseline, *logprobs = (float(row[wanted.id]) for row in _outcomes(model, read.ids, trials))
    values = np.full((len(model.layers), max(each.heads for each in layers.values())), np.nan)
    values[tuple(zip(*places, strict=True))] = np.array(logprobs) - baseline
    where = "at the last token" if last_only else "everywhere"
    meaning = f"the change in the log-probability of {wanted.text!r}, with one head off {where}"
    columns = tuple(f"head {head}" for head in range(values.shape[1]))
    return Effects("Head ablation", meaning, values, columns, baseline, read)


def patch_activations(
    model: Model,
    clean: PromptOrChat,
    corrupted: PromptOrChat,
    token: int | str,
    *,
    kind: str = "residual",
) -> Effects:
    """Run `corrupted` with one layer's activation at one position taken from `clean`, for each in turn.

    A value is the share of the gap in the log-probability of `token` that the patch closes.
    """
    check_names("kind to patch", [kind], ("residual", "attn_out", "ffn_out"))
    good, bad, wanted = _read(model, clean), _read(model, corrupted), _one_token(model, token)
    if good.ids == bad.ids:
        raise InputError("The two prompts are the same. Change a token of one.")
    if len(good.tokens) != len(bad.tokens):
        raise InputError(
            f"The prompts must have as many tokens. They have {len(good.tokens):,} and "
            f"{len(bad.tokens):,}."
        )
    source, length = model.activations(good, kinds=kind), len(good.tokens)

    def patch(name: str, at: int, x: Floats, positions: Ints) -> Floats:
        x[positions == at] = source[name][at]
        return x

    # Before the first token that differs, the two runs are the same.
    first, layers = common_prefix(good.ids, bad.ids), source.layers_with(kind)
    places = [(layer, at) for at in range(first, length) for layer in layers]
    named = [(f"blk.{layer}.{kind}", at) for layer, at in places]
    # The parts of one of Gemma's tiles see each other, so a trial starts where its tile does.
    starts = [at - id.cell if sees_ahead(id) else at for at, id in enumerate(bad.ids)]
    trials = [(starts[at], {name: partial(patch, name, at)}) for name, at in named]
    low, high = (float(model.score(each, [[wanted.id]])[0]) for each in (bad, good))
    if abs(high - low) < 1e-3:
        raise InputError(
            f"The two prompts give {wanted.text!r} the same probability, so there is no gap."
        )
    values = np.full((len(model.layers), length), np.nan)
    values[layers] = 0
    for place, row in zip(places, _outcomes(model, bad.ids, trials), strict=True):
        values[place] = (row[wanted.id] - low) / (high - low)
    meaning = (
        f"the share of the clean prompt's log-probability of {wanted.text!r} that one "
        f"{kind} brings back"
    )
    names = (
        a.text if a.id == b.id else f"{a.text}/{b.text}"
        for a, b in zip(good.tokens, bad.tokens, strict=True)
    )
    return Effects("Activation patching", meaning, values, tuple(names), 0.0, bad)


def attribute_logit(model: Model, prompt: PromptOrChat, token: int | str) -> Effects:
    """What each head and feed-forward network adds directly to the logit of `token`.

    The last residual stream is a sum, and with the final norm's divisor held fixed, so is the logit.
    `baseline` is the rest: the embedding, biases and adapters. All is before any soft cap.
    """
    read, wanted, decoder = _read(model, prompt), _one_token(model, token), model.decoder
    inside = model.activations(read, kinds=["residual", "heads", "attn_out", "ffn_out"])
    last = {name: array[-1] for name, array in inside.items()}
    x, norm = last[f"blk.{len(decoder.layers) - 1}.residual"], decoder.output_norm
    row = decoder.output.weight.rows(np.array([wanted.id]))[0] / (decoder.logit_divisor or 1)
    direction = row * norm.weight
    if isinstance(norm, LayerNorm):  # which takes away the mean
        direction, x = direction - direction.mean(), x - x.mean()
    direction = direction / np.sqrt(np.mean(x**2) + norm.epsilon)

    heads = max((each.heads for each in decoder.attention_layers.values()), default=0)
    values = np.full((len(decoder.layers), heads + 2), np.nan)
    for n, block in reversed(list(enumerate(decoder.layers))):
        direction = direction * block.scale if isinstance(block, Gemma4Block) else direction
        if isinstance(block.attention, CachedAttention):
            each = _by_head(block.attention, last[f"blk.{n}.heads"], last[f"blk.{n}.attn_out"])
            values[n, : len(each)] = each @ direction
        elif block.attention:
            values[n, -2] = last[f"blk.{n}.attn_out"] @ direction
        if block.feed_forward:
            values[n, -1] = last[f"blk.{n}.ffn_out"] @ direction
    final = last[f"blk.{len(decoder.layers) - 1}.residual"][None]
    logit = decoder.output(norm(final))[0, wanted.id] / (decoder.logit_divisor or 1)
    columns = np.array([*(f"head {head}" for head in range(heads)), "recurrent", "feed-forward"])
    used = np.isfinite(values).any(axis=0)
    meaning = f"what each part adds to the logit of {wanted.text!r}, which is {logit:.2f}"
    meaning += " before its soft cap" if decoder.logit_cap else ""
    rest = float(logit - np.nansum(values))
    return Effects(
        "Direct attribution", meaning, values[:, used], tuple(columns[used].tolist()), rest, read
    )


def _by_head(attention: Any, heads: Floats, added: Floats) -> Floats:  # -> [heads, n_embd]
    """Each head's share of what attention adds. A norm or a scale after it acts on them all alike."""
    apart = (np.eye(len(heads), dtype=np.float32)[..., None] * heads).reshape(len(heads), -1)
    bias, whole = (attention.output(x[None])[0] for x in (0 * heads.ravel(), heads.ravel()))
    # What followed the output matrix multiplied each feature by some factor. This finds those.
    factors = np.divide(added, whole, np.ones_like(added), where=whole != 0)
    return (attention.output(apart) - bias) * factors


def control_vector(
    model: Model,
    towards: Iterable[PromptOrChat],
    away: Iterable[PromptOrChat],
    layers: Iterable[int] | None = None,
) -> ControlVector:
    """The mean residual stream at the end of the prompts `towards`, less that of the prompts `away`.

    By default it steers the middle third of the layers.
    """
    check_type("model", model, Model, "what llmlab.load() gives")
    depth = len(model.layers)
    chosen = (
        range(max(depth // 3, 1), max(2 * depth // 3, 2)) if layers is None else one_or_many(layers)
    )

    def mean(prompts: Iterable[PromptOrChat]) -> dict[int, Floats]:
        total, listed = dict[int, Floats](), one_or_many(prompts)
        if not listed:
            raise InputError("Give at least one prompt on each side.")
        for prompt in listed:
            inside = model.activations(_read(model, prompt), chosen, "residual")
            for n in inside.layers_with("residual"):
                total[n] = total.get(n, 0) + inside[f"blk.{n}.residual"][-1] / len(listed)
        return total

    plus, minus = mean(towards), mean(away)
    return ControlVector(
        {n: plus[n] - minus[n] for n in plus}, model.file.metadata["general.architecture"]
    )


def _read(model: Model, prompt: PromptOrChat) -> Prompt:
    check_type("model", model, Model, "what llmlab.load() gives")
    read = as_prompt(model, prompt_of(model, prompt))
    check_whole("prompt", read.dropped)
    check_count("The prompt's number of tokens", len(read.tokens), high=model.trained_length)
    return read


def _one_token(model: Model, token: int | str) -> Token:
    tokenizer = model.tokenizer
    if not isinstance(token, str):
        return tokenizer.tokens([token])[0]
    texts = (token, token.removeprefix(tokenizer.vocabulary.prefix))  # SentencePiece adds a space
    pieces = [tokenizer.tokens(tokenizer.encode(text, add_special=False)) for text in texts]
    if found := [each for tokens in pieces for each in tokens if each.text == token]:
        return found[0]
    raise InputError(
        f"{token!r:.40} is not one token, but {[each.text for each in pieces[0]]!r:.200}. Give the first."
    )


def _outcomes(model: Model, ids: list[int], trials: Sequence[Trial]) -> Iterator[Floats]:
    """The log-probabilities after `ids` in each trial. What comes before a trial's start is read once."""
    decoder, kernels = model.decoder, model.measuring_kernels
    reader = Scorer(decoder, kernels)
    with Progress("Trials", len(trials), "trials", True, brief=True) as bar:
        for start, same in groupby(trials, key=lambda trial: trial[0]):
            before = reader.after(ids[:start], len(ids))
            hooks = [as_hooks(each, decoder) for _, each in same]
            at_once = min(max(FORK_BYTES // before.nbytes(len(ids)), 1), 128)
            for at in range(0, len(hooks), at_once):
                chunks = [
                    Chunk(before.fork(), ids[start:], each) for each in hooks[at : at + at_once]
                ]
                rows = np.stack([x[-1] for x in run_together(decoder, kernels, chunks)])
                yield from log_softmax(decoder.logits(rows, kernels))
                bar.advance(len(chunks))
