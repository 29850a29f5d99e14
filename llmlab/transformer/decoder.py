"""The forward pass: embed the tokens, go through the layers, and score the vocabulary."""

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.errors import FileError
from llmlab.gguf import GGUFFile
from llmlab.gguf.kinds import what_else
from llmlab.ops.activations import soft_cap
from llmlab.ops.kernels import NUMPY, Kernels
from llmlab.ops.matrix import Budget
from llmlab.transformer import ollama_gemma
from llmlab.transformer.batch import Batch, Feed, Part, Tap, no_tap
from llmlab.transformer.config import Config, read_config
from llmlab.transformer.families import find_family
from llmlab.transformer.keys import Keys
from llmlab.transformer.parts import linear
from llmlab.transformer.weights import Weights

BATCH_TOKENS = 512  # a longer prompt goes through in parts


class Decoder:
    def __init__(self, file: GGUFFile, budget: float) -> None:
        """`budget` is the bytes that may go on decoded copies of the weights."""
        if what := what_else(file):
            raise FileError(f"{file.location} cannot generate: it is {what}")
        self.budget, self._file = Budget(budget), file
        keys, weights = Keys(file.metadata), Weights(file.tensors, self.budget)
        if ollama_gemma.is_ollama_gemma(file):
            keys = Keys({**ollama_gemma.implied_metadata(file), **file.metadata})
            for prefix in ollama_gemma.IMAGE_TENSORS:
                weights.within(prefix).skip()
        self.family = family = find_family(keys.architecture)
        config = read_config(keys, weights)
        self.layers = [family.adjust(replace(config, layer=n)) for n in range(config.layers)]
        self.config = self.layers[0]  # the sizes are the same in every layer
        weights.require(*family.needs)
        self._embed = family.embed(weights, config)
        self._blocks = [self._block(weights.within(f"blk.{c.layer}."), c) for c in self.layers]
        self._output_norm = family.norm(weights, "output_norm", (config.width,), config)
        # A small model often scores tokens with the same matrix that embeds them.
        output = "output" if "output.weight" in weights else "token_embd"
        self._output = linear(weights, output, config.vocabulary_size, config.width)
        self._logit_cap = family.logit_cap(keys)
        for layer in range(config.layers, min(keys.size("block_count"), 2 * config.layers + 1)):
            weights.within(f"blk.{layer}.").skip()
        weights.check_all_taken()

    def forward(
        self,
        feeds: Sequence[Feed],
        kernels: Kernels = NUMPY,
        tap: Tap = no_tap,
        shows_attention: Container[int] = (),
    ) -> list[Floats]:
        """Add each feed's tokens to its cache, and give its logits, [logit rows, vocabulary]."""
        self._file.check_unchanged()
        batch = Batch(feeds, kernels, tap, shows_attention)
        x = self._embed(batch)  # [tokens, width]: the residual stream
        tap("embedding", x)
        for layer, block in enumerate(self._blocks):
            batch.layer = layer
            x = block(x, batch)
            batch.show(residual=x)

        wanted = [x[rows.stop - feed.logit_rows : rows.stop] for feed, rows in batch.sequences]
        logits = self.unembed(np.concatenate(wanted), kernels)
        for feed in feeds:
            feed.cache.commit(feed.ids)
        return np.split(logits, np.cumsum([feed.logit_rows for feed in feeds[:-1]], dtype=int))

    def shift(self, cache: KVCache, keep: int, discard: int) -> None:
        """Throw `discard` tokens out of `cache`. Turns add up, so the later keys can be turned back."""
        rotate = self.family.rotate
        assert rotate is not None

        def turn_back(layer: int, keys: Floats) -> Floats:
            rope = replace(self.layers[layer].rope, magnitude=1)  # the keys have that already
            return rotate(keys, rope.turns(np.array([-discard]), cache.limit))

        cache.shift(keep, discard, turn_back)

    def unembed(self, x: Floats, kernels: Kernels = NUMPY) -> Floats:
        """From the residual stream [tokens, width] to logits [tokens, vocabulary]."""
        self._file.check_unchanged()
        batch = Batch((), kernels)
        return soft_cap(self._output(self._output_norm(x, batch), batch), self._logit_cap)

    def _block(self, weights: Weights, config: Config) -> Part:
        weights.require(*self.family.each_layer_needs)
        return self.family.block(weights, config, self.family)
