"""A block is one layer of the model. Families differ in where they put its norms.

In a hybrid model, most blocks have a recurrent layer in attention's place.
"""

from dataclasses import field
from typing import TypeAlias

from llmlab.arrays import Floats
from llmlab.kernels.numpy.activations import gelu
from llmlab.layers.attention import Attention, LatentAttention, SharedAttention
from llmlab.layers.basic import Linear, Norm, layer
from llmlab.layers.batch import Batch
from llmlab.layers.feed_forward import MLP, DenseAndExperts, GatedMLP, MixtureOfExperts
from llmlab.layers.recurrent import GatedDeltaRule, Mamba2, ShortConvolution

AnyAttention: TypeAlias = Attention | SharedAttention | LatentAttention
Mixer: TypeAlias = AnyAttention | ShortConvolution | Mamba2 | GatedDeltaRule  # it lets tokens meet
FeedForward: TypeAlias = MLP | GatedMLP | MixtureOfExperts | DenseAndExperts


@layer
class Block:
    """Attention, and then the feed-forward network. Each adds to the residual stream."""

    attention_norm: Norm
    attention: Mixer
    feed_forward_norm: Norm
    feed_forward: FeedForward

    def __call__(self, x: Floats, batch: Batch) -> Floats:  # [tokens, n_embd]
        x = x + batch.hook("attn_out", self.attention(self.attention_norm(x, batch), batch))
        return x + batch.hook("ffn_out", self.feed_forward(self.feed_forward_norm(x, batch), batch))


@layer
class ScaledBlock(Block):
    """Granite adds only a fraction of each part's output."""

    scale: float

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        added = self.scale * self.attention(self.attention_norm(x, batch), batch)
        x = x + batch.hook("attn_out", added)
        added = self.scale * self.feed_forward(self.feed_forward_norm(x, batch), batch)
        return x + batch.hook("ffn_out", added)


@layer
class SingleBlock:
    """A layer with only one of the two parts."""

    norm: Norm
    attention: Mixer | None = None
    feed_forward: FeedForward | None = None

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        part = self.attention or self.feed_forward
        assert part is not None
        name = "attn_out" if self.attention else "ffn_out"
        return x + batch.hook(name, part(self.norm(x, batch), batch))


@layer
class ParallelBlock:
    """A layer whose attention and feed-forward network both read the same input."""

    norm: Norm
    attention: AnyAttention
    feed_forward: FeedForward

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        normed = self.norm(x, batch)
        x = x + batch.hook("attn_out", self.attention(normed, batch))
        return x + batch.hook("ffn_out", self.feed_forward(normed, batch))


@layer
class SandwichBlock:
    """A layer with a norm after each of its two parts. Most have one before each as well."""

    attention_norm: Norm | None
    attention: AnyAttention
    post_attention_norm: Norm
    feed_forward_norm: Norm | None
    feed_forward: FeedForward
    post_feed_forward_norm: Norm

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        normed = self.attention_norm(x, batch) if self.attention_norm else x
        x = x + batch.hook(
            "attn_out", self.post_attention_norm(self.attention(normed, batch), batch)
        )
        normed = self.feed_forward_norm(x, batch) if self.feed_forward_norm else x
        added = self.post_feed_forward_norm(self.feed_forward(normed, batch), batch)
        return x + batch.hook("ffn_out", added)


@layer
class LayerInput:
    """Reads the vector that `LayeredEmbedding` made for this layer, as far as a gate lets it."""

    index: int = field(repr=False)
    gate: Linear
    output: Linear
    norm: Norm

    def __call__(self, x: Floats, batch: Batch) -> Floats:  # [tokens, n_embd]
        assert batch.layer_inputs is not None, "Call the embedding on this batch first."
        gated = gelu(self.gate(x, batch)) * batch.layer_inputs[:, self.index]
        return self.norm(self.output(gated, batch), batch)


@layer
class Gemma4Block(SandwichBlock):
    """After its two parts it adds the token's own input for this layer, and scales the whole stream."""

    layer_input: LayerInput | None
    scale: float

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        x = super().__call__(x, batch)
        return self.scale * (x + self.layer_input(x, batch) if self.layer_input else x)


AnyBlock: TypeAlias = Block | SingleBlock | ParallelBlock | SandwichBlock
