"""The whole network. `forward` embeds the tokens and runs the layers, and `logits` scores the vocabulary."""

from collections.abc import Sequence
from dataclasses import field
from typing import TypeAlias

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.gguf import GGUFFile
from llmlab.kernels import NUMPY, Kernels
from llmlab.kernels.numpy.activations import soft_cap
from llmlab.kernels.numpy.matrix import Budget
from llmlab.layers.attention import Attention, LatentAttention, Rope
from llmlab.layers.basic import Embedding, Linear, Norm, Repeated, layer
from llmlab.layers.batch import Batch, Chunk
from llmlab.layers.feed_forward import MLP, GatedMLP, MixtureOfExperts

AnyAttention: TypeAlias = Attention | LatentAttention
FeedForward: TypeAlias = MLP | GatedMLP | MixtureOfExperts


@layer
class Block:
    """One layer: attention, and then the feed-forward network. Each adds to the residual stream."""

    attention_norm: Norm
    attention: AnyAttention
    feed_forward_norm: Norm
    feed_forward: FeedForward

    def __call__(self, x: Floats, batch: Batch) -> Floats:  # [tokens, n_embd]
        x = x + self.attention(self.attention_norm(x, batch), batch)
        return x + self.feed_forward(self.feed_forward_norm(x, batch), batch)


@layer
class ParallelBlock:
    """A layer whose attention and feed-forward network both read the same input."""

    norm: Norm
    attention: AnyAttention
    feed_forward: FeedForward

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        normed = self.norm(x, batch)
        return x + self.attention(normed, batch) + self.feed_forward(normed, batch)


@layer
class SandwichBlock:
    """A layer with a norm after each of its two parts, as well as before it."""

    attention_norm: Norm
    attention: AnyAttention
    post_attention_norm: Norm
    feed_forward_norm: Norm
    feed_forward: FeedForward
    post_feed_forward_norm: Norm

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        attended = self.attention(self.attention_norm(x, batch), batch)
        x = x + self.post_attention_norm(attended, batch)
        computed = self.feed_forward(self.feed_forward_norm(x, batch), batch)
        return x + self.post_feed_forward_norm(computed, batch)


AnyBlock: TypeAlias = Block | ParallelBlock | SandwichBlock


@layer
class Decoder:
    """The whole network. Each family in `models/` builds one from a file."""

    embedding: Embedding
    layers: Repeated[AnyBlock]
    output_norm: Norm
    output: Linear
    logit_cap: float | None
    file: GGUFFile = field(repr=False)  # the weights are mapped from it
    budget: Budget = field(repr=False)

    def forward(self, chunks: Sequence[Chunk], kernels: Kernels = NUMPY) -> list[Floats]:
        """Add each chunk's tokens to its cache, and give its last residual stream, [tokens, n_embd]."""
        self.file.check_unchanged()
        batch = Batch(chunks, kernels)
        x = batch.hook("embedding", self.embedding(batch))
        for index, block in enumerate(self.layers):
            x = batch.hook(f"blk.{index}.residual", block(x, batch))
        for chunk in chunks:
            chunk.cache.commit(chunk.ids)
        return [x[rows] for rows in batch.rows]

    def logits(self, x: Floats, kernels: Kernels = NUMPY) -> Floats:
        """[tokens, n_embd] -> [tokens, vocabulary]. This is costly, so give it only the rows needed."""
        self.file.check_unchanged()
        batch = Batch((), kernels)  # these layers need only the kernels
        return soft_cap(self.output(self.output_norm(x, batch), batch), self.logit_cap)

    def __deepcopy__(self, memo: object) -> "Decoder":
        return self  # a copy of a record should not copy the weights

    def new_cache(self, n_ctx: int, cache_type: str = "F32") -> KVCache:
        return KVCache([block.attention.memory for block in self.layers], n_ctx, cache_type)

    def new_batch(self, ids: Sequence[int]) -> Batch:
        """A batch of one new sequence, for calling layers by hand."""
        return Batch([Chunk(self.new_cache(len(ids)), ids)], NUMPY)

    @property
    def rope(self) -> Rope | None:
        """The RoPE of the first layer that has one."""
        return next((block.attention.rope for block in self.layers if block.attention.rope), None)

    def shift(self, cache: KVCache, keep: int, discard: int) -> None:
        """Context shift: drop `discard` tokens, and rotate the later keys back to their new positions."""

        def rotate_back(index: int, keys: Floats) -> Floats:
            rope = self.layers[index].attention.rope
            return (
                rope.rotate(keys, rope.cos_sin(np.array([-discard]), cache.limit)) if rope else keys
            )

        cache.shift(keep, discard, rotate_back)
