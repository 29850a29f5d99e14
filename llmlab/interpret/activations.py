"""What the model computes on its way from a prompt to the logits, and the logit lens on that."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from llmlab.arrays import Floats, Ints, as_numbers
from llmlab.checks import check_count, check_memory, check_names, one_or_many, some_of
from llmlab.engine.prefill import all_logits
from llmlab.errors import InputError, MissingKeyError
from llmlab.kernels import Kernels
from llmlab.kernels.numpy.activations import softmax
from llmlab.layers.batch import Hook, Hooks
from llmlab.layers.decoder import Decoder
from llmlab.prompts.prompt import Prompt
from llmlab.sampling.candidates import largest
from llmlab.tokenizer.token import NO_ID, Token, TokenType

KINDS = (
    "residual",
    "q",
    "k",
    "v",
    "attention",
    "heads",
    "attn_out",
    "ffn_out",
    "experts",
    "decay",
    "state",
)
GUESSES = 5  # for each layer and position of the logit lens


class Guess(NamedTuple):
    token: Token
    probability: float


@dataclass(frozen=True, eq=False)
class LogitLens:
    """`lens[layer, position]` is that layer's five best guesses at the token after `position`."""

    prompt: Prompt
    depth: int  # of the model
    layers: tuple[int, ...]
    positions: tuple[int, ...]
    guesses: Mapping[tuple[int, int], tuple[Guess, ...]] = field(repr=False)

    def __getitem__(self, place: tuple[int, int]) -> tuple[Guess, ...]:
        with suppress(TypeError, ValueError, KeyError):
            layer, position = place
            layer += self.depth if layer < 0 else 0
            position += len(self.prompt.tokens) if position < 0 else 0
            return self.guesses[layer, position]
        raise MissingKeyError(
            f"Write lens[layer, position] with two numbers: a layer from {self.layers[0]} to "
            f"{self.layers[-1]} that was kept, and a position among {self.positions}."
        )


@dataclass(frozen=True, eq=False)
class Activations(Mapping[str, Floats]):
    """Arrays by name: "embedding", and for each layer that was kept, "blk.3.attention" and so on."""

    prompt: Prompt
    arrays: Mapping[str, Floats] = field(repr=False)
    decoder: Decoder | None = field(repr=False)  # None for weights that a user has brought

    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping would compare the arrays

    def __getitem__(self, name: str) -> Floats:
        if name not in self.arrays:
            kinds = [kind for kind in KINDS if self.layers_with(kind)]
            layers = some_of([str(n) for n in self.layers_with(kinds[0])], 40)
            raise MissingKeyError(
                f"There is no {name!r}. Write blk.LAYER.KIND, with {', '.join(kinds)} in layers {layers}."
            )
        return self.arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    @property
    def model(self) -> Any:
        """The `llmlab.Model` that ran the prompt."""
        return self.prompt.model

    def layers_with(self, kind: str) -> list[int]:
        """The layers for which this kind of array was kept."""
        return [int(name.split(".")[1]) for name in self if name.endswith(f".{kind}")]

    def logit_lens(self, positions: Iterable[int] | None = None) -> LogitLens:
        """Read the residual stream after each kept layer as if that layer were the last.

        `positions` are the tokens to read it at: by default, the last 16.
        """
        streams = {n: self[f"blk.{n}.residual"] for n in self.layers_with("residual")}
        if not (streams and self.decoder):
            raise InputError('The logit lens needs the residual stream. Add "residual" to kinds.')
        length = len(self.prompt.tokens)
        chosen = (
            range(length)[-16:] if positions is None else _indices("positions", positions, length)
        )
        guesses, tokenizer = {}, self.model.tokenizer
        for position in chosen:  # all layers at once, so the output matrix is read once for them
            rows = softmax(self.decoder.logits(np.stack([x[position] for x in streams.values()])))
            for layer, row in zip(streams, rows, strict=True):
                tokens = tokenizer.tokens(largest(row, GUESSES))
                guesses[layer, position] = tuple(Guess(t, float(row[t.id])) for t in tokens)
        depth = len(self.decoder.layers)
        return LogitLens(self.prompt, depth, tuple(streams), tuple(chosen), guesses)


