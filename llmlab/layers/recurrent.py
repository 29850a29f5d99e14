"""Recurrent layers, which take attention's place in a hybrid model.

Each carries a state from token to token, so a token costs the same however long the text is.
`kernels/numpy/recurrent.py` has the arithmetic.
"""

from dataclasses import field

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.cache.kv import State
from llmlab.cache.memory import StateMemory
from llmlab.kernels.numpy.activations import sigmoid, softplus
from llmlab.layers.basic import Linear, RMSNorm, each_of, layer
from llmlab.layers.batch import Batch


@layer
class Convolution:
    """Mixes each token with the few before it, channel by channel."""

    name: str
    taps: Floats  # [width, channels], the oldest first
    bias: Floats | float = 0.0

    def __repr__(self) -> str:
        return (
            f"Convolution({self.name}: {self.taps.shape[1]} channels, {len(self.taps)} tokens wide)"
        )


@layer
class Recurrent:
    """What all recurrent layers share: carrying each sequence's own state through its tokens."""

    index: int = field(repr=False)  # of the layer
    memory: StateMemory
    convolution: Convolution

    def convolve(self, x: Floats, batch: Batch) -> tuple[Floats, list[Floats]]:
        """[tokens, channels] in and out. It also gives each sequence's last few inputs."""
        parts = [
            batch.kernels.convolve(
                x[rows], chunk.cache.state(self.index).recent, self.convolution.taps
            )
            for chunk, rows in zip(batch.chunks, batch.rows, strict=True)
        ]
        y = np.concatenate([y for y, _ in parts])
        y += self.convolution.bias
        return y, [recent for _, recent in parts]

    def scan(
        self,
        q: Floats,
        k: Floats,
        v: Floats,
        decay: Floats,
        beta: Floats | None,
        recents: list[Floats],
        batch: Batch,
    ) -> Floats:  # [tokens, heads, value_dim]
        decay, outputs = batch.hook("decay", decay), []
        for chunk, rows, recent in zip(batch.chunks, batch.rows, recents, strict=True):
            matrix, rate = (
                chunk.cache.state(self.index).matrix,
                None if beta is None else beta[rows],
            )
            y, matrix = batch.kernels.scan(q[rows], k[rows], v[rows], decay[rows], matrix, rate)
            matrix = chunk.hook(f"blk.{self.index}.state", matrix)
            chunk.cache.set_state(self.index, State(recent, matrix))
            outputs.append(y)
        return np.concatenate(outputs)


@layer
class ShortConvolution(Recurrent):
    """LFM2's layer: a convolution between two gates. It remembers only its last few inputs."""

    input: Linear
    output: Linear

    def __call__(self, x: Floats, batch: Batch) -> Floats:  # [tokens, n_embd]
        gate_in, gate_out, values = np.split(self.input(x, batch), 3, axis=-1)
        y, recents = self.convolve(gate_in * values, batch)
        for chunk, recent in zip(batch.chunks, recents, strict=True):
            recent = chunk.hook(f"blk.{self.index}.state", recent[None])[0]
            chunk.cache.set_state(self.index, chunk.cache.state(self.index)._replace(recent=recent))
        return self.output(gate_out * y, batch)


@layer
class Mamba2(Recurrent):
    """A state space layer. The paper's C, B and x act as attention's query, key and value do."""

    input: Linear
    step_bias: Floats = field(repr=False)  # [heads]
    rate: Floats = field(repr=False)  # [heads]: the paper's A, which is negative
    skip: Floats = field(repr=False)  # [heads]: the paper's D
    norm: RMSNorm  # its weight is [groups, features]
    output: Linear

    def __call__(self, x: Floats, batch: Batch) -> Floats:  # [tokens, n_embd]
        (heads, key_dim, value_dim), tokens = self.memory.matrix, len(x)
        gate, mixed, step = np.split(self.input(x, batch), [heads * value_dim, -heads], axis=-1)
        mixed, recents = self.convolve(mixed, batch)
        v, keys_and_queries = np.split(batch.kernels.silu(mixed), [heads * value_dim], axis=-1)
        v = v.reshape(tokens, heads, value_dim)
        k, q = np.split(keys_and_queries.reshape(tokens, -1, key_dim), 2, axis=1)
        k, q = (
            np.repeat(each, heads // each.shape[1], axis=1) for each in (k, q)
        )  # a group shares them

        # Each token chooses how much time passes. A long step forgets more, and writes more.
        step = softplus(step + self.step_bias)  # [tokens, heads]
        y = self.scan(q, k, v * step[..., None], np.exp(self.rate * step), None, recents, batch)
        y = (y + self.skip[:, None] * v).reshape(tokens, -1) * batch.kernels.silu(gate)
        y = self.norm(y.reshape(tokens, *self.norm.weight.shape), batch)
        return self.output(y.reshape(tokens, -1), batch)


@layer
class GatedDeltaRule(Recurrent):
    """Qwen3.5's layer. Like Mamba-2 it lets its state fade, and it can also overwrite one key's value."""

    qkv: Linear
    key_heads: Ints = field(repr=False)  # [heads]: the query and key head that each one uses
    beta: Linear  # how much to overwrite
    alpha: Linear  # how much to forget
    step_bias: Floats = field(repr=False)  # [heads]
    rate: Floats = field(repr=False)  # [heads], negative
    gate: Linear
    norm: RMSNorm
    output: Linear

    def __call__(self, x: Floats, batch: Batch) -> Floats:  # [tokens, n_embd]
        (heads, head_dim, _), tokens = self.memory.matrix, len(x)
        qkv, gate, alpha, beta = each_of(
            self.qkv, self.gate, self.alpha, self.beta, x=x, batch=batch
        )
        mixed, recents = self.convolve(qkv, batch)
        mixed = batch.kernels.silu(mixed).reshape(tokens, -1, head_dim)
        qk, v = mixed[:, :-heads], mixed[:, -heads:]
        # A key of length 1 gives back exactly the value that was written under it.
        qk = qk / np.sqrt(np.vecdot(qk, qk)[..., None] + self.norm.epsilon)
        q, k = (qk.take(first + self.key_heads, axis=1) for first in (0, qk.shape[1] // 2))

        decay = np.exp(self.rate * softplus(alpha + self.step_bias))  # [tokens, heads]
        y = self.scan(q * head_dim**-0.5, k, v, decay, sigmoid(beta), recents, batch)
        return self.output(
            self.norm(y, batch).reshape(tokens, -1) * batch.kernels.silu(gate), batch
        )
