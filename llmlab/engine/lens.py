"""The logit lens: read the residual stream after each layer as if it were the last."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from llmlab.arrays import Floats
from llmlab.engine.prompt import Prompt
from llmlab.errors import MissingKeyError
from llmlab.ops.activations import softmax
from llmlab.sampling.candidates import largest
from llmlab.tokenizer.token import Token

if TYPE_CHECKING:
    from llmlab.engine.model import Model

TOP = 5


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


def logit_lens(
    model: "Model", prompt: Prompt, streams: Mapping[int, Floats], positions: Sequence[int]
) -> LogitLens:
    guesses = {}
    for position in positions:  # all layers at once, so the output matrix is read once for them
        rows = softmax(model.decoder.unembed(np.stack([x[position] for x in streams.values()])))
        for layer, probabilities in zip(streams, rows, strict=True):
            tokens = model.tokenizer.tokens(largest(probabilities, TOP))
            guesses[layer, position] = tuple(Guess(t, float(probabilities[t.id])) for t in tokens)
    return LogitLens(prompt, model.decoder.config.layers, tuple(streams), tuple(positions), guesses)
