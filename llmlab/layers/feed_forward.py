"""The feed-forward network: the part of a layer that works on each token by itself."""

from dataclasses import dataclass, field

import numpy as np

from llmlab.arrays import Bools, Floats
from llmlab.kernels.numpy.activations import Activation, sigmoid, silu, softmax
from llmlab.layers.basic import Linear, Repeated, RMSNorm, can_fuse, each_of, layer
from llmlab.layers.batch import NO_CHUNKS, Batch


@layer
class MLP:
    """Project up to a wider vector, apply the activation function, and project back down."""

    up: Linear
    activation: Activation
    down: Linear

    def __call__(self, x: Floats, batch: Batch = NO_CHUNKS) -> Floats:  # [tokens, n_embd]
        return self.down(self.activation(self.up(x, batch)), batch)


@layer
class GatedMLP:
    """Project up twice, and let the gate decide how much of `up` passes. With SiLU, this is SwiGLU."""

    gate: Linear
    up: Linear
    activation: Activation
    down: Linear

    def __call__(self, x: Floats, batch: Batch = NO_CHUNKS) -> Floats:  # [tokens, n_embd]
        gate, up, down, fused = self.gate, self.up, self.down, batch.kernels.fused_swiglu
        if fused and self.activation is silu and can_fuse(gate, up, down):
            return fused(x, gate.weight, up.weight, down.weight)
        return down(self.activation(gate(x, batch)) * up(x, batch), batch)


@layer
class ClampedMLP(GatedMLP):
    """gpt-oss's SwiGLU. Both projections are bounded, the gate is steeper, and `up` is centred on 1."""

    def __call__(self, x: Floats, batch: Batch = NO_CHUNKS) -> Floats:  # [tokens, n_embd]
        gate, up = each_of(self.gate, self.up, x=x, batch=batch)
        gate, up = np.minimum(gate, 7), np.maximum(np.minimum(up, 7), -7)
        return self.down(self.activation(1.702 * gate) / 1.702 * (up + 1), batch)


@dataclass(frozen=True)
class Routing:
    """How experts are chosen, and weighted."""

    used: int  # experts for each token
    gate: Activation = field(default=softmax, repr=False)
    normalise: bool = True  # make the chosen experts' weights sum to 1
    scale: float = 1.0
    groups: int = 1  # the experts are in groups, of which only the best few may be used
    groups_used: int = 1


@layer
class MixtureOfExperts:
    """Many feed-forward networks. A router chooses a few of them for each token."""

    index: int = field(repr=False)  # of the layer
    router: Linear
    routing: Routing
    bias: Floats | float = field(repr=False)  # [experts]
    experts: Repeated[GatedMLP]
    shared: GatedMLP | None = None  # one that every token uses
    shared_gate: Floats | None = field(default=None, repr=False)  # [n_embd]: how much it uses that
    scales: Floats | None = field(default=None, repr=False)  # [experts]: for each one's output

    def __call__(self, x: Floats, batch: Batch = NO_CHUNKS) -> Floats:  # [tokens, n_embd]
        total = self.mix(x, self.router(x, batch), batch)
        if not self.shared:
            return total
        share = 1 if self.shared_gate is None else sigmoid(x @ self.shared_gate)[:, None]
        return total + share * self.shared(x, batch)

    def mix(self, x: Floats, logits: Floats, batch: Batch) -> Floats:
        shares = route(logits, self.bias, self.routing)  # [tokens, experts]
        shares = batch.hook("experts", shares)
        shares = shares if self.scales is None else shares * self.scales
        total = np.zeros_like(x)
        for expert in np.flatnonzero(shares.any(axis=0)):
            rows = (
                np.flatnonzero(shares[:, expert]) if len(x) > 1 else slice(1)
            )  # those that chose it
            total[rows] += shares[rows, expert, None] * self.experts[expert](x[rows], batch)
        return total


@layer
class DenseAndExperts:
    """Gemma 4 runs a dense network beside its experts. Each of the two, and the router, has its own norms."""

    dense_norm: RMSNorm
    dense: GatedMLP
    post_dense_norm: RMSNorm
    router_norm: RMSNorm
    experts_norm: RMSNorm
    experts: MixtureOfExperts
    post_experts_norm: RMSNorm

    def __call__(self, x: Floats, batch: Batch = NO_CHUNKS) -> Floats:  # [tokens, n_embd]
        dense = self.dense(self.dense_norm(x, batch), batch)
        logits = self.experts.router(self.router_norm(x, batch), batch)
        routed = self.experts.mix(self.experts_norm(x, batch), logits, batch)
        return self.post_dense_norm(dense, batch) + self.post_experts_norm(routed, batch)


def route(logits: Floats, bias: Floats | float, routing: Routing) -> Floats:
    """[tokens, experts] -> each expert's weight, which is 0 unless it was chosen.

    The bias evens out the experts' load. It sways the choice, but not the weights.
    """
    affinity = routing.gate(logits)
    scores = affinity + bias
    if routing.groups > 1:  # a group is as good as its best two experts
        grouped = scores.reshape(len(scores), routing.groups, -1)
        allowed = _top(np.sort(grouped)[..., -2:].sum(axis=-1), routing.groups_used)
        scores = np.where(allowed[..., None], grouped, -np.inf).reshape(scores.shape)
    weights = affinity * _top(scores, routing.used)
    if routing.normalise:
        weights /= np.maximum(weights.sum(axis=-1, keepdims=True), 2**-14)
    return weights * routing.scale


def _top(scores: Floats, count: int) -> Bools:
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    return ranks < count
