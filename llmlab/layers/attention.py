"""Attention, the part of a layer in which tokens read from each other, and RoPE, which places them."""

from dataclasses import field

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.cache.memory import KVMemory
from llmlab.kernels.numpy.activations import sigmoid
from llmlab.kernels.numpy.attention import Scoring, attention_weights, weighted_values
from llmlab.kernels.numpy.matrix import Matrix
from llmlab.kernels.numpy.rope import CosSin, Rotate, cos_sin_at
from llmlab.layers.basic import Linear, Norm, each_of, layer
from llmlab.layers.batch import Batch, Chunk


@layer
class Rope:
    """Rotary position embedding. `kernels/numpy/rope.py` has the arithmetic."""

    rotate: Rotate  # which features are paired
    frequencies: Floats  # [pairs]: the angle for one position
    magnitude: float = 1.0  # RoPE scaling blurs attention, and longer vectors sharpen it again
    long_frequencies: Floats | None = None  # Phi-3 uses these if n_ctx is above `short_context`
    short_context: int = 0

    def __call__(self, q: Floats, k: Floats, batch: Batch) -> tuple[Floats, Floats]:
        """Rotate queries and keys [tokens, heads, head_dim] by their tokens' positions."""
        return batch.kernels.rope(self.rotate, q, k, self.of(batch))

    def of(self, batch: Batch) -> CosSin:
        """The rotation of each of its tokens. It is worked out once, for all the layers."""
        if self not in batch.cos_sin:
            rows = [self.cos_sin(chunk.positions, chunk.cache.limit) for chunk in batch.chunks]
            batch.cos_sin[self] = self.magnitude * np.concatenate(rows)
        return batch.cos_sin[self]

    def cos_sin(self, positions: Ints, n_ctx: int) -> CosSin:
        long = self.long_frequencies if n_ctx > self.short_context else None
        return cos_sin_at(positions, self.frequencies if long is None else long)

    def __repr__(self) -> str:
        return f"Rope({len(self.frequencies)} pairs, {self.rotate.__name__})"


