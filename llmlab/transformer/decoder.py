"""The forward pass: embed the tokens, go through the layers, and score the vocabulary."""

from collections.abc import Sequence

import numpy as np

from llmlab.arrays import Floats
from llmlab.errors import FileError
from llmlab.gguf import GGUFFile
from llmlab.ops import rope
from llmlab.ops.kernels import NUMPY, Kernels
from llmlab.transformer.batch import Batch, Feed, Tap, no_tap
from llmlab.transformer.config import Config, Keys, read_config
from llmlab.transformer.families import find_family
from llmlab.transformer.parts import linear
from llmlab.transformer.weights import Weights

BATCH_TOKENS = 512  # a longer prompt goes through in parts, which bounds the attention scores


class Decoder:
    def __init__(self, file: GGUFFile) -> None:
        _check_is_model(file)
        keys, weights = Keys(file.metadata), Weights(file.tensors)
        family = find_family(keys.architecture)
        self.config = config = read_config(keys)
        self._embedding = weights.matrix("token_embd.weight", config.vocabulary_size, config.width)
        self._frequencies = _frequencies(weights, config)
        self._blocks = [
            family.block(weights.within(f"blk.{layer}."), config, family)
            for layer in range(config.layers)
        ]
        self._output_norm = family.norm(weights, "output_norm", config.width, config)
        # A small model often scores tokens with the same matrix that embeds them.
        output = "output" if "output.weight" in weights else "token_embd"
        self._output = linear(weights, output, config.vocabulary_size, config.width)
        weights.check_all_taken()

    def forward(
        self, feeds: Sequence[Feed], kernels: Kernels = NUMPY, tap: Tap = no_tap
    ) -> list[Floats]:
        """Add each feed's tokens to its cache, and give its logits, [logit rows, vocabulary]."""
        ids = np.concatenate([feed.ids for feed in feeds])
        positions = np.concatenate([len(feed.cache) + np.arange(len(feed.ids)) for feed in feeds])
        batch = Batch(feeds, rope.turns_at(positions, self._frequencies), kernels, tap)

        x = self._embedding.rows(ids)  # [tokens, width]: the residual stream
        tap("embedding", x)
        for layer, block in enumerate(self._blocks):
            here = batch.at(layer)
            x = here.show("residual", block(x, here))

        wanted = [x[rows.stop - feed.logit_rows : rows.stop] for feed, rows in batch.sequences()]
        logits = self._output(self._output_norm(np.concatenate(wanted), batch), batch)
        for feed in feeds:
            feed.cache.commit(feed.ids)
        return np.split(logits, np.cumsum([feed.logit_rows for feed in feeds[:-1]], dtype=int))


def _frequencies(weights: Weights, config: Config) -> Floats:
    frequencies = rope.frequencies(config.rope_width, config.rope_base) / config.rope_stretch
    if "rope_freqs.weight" in weights:  # Llama 3 slows each pair down by a factor of its own
        frequencies /= weights.vector("rope_freqs.weight", len(frequencies))
    return frequencies


def _check_is_model(file: GGUFFile) -> None:
    """Several kinds of file that go with a model are GGUF too."""
    kind = file.metadata.get("general.type")
    if kind == "adapter":
        what = "a LoRA adapter, which holds only changes. Merge it with llama-export-lora first."
    elif kind in ("mmproj", "clip-vision") or file.metadata.get("general.architecture") == "clip":
        what = "an mmproj, the image or audio encoder of a model. Open the language model itself."
    elif kind == "imatrix":
        what = "an imatrix, which holds statistics for quantizing. Open the model itself."
    elif not file.tensors:
        what = "a vocabulary with no weights. Open the whole model."
    else:
        return
    raise FileError(f"{file.location} cannot generate: it is {what}")
