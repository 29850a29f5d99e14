"""A tiny model of every family and variant, with seeded weights, under llama.cpp's tensor names."""

import numpy as np

from llmlab.kernels import NUMPY
from llmlab.layers.batch import Chunk
from tests import tiny

WIDTH, HEADS, HIDDEN, EXPERTS, WINDOW = 64, 4, 96, 8, 7


def biased(shapes, *names):
    return shapes | {f"{name}.bias": shapes[name][:1] for name in names or list(shapes)}


def norms(*names):
    return dict.fromkeys(names, (WIDTH,))


def attention(head=16, kv_heads=2, fused=False):
    q, kv = HEADS * head, kv_heads * head
    apart = {"attn_q": (q, WIDTH), "attn_k": (kv, WIDTH), "attn_v": (kv, WIDTH)}
    return ({"attn_qkv": (q + 2 * kv, WIDTH)} if fused else apart) | {"attn_output": (WIDTH, q)}


def gated(suffix="", hidden=HIDDEN, stack=()):
    shapes = {"gate": (hidden, WIDTH), "up": (hidden, WIDTH), "down": (WIDTH, hidden)}
    return {f"ffn_{name}{suffix}": (*stack, *shape) for name, shape in shapes.items()}


def experts(hidden):
    return {"ffn_gate_inp": (EXPERTS, WIDTH)} | gated("_exps", hidden, (EXPERTS,))


def spec(architecture, layer, keys=(), top=(), layers=2):
    return {
        "architecture": architecture,
        "layer": layer,
        "keys": dict(keys),
        "top": dict(top),
        "layers": layers,
    }


def deepseek(absorbed, low_rank, keys=(), fused=False):
    plain, turned, value, rank = 12, 8, 10, 24
    layer = PRE | {"attn_kv_a_mqa": (rank + turned, WIDTH), "attn_kv_a_norm": (rank,)}
    layer["attn_output"] = (WIDTH, HEADS * value)
    queries = HEADS * (plain + turned)
    narrow = {"attn_q_a": (20, WIDTH), "attn_q_a_norm": (20,), "attn_q_b": (queries, 20)}
    layer |= narrow if low_rank else {"attn_q": (queries, WIDTH)}
    sizes = {"head_count_kv": HEADS, "key_length": plain + turned, "value_length": value}
    if absorbed:
        layer |= {"attn_k_b": (HEADS, rank, plain), "attn_v_b": (HEADS, value, rank)}
        sizes = {"head_count_kv": 1, "key_length": rank + turned, "value_length": rank}
        sizes |= {"key_length_mla": plain + turned, "value_length_mla": value}
    else:
        layer["attn_kv_b"] = (HEADS * (plain + value), rank)
    sizes |= {"kv_lora_rank": rank, "q_lora_rank": 20 if low_rank else 0}
    keys = {f"attention.{name}": size for name, size in sizes.items()} | MOE | dict(keys)
    keys |= {
        "rope.dimension_count": turned,
        "leading_dense_block_count": 1,
        "expert_shared_count": 2,
    }
    routed = experts(32) | gated("_shexp", 64)
    if "expert_gating_func" in keys:
        routed["exp_probs_b.bias"] = (EXPERTS,)
    if fused:
        del routed["ffn_gate_exps"], routed["ffn_up_exps"]
        routed["ffn_gate_up_exps"] = (EXPERTS, 64, WIDTH)
    return spec("deepseek2", lambda n: layer | (routed if n else gated()), keys, layers=3)