@layer
class SharpeningRope(Rope):
    """Attention blurs as a text grows. So Mistral 3 lengthens the queries a little, every `step` tokens."""

    rate: float = 0.0
    step: int = 1

    def __call__(self, q: Floats, k: Floats, batch: Batch) -> tuple[Floats, Floats]:
        q, k = super().__call__(q, k, batch)
        length = 1 + self.rate * np.log1p(batch.positions // self.step)
        return q * length[:, None, None].astype(np.float32), k

    def __repr__(self) -> str:
        return f"{super().__repr__()}, sharper every {self.step} tokens"


@layer
class CachedAttention:
    """What all kinds of attention share: add the new keys and values to the cache, and attend."""

    index: int = field(repr=False)  # of the layer
    heads: int
    memory: KVMemory
    scoring: Scoring

    def attend(self, q: Floats, k: Floats, v: Floats, batch: Batch) -> Floats:
        """Each is [tokens, heads, dim], and so is the result. A sequence attends to its own cache alone."""
        q, k, v, outputs = batch.hook("q", q), batch.hook("k", k), batch.hook("v", v), []
        for chunk, rows in zip(batch.chunks, batch.rows, strict=True):
            if self.memory.value_dim:
                keys, values = chunk.cache.append(self.index, k[rows], v[rows])
            else:  # each value is the start of its key, so it is not stored again
                keys, _ = chunk.cache.append(self.index, k[rows], v[rows, :, :0])
                values = keys[..., : v.shape[-1]]
            outputs.append(self.mix(q[rows], keys, values, chunk, batch))
        return np.concatenate(outputs) if len(outputs) > 1 else outputs[0]

    def mix(self, q: Floats, keys: Floats, values: Floats, chunk: Chunk, batch: Batch) -> Floats:
        # `kernels.attend` never holds all the weights at once, so a hook on them takes the plain way.
        name, ahead = f"blk.{self.index}.attention", chunk.within_tiles(keys.shape[1])
        if ahead is None and name not in chunk.hooks:
            return batch.kernels.attend(q, keys, values, self.scoring)
        dropped = len(chunk.cache) + len(q) - keys.shape[1]  # tokens that have left the window
        if ahead is None:
            weights = batch.kernels.attention_weights(q, keys, values, self.scoring)
        else:
            weights = attention_weights(q, keys, self.scoring, ahead)
        weights = chunk.hook(name, np.pad(weights, [(0, 0), (0, 0), (dropped, 0)]))
        return weighted_values(weights[..., dropped:], values)


@layer
class Attention(CachedAttention):
    """Grouped-query attention: several query heads share each key and value head."""

    q: Linear
    k: Linear
    v: Linear
    q_norm: Norm | None  # normed queries and keys cannot make huge scores
    k_norm: Norm | None
    rope: Rope | None
    output: Linear
    v_norm: Norm | None = None
    is_gated: bool | None = None  # then `q` also gives each head a gate, to turn down what it reads

    def __call__(self, x: Floats, batch: Batch) -> Floats:  # [tokens, n_embd]
        q, k, v = each_of(self.q, self.k, self.v, x=x, batch=batch)
        q = q.reshape(len(x), self.heads, -1)  # [tokens, heads, head_dim]
        k = k.reshape(len(x), self.memory.kv_heads, -1)  # [tokens, kv heads, head_dim]
        v = v.reshape(len(x), self.memory.kv_heads, -1)
        q, gate = np.split(q, 2, axis=-1) if self.is_gated else (q, None)
        q = self.q_norm(q, batch) if self.q_norm else q
        k = self.k_norm(k, batch) if self.k_norm else k
        v = self.v_norm(v, batch) if self.v_norm else v
        if self.rope:
            q, k = self.rope(q, k, batch)
        heads = self.attend(q, k, v, batch)
        heads = heads if gate is None else heads * sigmoid(gate)
        return self.output(batch.hook("heads", heads).reshape(len(x), -1), batch)


@layer
class SharedAttention(CachedAttention):
    """Attention with queries of its own, over the keys and values of the layer `memory.source`."""

    q: Linear
    q_norm: Norm
    rope: Rope
    output: Linear

    def __call__(self, x: Floats, batch: Batch) -> Floats:  # [tokens, n_embd]
        assert self.memory.source is not None
        q = self.q_norm(self.q(x, batch).reshape(len(x), self.heads, -1), batch)
        q = batch.hook("q", self.rope(q, q[:, :1], batch)[0])
        heads = []
        for chunk, rows in zip(batch.chunks, batch.rows, strict=True):
            keys, values = chunk.cache.read(self.memory.source, len(chunk.ids))
            heads.append(self.mix(q[rows], keys, values, chunk, batch))
        return self.output(batch.hook("heads", np.concatenate(heads)).reshape(len(x), -1), batch)


@layer
class LatentAttention(CachedAttention):
    """DeepSeek's attention: every head's key and value are made from one short latent vector.

    RoPE cannot be applied to that vector. So each query and key ends in a few extra features, which
    are rotated. A key's extra features are the same for all heads.
    """

    q_down: Linear | None  # large models pass the queries through a narrow step, to save weights
    q_norm: Norm | None
    q: Linear
    kv_down: Linear
    kv_norm: Norm
    # From the latent vector to keys and values. Newer files have a matrix for each of the two.
    kv_up: Linear | tuple[Matrix, Matrix]
    rope: Rope
    output: Linear

    def __call__(self, x: Floats, batch: Batch) -> Floats:  # [tokens, n_embd]
        narrow = self.q_norm(self.q_down(x, batch), batch) if self.q_down and self.q_norm else x
        q = self.q(narrow, batch).reshape(len(x), self.heads, -1)
        q, kv = self.rope(q, self.kv_down(x, batch)[:, None], batch)
        rope_dim = 2 * len(self.rope.frequencies)
        q, q_rope = np.split(q, [-rope_dim], axis=-1)
        latent, k_rope = np.split(kv, [-rope_dim], axis=-1)  # [tokens, 1, ...]
        latent = self.kv_norm(latent, batch)

        if isinstance(self.kv_up, Linear):
            # Make each head's key and value, and cache them as usual.
            kv = self.kv_up(latent[:, 0], batch).reshape(len(x), self.heads, -1)
            k, v = np.split(kv, [q.shape[-1]], axis=-1)
            k = np.dstack([k, np.broadcast_to(k_rope, q_rope.shape)])
            heads = self.attend(np.dstack([q, q_rope]), k, v, batch)
        else:
            # Cache the latent alone: q . (W latent) = (W.T q) . latent, so multiply the queries.
            k_up, v_up = self.kv_up
            q = np.dstack([self._each_head(q, k_up), q_rope])
            heads = self._each_head(
                self.attend(q, np.dstack([latent, k_rope]), latent, batch), v_up
            )
        return self.output(batch.hook("heads", heads).reshape(len(x), -1), batch)

    def _each_head(self, x: Floats, stack: Matrix) -> Floats:
        """Multiply each head by its own matrix: [tokens, heads, n] -> [tokens, heads, m]."""
        matrices = stack.floats().reshape(self.heads, -1, x.shape[-1])
        return (x.swapaxes(0, 1) @ matrices.swapaxes(1, 2)).swapaxes(0, 1)
