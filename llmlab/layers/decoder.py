"""The whole network. `forward` embeds the tokens and runs the layers, and `logits` scores the vocabulary."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.checkpoints import OWN_RULE, CheckpointRule
from llmlab.cache.kv import KVCache
from llmlab.cache.memory import Memory
from llmlab.errors import InputError
from llmlab.gguf import GGUFFile
from llmlab.kernels import NUMPY, Kernels
from llmlab.kernels.numpy.activations import soft_cap
from llmlab.kernels.numpy.matrix import Budget
from llmlab.layers.attention import Rope
from llmlab.layers.basic import Embedding, Linear, Norm, Repeated, layer
from llmlab.layers.batch import Batch, Chunk
from llmlab.layers.blocks import AnyAttention, AnyBlock
from llmlab.layers.shortcut import through_all_layers
from llmlab.layers.vision import ImageEncoder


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
    logit_divisor: float | None = None
    # Control vectors, by layer.
    steering: Mapping[int, Floats] = field(default_factory=dict, repr=False)
    # It gives the image encoder, which is loaded when it is first needed.
    vision: Callable[[], ImageEncoder] | None = field(default=None, repr=False)

    def forward(self, chunks: Sequence[Chunk], kernels: Kernels = NUMPY) -> list[Floats]:
        """Add each chunk's tokens to its cache, and give its last residual stream, [tokens, n_embd]."""
        self.file.check_unchanged()
        batch = Batch(chunks, kernels)
        x = batch.hook("embedding", self._with_images(self.embedding(batch), batch))
        quick = None if self.steering else through_all_layers(self.layers, x, batch)
        x = self.through_each_layer(x, batch) if quick is None else quick
        for chunk in chunks:
            chunk.cache.commit(chunk.ids)
        return [x[rows] for rows in batch.rows]

    def through_each_layer(self, x: Floats, batch: Batch) -> Floats:  # [tokens, n_embd]
        for batch.layer, block in enumerate(self.layers):
            x = block(x, batch)
            if batch.layer in self.steering:
                x = x + self.steering[batch.layer]
            x = batch.hook("residual", x)
        return x

    def _with_images(self, x: Floats, batch: Batch) -> Floats:
        """A picture's embeddings take the place of its placeholders'. After this, they are like any other."""
        for chunk, rows in zip(batch.chunks, batch.rows, strict=True):
            for row, id in chunk.images.items():
                if not self.vision or self.vision().tiling != id.tiling:
                    raise InputError(
                        "This prompt has an image, and was made with another projector. Give that as mmproj=."
                    )
                x[rows.start + row] = self.vision().row(id)
        return x

    def logits(self, x: Floats, kernels: Kernels = NUMPY) -> Floats:
        """[tokens, n_embd] -> [tokens, vocabulary]. This is costly, so give it only the rows needed."""
        self.file.check_unchanged()
        batch = Batch((), kernels)  # these layers need only the kernels
        logits = soft_cap(self.output(self.output_norm(x, batch), batch), self.logit_cap)
        return logits / self.logit_divisor if self.logit_divisor else logits

    def __deepcopy__(self, memo: object) -> "Decoder":
        return self  # a copy of a record should not copy the weights

    def new_cache(
        self, n_ctx: int, cache_type: str = "F32", rule: CheckpointRule = OWN_RULE
    ) -> KVCache:
        return KVCache(self.memory, n_ctx, cache_type, rule)

    @property
    def memory(self) -> list[Memory]:
        return [block.attention.memory if block.attention else None for block in self.layers]

    def new_batch(self, ids: Sequence[int]) -> Batch:
        """A batch of one new sequence, for calling layers by hand."""
        return Batch([Chunk(self.new_cache(len(ids)), ids)], NUMPY)

    @property
    def attention_layers(self) -> dict[int, AnyAttention]:
        """The attention of each layer that has it, by index."""
        mixers = enumerate(block.attention for block in self.layers)
        return {index: mixer for index, mixer in mixers if isinstance(mixer, AnyAttention)}

    @property
    def rope(self) -> Rope | None:
        """The RoPE of the first layer that has one."""
        return next((each.rope for each in self.attention_layers.values() if each.rope), None)

    def shift(self, cache: KVCache, keep: int, discard: int) -> None:
        """Context shift: drop `discard` tokens, and rotate the later keys back to their new positions."""
        layers = self.attention_layers

        def rotate_back(index: int, keys: Floats) -> Floats:
            rope = layers[index].rope
            return (
                rope.rotate(keys, rope.cos_sin(np.array([-discard]), cache.limit)) if rope else keys
            )

        cache.shift(keep, discard, rotate_back)
