"""DeepSeek V2 and V3: latent attention, and many small experts beside some that every token uses."""

from dataclasses import replace

from llmlab.errors import UnsupportedError
from llmlab.ops.activations import sigmoid, softmax
from llmlab.ops.attention import Scoring
from llmlab.ops.rope import rotate_last_neighbours
from llmlab.ops.routing import Routing
from llmlab.transformer import experts, feed_forward, latent_attention
from llmlab.transformer.batch import Part
from llmlab.transformer.config import Config
from llmlab.transformer.families.llama import LLAMA
from llmlab.transformer.family import Family
from llmlab.transformer.positions import is_yarn, stretch, yarn_magnitude
from llmlab.transformer.weights import Weights

_GATES = {1: softmax, 2: sigmoid}


def _feed_forward(weights: Weights, config: Config, family: Family) -> Part:
    if config.layer < config.keys.count("leading_dense_block_count"):
        return feed_forward.gated(weights, config, family)
    routed = experts.mixture(weights, config, family, _routing(config))
    hidden = config.keys.size("expert_shared_count") * experts.expert_width(config)
    shared = feed_forward.gated(weights, config, family, "_shexp", hidden)
    return lambda x, batch: routed(x, batch) + shared(x, batch)


def _routing(config: Config) -> Routing:
    keys = config.keys
    # GLM-4.7-Flash uses sigmoid gates, and its first files did not say so.
    is_glm_flash = config.layers in (47, 48) and config.vocabulary_size == 154_880
    gate = keys.count("expert_gating_func") or (2 if is_glm_flash else 1)
    if gate not in _GATES:
        raise UnsupportedError(f"llmlab has no expert gating function number {gate}.")
    return replace(
        experts.usual_routing(config),
        gate=_GATES[gate],
        normalise=keys.flag("expert_weights_norm"),
        scale=keys.number("expert_weights_scale", 0.0) or 1.0,
    )


def _adjust(config: Config) -> Config:
    """YaRN usually lengthens the turned features. Here it lengthens the whole query and key."""
    keys, rope = config.keys, config.rope
    if keys.number("attention.temperature_scale", 0.0):
        raise UnsupportedError("llmlab cannot run attention whose temperature rises with position.")
    length = rope.magnitude
    if stretch(keys) != 1 and not is_yarn(keys):
        raise UnsupportedError("llmlab stretches a deepseek2 model's positions with YaRN only.")
    if rate := keys.number("rope.scaling.yarn_log_multiplier", 0.0):
        rope = replace(rope, magnitude=rope.magnitude / yarn_magnitude(stretch(keys)))
        length = rope.magnitude * yarn_magnitude(stretch(keys), rate)
    scale = length**2 * keys.size("attention.key_length_mla", config.key_width) ** -0.5
    return replace(
        config,
        rope=rope,
        scoring=Scoring(scale),
        caches_values="attention.key_length_mla" not in keys,
    )


DEEPSEEK2 = replace(
    LLAMA,
    attention=latent_attention.latent,
    rotate=rotate_last_neighbours,
    feed_forward=_feed_forward,
    adjust=_adjust,
)
