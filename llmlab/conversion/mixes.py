"""Which format each tensor gets under a name such as Q4_K_M.

A model suffers more from errors in some tensors than in others, so a mix spends more bits there.
The choices are llama.cpp's, so that a name means the same in both.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from llmlab.gguf import Tensor
from llmlab.quant.table import find_format


@dataclass(frozen=True)
class Place:
    """A tensor's position among the layers, which a mix's rules go by."""

    index: int  # among the tensors that have its role
    count: int
    heads_per_kv_head: int

    @property
    def sensitive(self) -> bool:
        """Whether it gets more bits: true in the first and last eighths, and every third layer between."""
        eighth = self.count // 8
        return not eighth <= self.index < 7 * self.count // 8 or (self.index - eighth) % 3 == 2


Rule: TypeAlias = Callable[[Place], str | None]  # None leaves a tensor in the mix's base format


@dataclass(frozen=True)
class Mix:
    file_type: int  # the value of general.file_type
    base: str
    values: Rule = lambda place: None  # for attention's V
    down: Rule = lambda place: None  # for the last matrix of the feed-forward network
    attention_output: str | None = None


def _q6_where_sensitive(place: Place) -> str | None:
    return "Q6_K" if place.sensitive else None


MIXES = {
    "F32": Mix(0, "F32"),
    "F16": Mix(1, "F16"),
    "BF16": Mix(32, "BF16"),
    "Q8_0": Mix(7, "Q8_0"),
    "Q6_K": Mix(18, "Q6_K"),
    "Q5_1": Mix(9, "Q5_1"),
    "Q5_K_M": Mix(17, "Q5_K", values=_q6_where_sensitive, down=_q6_where_sensitive),
    "Q5_K_S": Mix(16, "Q5_K"),
    "Q5_0": Mix(8, "Q5_0"),
    "Q4_1": Mix(3, "Q4_1"),
    "Q4_K_M": Mix(15, "Q4_K", values=_q6_where_sensitive, down=_q6_where_sensitive),
    "Q4_K_S": Mix(
        14,
        "Q4_K",
        values=lambda place: "Q5_K" if place.index < 4 else None,
        down=lambda place: "Q5_K" if place.index < place.count // 8 else None,
    ),
    "Q4_0": Mix(2, "Q4_0"),
    "Q3_K_M": Mix(
        12,
        "Q3_K",
        values=lambda place: "Q5_K" if place.index < 2 else "Q4_K",
        down=lambda place: "Q5_K" if place.index < place.count // 16 else "Q4_K",
        attention_output="Q4_K",
    ),
    "Q3_K_S": Mix(11, "Q3_K"),
    "Q2_K": Mix(
        10,
        "Q2_K",
        values=lambda place: "Q4_K" if place.heads_per_kv_head >= 4 else "Q3_K",
        down=lambda place: "Q3_K",
        attention_output="Q3_K",
    ),
}
MIXES |= {name: MIXES[f"{name}_M"] for name in ("Q3_K", "Q4_K", "Q5_K")}

# For rows that do not divide by 256: a format with blocks of 32 that is at least as exact.
FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# Small or delicate matrices, and those that llama.cpp can only use as floats.
LEFT_ALONE = re.compile(
    r"_norm\.|ffn_gate_inp\.|ffn_gate_tid2eid|position_embd|token_types|conv1d|\.conv\.|attn_rel_b"
    r"|engram_gate|conv_dw|\.patch_(embd|merger)"
    r"|altup|laurel|per_layer_model_proj|indexer\.[kq]_proj|time_mix_(first|lerp|decay_w|[wvag]\d)"
)
_VALUES = re.compile(r"\.attn_(v|qkv|kv_b)\.weight")


def choose_types(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], mix: Mix
) -> dict[str, str]:
    """The format for each tensor that is to be quantized. The others are copied as they are."""
    model = _Facts(tensors, metadata)
    return {
        name: fitting(_wanted(tensor, model, mix), tensor.shape[-1])
        for name, tensor in tensors.items()
        if is_quantized(tensor)
    }


def is_quantized(tensor: Tensor) -> bool:
    """Whether a quantizer touches it: it is a matrix, and not a delicate one."""
    is_matrix = sum(size > 1 for size in tensor.shape) >= 2 and tensor.name.endswith("weight")
    return is_matrix and not LEFT_ALONE.search(tensor.name)


class _Facts:
    def __init__(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
        def number(name: str, default: int) -> int:
            value = metadata.get(f"{metadata.get('general.architecture')}.{name}")
            return value if isinstance(value, int) and value > 0 else default

        heads = number("attention.head_count", 1)
        self.heads_per_kv_head = heads // number("attention.head_count_kv", heads)
        self.layers = number("block_count", 1)
        self.is_mixtral = number("expert_count", 0) == 8
        self.output = "output.weight" if "output.weight" in tensors else "token_embd.weight"
        self.values = sorted(filter(_VALUES.search, tensors), key=_layer)


def _wanted(tensor: Tensor, model: _Facts, mix: Mix) -> str:
    name, block = tensor.name, find_format(mix.base).block_size
    if block == 1:
        return mix.base
    if name == model.output:  # an error here goes straight into the logits
        return "Q8_0" if mix.base == "Q8_0" or tensor.shape[-1] % block else "Q6_K"
    if model.is_mixtral and (name in model.values or ".attn_k." in name):
        return "Q8_0"  # beside eight experts, attention is too small to be worth saving on
    if name in model.values:
        place = Place(model.values.index(name), len(model.values), model.heads_per_kv_head)
        type = mix.values(place) or mix.base
        is_70b = model.layers == 80 and model.heads_per_kv_head > 1  # its V is small too
        return "Q5_K" if is_70b and type in ("Q3_K", "Q4_K") else type
    if ".ffn_down" in name:
        return mix.down(Place(_layer(name), model.layers, model.heads_per_kv_head)) or mix.base
    if ".attn_output." in name:
        small = mix.base in ("Q2_K", "Q3_K", "Q4_K")
        return "Q5_K" if model.is_mixtral and small else mix.attention_output or mix.base
    return mix.base


def fitting(type: str, columns: int) -> str:
    choices = (type, FALLBACKS.get(type, type), "F16")
    return next(choice for choice in choices if columns % find_format(choice).block_size == 0)


def _layer(name: str) -> int:
    match = re.match(r"blk\.(\d+)\.", name)
    return int(match[1]) if match else 0
