"""A mixture of experts: many feed-forward networks, of which each token uses a few."""

import numpy as np

from llmlab.arrays import Floats
from llmlab.errors import FileError
from llmlab.ops.matrix import Matrix
from llmlab.ops.routing import Routing, route
from llmlab.transformer.batch import Batch, Part
from llmlab.transformer.config import Config
from llmlab.transformer.family import Family
from llmlab.transformer.parts import linear
from llmlab.transformer.weights import Weights


def mixture(
    weights: Weights, config: Config, family: Family, routing: Routing | None = None
) -> Part:
    count, hidden = config.keys.size("expert_count"), expert_width(config)
    routing = routing or usual_routing(config)
    if count % routing.groups or routing.used > count // routing.groups * routing.groups_used:
        raise FileError(
            f"This model cannot choose {routing.used} of its {count} experts as it says."
        )
    router = linear(weights, "ffn_gate_inp", count, config.width)
    bias = weights.array("exp_probs_b.bias", count) if "exp_probs_b.bias" in weights else 0.0
    gates, ups = _gates_and_ups(weights, count, hidden, config.width)
    downs = weights.matrices("ffn_down_exps.weight", count, config.width, hidden)

    def forward(x: Floats, batch: Batch) -> Floats:  # [tokens, width]
        shares = route(router(x, batch), bias, routing)  # [tokens, experts]
        batch.show(experts=shares)
        total = np.zeros_like(x)
        for expert in np.flatnonzero(shares.any(axis=0)):
            rows = np.flatnonzero(shares[:, expert])  # the tokens that chose it
            own = (gates[expert], ups[expert], downs[expert])
            total[rows] += shares[rows, expert, None] * batch.kernels.gated(
                x[rows], *own, family.activation
            )
        return total

    return forward


def usual_routing(config: Config) -> Routing:
    return Routing(
        used=config.keys.size("expert_used_count"),
        groups=config.keys.count("expert_group_count") or 1,
        groups_used=config.keys.count("expert_group_used_count") or 1,
    )


def expert_width(config: Config) -> int:
    keys = config.keys
    return keys.count("expert_feed_forward_length") or keys.size("feed_forward_length")


def _gates_and_ups(
    weights: Weights, count: int, hidden: int, width: int
) -> tuple[list[Matrix], list[Matrix]]:
    if "ffn_gate_up_exps.weight" in weights:
        both = weights.matrices("ffn_gate_up_exps.weight", count, 2 * hidden, width)
        return [m.part(slice(hidden)) for m in both], [m.part(slice(hidden, None)) for m in both]
    gates = weights.matrices("ffn_gate_exps.weight", count, hidden, width)
    return gates, weights.matrices("ffn_up_exps.weight", count, hidden, width)