def record_activations(
    decoder: Decoder,
    kernels: Kernels,
    prompt: Prompt,
    layers: int | Iterable[int] | None,
    kinds: str | Iterable[str] | None,
    n_ctx: int | None,
    hooks: Hooks,
) -> Activations:
    """Run `prompt` with a hook on each activation that is wanted, which copies it."""
    length, count = len(prompt.tokens), len(decoder.layers)
    layers = range(count) if layers is None else _indices("layers", layers, count)
    kinds = KINDS if kinds is None else one_or_many(kinds)
    check_names("kind of activation", kinds, KINDS)
    _check_memory(decoder, length, layers, kinds)
    wanted = {"embedding", *(f"blk.{layer}.{kind}" for layer in layers for kind in kinds)}
    arrays: dict[str, Floats] = {}
    filled = dict.fromkeys(wanted, 0)

    def keep(name: str, part: Floats, positions: Ints) -> Floats:  # each batch adds its own rows
        part = hooks[name](name, part, positions) if name in hooks else part
        if name.endswith(".state"):  # except that only the last one is kept
            arrays[name] = part.copy()
            return part
        is_weights, start = name.endswith(".attention"), filled[name]
        filled[name] = end = start + part.shape[1 if is_weights else 0]
        if name not in arrays:
            shape = (len(part), length, length) if is_weights else (length, *part.shape[1:])
            arrays[name] = np.zeros(shape, np.float32)
        arrays[name][np.s_[:, start:end, :end] if is_weights else np.s_[start:end]] = part
        return part

    keepers = {
        name: Hook(partial(keep, name), True, only_reads=name not in hooks) for name in wanted
    }
    for _ in all_logits(decoder, kernels, prompt.ids, length, n_ctx, hooks={**hooks, **keepers}):
        pass
    if len(arrays) == 1:
        raise InputError(
            f"These layers have nothing of the kinds {kinds}. Only some have experts, attention or a state."
        )
    return Activations(prompt, arrays, decoder)


def from_weights(weights: Any, prompt: Any) -> Activations:
    """A plain array [layers, heads, tokens, tokens], whose first axes may be left out, as a record."""
    if not isinstance(prompt, Prompt):
        if isinstance(prompt, str) or not isinstance(prompt, Iterable):
            raise InputError(
                "Give the tokens beside the weights: a Prompt, a list of tokens, or their texts."
            )
        tokens = (
            t if isinstance(t, Token) else Token(NO_ID, str(t).encode(), TokenType.NORMAL)
            for t in prompt
        )
        prompt = Prompt("", tuple(tokens))
    array, length = as_numbers("weights", weights).astype(np.float32), len(prompt.tokens)
    if array.shape[-2:] != (length, length) or array.ndim > 4 or not array.size:
        raise InputError(
            f"For {length:,} tokens the weights must be [heads, {length}, {length}], with or without "
            f"the heads, and not {list(array.shape)}."
        )
    if not ((array >= 0) & (array <= 1 + 1e-4)).all():
        raise InputError("Attention weights lie from 0 to 1. Take the softmax of the scores first.")
    layers = array.reshape((1,) * (4 - array.ndim) + array.shape)
    return Activations(prompt, {f"blk.{n}.attention": each for n, each in enumerate(layers)}, None)


def _indices(name: str, given: int | Iterable[int], count: int) -> list[int]:
    """One index or several, checked and sorted. Negative ones count from the end."""
    listed = one_or_many(given)
    if not listed:
        raise InputError(f"{name} is empty. Give at least one.")
    for index in listed:
        check_count(f"Each of {name}", index, low=-count, high=count - 1)
    return sorted({int(index) % count for index in listed})


def _check_memory(
    decoder: Decoder, tokens: int, layers: Iterable[int], kinds: Iterable[str]
) -> None:
    numbers, attention_layers = 0, decoder.attention_layers
    for layer in layers:
        widths = dict.fromkeys(["residual", "attn_out", "ffn_out"], decoder.embedding.tokens.inputs)
        if attention := attention_layers.get(layer):
            memory = attention.memory
            widths["q"], widths["attention"] = (
                attention.heads * memory.key_dim,
                attention.heads * tokens,
            )
            widths["heads"] = attention.output.weight.inputs
            widths["k"] = memory.kv_heads * memory.key_dim
            widths["v"] = memory.kv_heads * (memory.value_dim or memory.key_dim)
        numbers += tokens * sum(widths.get(kind, 0) for kind in kinds)
    check_memory("These activations", 4 * numbers, "Ask for fewer layers or kinds.")