PRE = norms("attn_norm", "ffn_norm")
LLAMA = PRE | attention() | gated()
HEAD_NORMS = {"attn_q_norm": (32,), "attn_k_norm": (32,)}
WIDE_HEADS = {"attention.key_length": 32, "attention.value_length": 32}
GEMMA = PRE | norms("post_attention_norm", "post_ffw_norm") | attention(32) | gated()
WINDOWED = WIDE_HEADS | {"attention.sliding_window": WINDOW}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
PLAIN = {"ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
PHI3 = PRE | attention(fused=True) | PLAIN | {"ffn_up": (2 * HIDDEN, WIDTH)}
MOE = {"expert_count": EXPERTS, "expert_used_count": 3, "expert_feed_forward_length": 32}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
YARN = LINEAR | {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 512}
DEEPSEEK_YARN = YARN | {"rope.scaling.yarn_log_multiplier": 0.0707}
V3 = {
    "expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5,
    "expert_group_count": 4, "expert_group_used_count": 2,
}  # fmt: skip
PARTIAL, MHA = {"rope.dimension_count": 8}, {"attention.head_count_kv": HEADS}
TIED, NORM_BIAS = {"output": None}, {"output_norm.bias": (WIDTH,)}
PHI2_TOP = NORM_BIAS | {"output.bias": (267,)}
FACTORS = {"rope_factors_long": (8,), "rope_factors_short": (8,)}

VARIANTS = {
    "llama": spec("llama", LLAMA),
    "llama tied, with biases": spec("llama", PRE | biased(attention() | gated()), top=TIED),
    "llama 3": spec("llama", LLAMA, {"rope.freq_base": 500.0}, {"rope_freqs": (8,)}),
    "llama linear": spec("llama", LLAMA, LINEAR),
    "llama yarn": spec("llama", LLAMA, YARN),
    "mistral": spec("llama", PRE | attention(32) | gated(), WINDOWED),
    "mixtral": spec(
        "llama",
        PRE | attention() | experts(HIDDEN),
        {"expert_count": EXPERTS, "expert_used_count": 2},
    ),
    "qwen2": spec("qwen2", biased(LLAMA, "attn_q", "attn_k", "attn_v")),
    "qwen2 yarn": spec("qwen2", biased(LLAMA, "attn_q", "attn_k", "attn_v"), YARN, TIED),
    "qwen3": spec("qwen3", PRE | attention(32) | HEAD_NORMS | gated(), WIDE_HEADS),
    "qwen3moe": spec("qwen3moe", PRE | attention(32) | HEAD_NORMS | experts(32), WIDE_HEADS | MOE),
    "gemma2": spec("gemma2", GEMMA, WINDOWED | CAPS, TIED, layers=3),
    "gemma2 27B": spec("gemma2", GEMMA, WINDOWED, TIED, layers=46),
    "gemma3": spec(
        "gemma3", GEMMA | HEAD_NORMS, WINDOWED | LINEAR | {"rope.freq_base": 1e6}, TIED, layers=7
    ),
    "gemma3 27B": spec(
        "gemma3", GEMMA | HEAD_NORMS, WINDOWED | {"rope.freq_base_swa": 100.0}, TIED, layers=62
    ),
    "gemma3 listed windows": spec(
        "gemma3",
        GEMMA | HEAD_NORMS,
        WINDOWED | {"attention.sliding_window_pattern": [False, True]},
        TIED,
    ),
    "gemma3 no window": spec(
        "gemma3", GEMMA | HEAD_NORMS, WIDE_HEADS | {"final_logit_softcapping": 3.0}
    ),
    "phi2": spec(
        "phi2", biased(norms("attn_norm") | attention(kv_heads=4) | PLAIN), PARTIAL | MHA, PHI2_TOP
    ),
    "phi2 fused": spec(
        "phi2", biased(norms("attn_norm") | attention(fused=True) | PLAIN), PARTIAL, PHI2_TOP
    ),
    "phi3": spec("phi3", PHI3, {"attention.sliding_window": WINDOW}),
    "phi3 partial": spec("phi3", PHI3, {"rope.dimension_count": 12}, TIED),
    "phi3 short factors": spec(
        "phi3",
        PHI3,
        {"rope.scaling.original_context_length": 1024, "rope.scaling.attn_factor": 1.2},
        FACTORS,
    ),
    "phi3 long factors": spec(
        "phi3",
        PHI3,
        {"rope.scaling.original_context_length": 16, "rope.scaling.attn_factor": 1.2},
        FACTORS,
    ),
    "stablelm": spec(
        "stablelm", biased(LLAMA, *PRE, "attn_q", "attn_k", "attn_v"), PARTIAL, NORM_BIAS
    ),
    "stablelm 12B": spec(
        "stablelm",
        biased(norms("attn_norm"))
        | attention()
        | gated()
        | {"attn_q_norm": (HEADS, 16), "attn_k_norm": (2, 16)},
        PARTIAL,
        NORM_BIAS,
    ),
    "gpt2": spec(
        "gpt2",
        biased(PRE | attention(kv_heads=4, fused=True) | PLAIN),
        MHA,
        TIED | NORM_BIAS | {"position_embd": (2048, WIDTH)},
    ),
    "deepseek2 lite, older layout": deepseek(absorbed=False, low_rank=False, keys=DEEPSEEK_YARN),
    "deepseek2 lite, newer layout": deepseek(absorbed=True, low_rank=False, keys=DEEPSEEK_YARN),
    "deepseek2 older layout": deepseek(absorbed=False, low_rank=True),
    "deepseek2 plain yarn": deepseek(absorbed=True, low_rank=True, keys=YARN, fused=True),
    "gemma2 window base": spec(
        "gemma2", GEMMA, WINDOWED | LINEAR | {"rope.freq_base_swa": 100.0}, TIED
    ),
    "gemma3 longer vectors": spec(
        "gemma3", GEMMA | HEAD_NORMS, WINDOWED | {"rope.scaling.attn_factor": 1.3}
    ),
    "qwen3moe groups": spec(
        "qwen3moe",
        PRE | attention(32) | HEAD_NORMS | experts(32),
        WIDE_HEADS | MOE | {"expert_group_count": 4, "expert_group_used_count": 2},
    ),
    "deepseek v3": deepseek(absorbed=True, low_rank=True, keys=DEEPSEEK_YARN | V3),
}


def build(name):
    """The metadata and the arrays."""
    variant = VARIANTS[name]
    architecture, layer = variant["architecture"], variant["layer"]
    base = {
        key.removeprefix("llama."): value
        for key, value in tiny.llama()[0].items()
        if key.startswith("llama.")
    }
    keys = (
        base
        | {"block_count": variant["layers"], "attention.layer_norm_epsilon": 1e-5}
        | variant["keys"]
    )
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    shapes = {
        "token_embd": (267, WIDTH),
        "output_norm": (WIDTH,),
        "output": (267, WIDTH),
    } | variant["top"]
    for n in range(variant["layers"]):
        shapes |= {
            f"blk.{n}.{part}": shape
            for part, shape in (layer(n) if callable(layer) else layer).items()
        }
    arrays = tiny.random_arrays(
        {n if n.endswith(".bias") else f"{n}.weight": s for n, s in shapes.items() if s}
    )
    arrays |= {
        name: 1 + 6 * np.abs(array) for name, array in arrays.items() if name.startswith("rope_")
    }
    if (
        variant["layers"] > 9
    ):  # or rounding errors would grow from layer to layer and swamp all else
        arrays |= {name: array / 8 for name, array in arrays.items() if "post_" in name}
    return {
        "general.architecture": architecture,
        "general.name": "tiny",
    } | metadata | tiny.vocabulary(), arrays


def write(name, folder, type="F32"):
    return tiny.write(folder / "model.gguf", *build(name), type)


def logits_by_parts(model, parts, kernels=NUMPY):
    """Each part goes through the model in a pass of its own."""
    decoder, cache = model.decoder, model.decoder.new_cache(sum(map(len, parts)))
    outputs = (decoder.forward([Chunk(cache, list(part))], kernels)[0] for part in parts)
    return np.concatenate([decoder.logits(x, kernels) for x in outputs])
