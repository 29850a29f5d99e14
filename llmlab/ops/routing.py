"""Choosing which experts a token goes to."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llmlab.arrays import Bools, Floats
from llmlab.ops.activations import softmax


@dataclass(frozen=True)
class Routing:
    used: int  # experts for each token
    gate: Callable[[Floats], Floats] = softmax
    normalise: bool = True  # make the chosen experts' weights sum to 1
    scale: float = 1.0
    groups: int = 1  # the experts are in groups, of which only the best few may be used
    groups_used: int = 1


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
