"""A model's RoPE, with whichever trick it uses to reach past the length that it was trained on."""

import math
from dataclasses import dataclass

from llmlab.arrays import Floats, Ints
from llmlab.errors import FileError, UnsupportedError
from llmlab.ops import rope
from llmlab.transformer.keys import Keys
from llmlab.transformer.weights import Weights


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Floats  # [pairs]: the angle for one position
    # Stretched positions blur attention, and longer vectors sharpen it again.
    magnitude: float = 1.0
    long_frequencies: Floats | None = None  # Phi-3 has a second set, for a context past `short`
    short: int = 0

    def turns(self, positions: Ints, n_ctx: int) -> rope.Turns:
        long = self.long_frequencies if n_ctx > self.short else None
        return self.magnitude * rope.turns_at(positions, self.frequencies if long is None else long)


def read_rope(keys: Keys, weights: Weights, key_width: int) -> Rope:
    width = keys.size("rope.dimension_count", key_width)
    if width % 2 or not 4 <= width <= key_width:
        raise FileError(f"RoPE cannot turn {width} features, in pairs, of a head's {key_width}.")
    plain = rope.frequencies(width, rope_base(keys, "rope.freq_base", 10_000.0))
    original = keys.count("rope.scaling.original_context_length") or keys.size("context_length")
    magnitude = keys.number("rope.scaling.attn_factor", 1.0)
    if is_yarn(keys):
        frequencies = rope.yarn(plain, stretch(keys), original)
        magnitude *= yarn_magnitude(stretch(keys))
    else:
        frequencies = plain / stretch(keys)

    def slowed(name: str) -> Floats:  # each pair by a factor of its own
        return frequencies / weights.array(f"{name}.weight", len(plain))

    if "rope_freqs.weight" in weights:  # Llama 3
        return Rope(slowed("rope_freqs"), magnitude)
    if "rope_factors_short.weight" in weights:
        return Rope(slowed("rope_factors_short"), magnitude, slowed("rope_factors_long"), original)
    return Rope(frequencies, magnitude)


def rope_base(keys: Keys, name: str, default: float) -> float:
    if (base := keys.number(name, default)) <= 1:
        raise FileError(f"The model's {keys.architecture}.{name} should be above 1, not {base}.")
    return base


def stretch(keys: Keys) -> float:
    """How many times longer the context has been made."""
    kind = keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise UnsupportedError(f"llmlab cannot run RoPE scaling of the kind {kind!r}.")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0))
    return factor if factor and kind != "none" else 1.0


def is_yarn(keys: Keys) -> bool:
    return keys.text("rope.scaling.type", "") == "yarn"


def yarn_magnitude(stretch: float, rate: float = 0.1) -> float:
    return 1 + rate * math.log(max(stretch, 1))
