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


def delta_rule(architecture, feed_forward, keys=(), layout="split"):
    """Four value heads of 16 share two key heads. Layers 1 and 3 attend, unless `keys` differ."""
    both = norms("attn_norm", "post_attention_norm") | feed_forward
    recurrent = {"ssm_conv1d": (128, 4), "ssm_dt.bias": (4,), "ssm_a": (4,), "ssm_norm": (16,)}
    recurrent["ssm_out"] = (WIDTH, 64)
    recurrent |= (
        {"ssm_in": (192, WIDTH)}
        if layout == "one"
        else {"attn_qkv": (128, WIDTH), "attn_gate": (64, WIDTH)}
    )
    recurrent |= (
        {"ssm_ba": (8, WIDTH)}
        if architecture == "qwen3next"
        else dict.fromkeys(["ssm_alpha", "ssm_beta"], (4, WIDTH))
    )
    attends = attention(32) | HEAD_NORMS | {"attn_q": (2 * HEADS * 32, WIDTH)}
    keys = (
        WIDE_HEADS
        | ssm(64, 4)
        | {
            "full_attention_interval": 2,
            "rope.dimension_count": 16,
            "rope.dimension_sections": [3, 3, 2, 0],
        }
        | dict(keys)
    )
    every = keys["full_attention_interval"]
    return spec(
        architecture, lambda n: both | (recurrent if (n + 1) % every else attends), keys, layers=4
    )


def ssm(inner, heads, groups=2):
    sizes = {"conv_kernel": 4, "inner_size": inner, "state_size": 16, "time_step_rank": heads}
    return {f"ssm.{name}": size for name, size in (sizes | {"group_count": groups}).items()}


def mamba(groups=2):
    channels = 128 + 2 * groups * 16
    shapes = {
        "ssm_in": (128 + channels + 8, WIDTH),
        "ssm_conv1d": (channels, 4),
        "ssm_dt.bias": (8,),
    }
    shapes |= {
        "ssm_a": (8, 1),
        "ssm_d": (8, 1),
        "ssm_norm": (groups, 128 // groups),
        "ssm_out": (WIDTH, 128),
    }
    return norms("attn_norm") | biased(shapes, "ssm_conv1d")


def gemma4(small, fused=True):
    """Layers 1, 3 and 5 are global. A small model has layer embeddings, and shares its last two caches."""
    keys = {
        "attention.key_length_swa": 16,
        "attention.value_length_swa": 16,
        "rope.dimension_count_swa": 16,
    }
    keys |= WINDOWED | {
        "attention.sliding_window_pattern": [True, False] * 3,
        "rope.dimension_count": 32,
    }
    keys |= {"embedding_length_per_layer_input": 8 * small, "rope.freq_base_swa": 100.0}
    top = TIED | {"rope_freqs": (16,)}
    if small:
        keys |= {
            "attention.shared_kv_layers": 2,
            "feed_forward_length": [HIDDEN] * 4 + [2 * HIDDEN] * 2,
        }
        top |= {
            "per_layer_token_embd": (267, 48),
            "per_layer_model_proj": (48, WIDTH),
            "per_layer_proj_norm": (8,),
        }
    else:
        keys |= MOE | {"attention.head_count_kv": [2, 1] * 3, "final_logit_softcapping": 3.0}

    def layer(n):
        head = 32 if n % 2 else 16
        shapes = (
            GEMMA | attention(head, 2 if small else 2 - n % 2) | dict.fromkeys(HEAD_NORMS, (head,))
        )
        shapes["layer_output_scale"] = (1,)
        if small:
            shapes |= {"inp_gate": (8, WIDTH), "proj": (WIDTH, 8), "post_norm": (WIDTH,)}
            return shapes | gated(hidden=keys["feed_forward_length"][n])
        shapes |= experts(32) | norms(
            "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale"
        )
        shapes |= {"ffn_down_exps.scale": (EXPERTS,)} | ({"attn_v": None} if n % 2 else {})
        return shapes | (FUSED_EXPERTS if fused else {})

    return spec("gemma4", layer, keys, top, layers=6)


def lfm2(architecture, keys=()):
    convolution = {
        "shortconv.conv": (WIDTH, 3),
        "shortconv.in_proj": (3 * WIDTH, WIDTH),
        "shortconv.out_proj": (WIDTH, WIDTH),
    }
    attends = attention() | dict.fromkeys(HEAD_NORMS, (16,))
    keys = {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 2, 0]} | dict(keys)
    dense = keys.get("leading_dense_block_count", 3)
    return spec(
        architecture,
        lambda n: (
            PRE | (attends if n == 1 else convolution) | (gated() if n < dense else BIASED_EXPERTS)
        ),
        keys,
        TIED | {"output_norm": None, "token_embd_norm": (WIDTH,)},
        layers=3,
    )


def granite_hybrid(feed_forward, keys, groups):
    keys = GRANITE | ssm(128, 8, groups) | {"attention.head_count_kv": [0, 2, 0]} | keys
    return spec(
        "granitehybrid",
        lambda n: PRE | (attention() if n == 1 else mamba(groups)) | feed_forward,
        keys,
        layers=3,
    )


FUSED_EXPERTS = {
    "ffn_gate_exps": None,
    "ffn_up_exps": None,
    "ffn_gate_up_exps": (EXPERTS, 64, WIDTH),
}
BIASED_EXPERTS = experts(32) | {"exp_probs_b.bias": (EXPERTS,)}
QWEN_EXPERTS = experts(32) | gated("_shexp", 48) | norms("ffn_gate_inp_shexp")
SHARED = {"expert_shared_feed_forward_length": 48}
GRANITE = {
    "embedding_scale": 3.0,
    "residual_scale": 0.4,
    "attention.scale": 0.1,
    "logit_scale": 2.5,
}
GRANITE_MOE = {"expert_count": EXPERTS, "expert_used_count": 3} | SHARED
GRANITE_EXPERTS = experts(HIDDEN) | gated("_shexp", 48)
GPT_OSS = (
    norms("attn_norm", "post_attention_norm") | biased(attention(32)) | {"attn_sinks": (HEADS,)}
)
GPT_OSS |= biased(experts(32), "ffn_gate_inp")
GPT_OSS |= {f"{name}.bias": shape[:2] for name, shape in gated("_exps", 32, (EXPERTS,)).items()}
GLM4 = (
    GEMMA
    | biased(attention(), "attn_q", "attn_k", "attn_v")
    | {"ffn_gate": None, "ffn_up": (2 * HIDDEN, WIDTH)}
)
GLM_ATTENTION = norms("attn_norm", "post_attention_norm") | biased(
    attention(32), "attn_q", "attn_k", "attn_v"
)
GLM_MOE = WIDE_HEADS | MOE | V3 | {"leading_dense_block_count": 1, "expert_shared_count": 2}
GLM_FEED_FORWARD = [gated(), BIASED_EXPERTS | gated("_shexp", 64)]
OLMO = (
    norms("post_attention_norm", "post_ffw_norm", "attn_q_norm")
    | attention()
    | gated()
    | {"attn_k_norm": (32,)}
)
NEMOTRON = [mamba(), norms("attn_norm") | biased(PLAIN), norms("attn_norm") | attention(), mamba()]
MISTRAL3 = {
    "rope.scaling.original_context_length": 24, "rope.scaling.yarn_beta_fast": 2.0,
    "rope.scaling.yarn_beta_slow": 0.1, "rope.scaling.yarn_log_multiplier": 0.7,
    "attention.temperature_scale": 0.3,
}  # fmt: skip

VARIANTS |= {
    "qwen35": delta_rule("qwen35", gated(), {"full_attention_interval": 4}),
    "qwen35 still pairs": delta_rule("qwen35", gated(), {"rope.dimension_sections": [4, 2, 1, 1]}),
    "qwen35moe": delta_rule("qwen35moe", QWEN_EXPERTS | FUSED_EXPERTS, MOE | SHARED),
    "qwen3next": delta_rule("qwen3next", QWEN_EXPERTS, MOE | SHARED | YARN),
    "qwen3next older layout": delta_rule("qwen3next", QWEN_EXPERTS, MOE | SHARED, "one"),
    "gemma4 small": gemma4(small=True),
    "gemma4 experts": gemma4(small=False),
    "gpt-oss": spec(
        "gpt-oss", GPT_OSS, WINDOWED | MOE | YARN | {"rope.dimension_count": 32}, layers=3
    ),
    "lfm2": lfm2("lfm2"),
    "lfm2 windowed": lfm2("lfm2", {"attention.sliding_window": WINDOW}),
    "lfm2moe": lfm2("lfm2moe", MOE | {"leading_dense_block_count": 1, "expert_gating_func": 2}),
    "granite": spec("granite", PRE | biased(attention() | gated()), GRANITE, TIED),
    "granitemoe": spec("granitemoe", PRE | attention() | GRANITE_EXPERTS, GRANITE | GRANITE_MOE),
    "granitehybrid": granite_hybrid(
        GRANITE_EXPERTS, GRANITE_MOE | {"rope.scaling.finetuned": False}, 1
    ),
    "granitehybrid dense": granite_hybrid(gated(), {}, 2),
    "mamba2": spec(
        "mamba2",
        mamba(),
        ssm(128, 8)
        | {"attention.head_count": 0, "attention.head_count_kv": 0, "feed_forward_length": 0},
        TIED,
    ),
    "nemotron_h": spec(
        "nemotron_h",
        NEMOTRON.__getitem__,
        ssm(128, 8)
        | {"attention.head_count_kv": [0, 0, 2, 0], "feed_forward_length": [0, HIDDEN, 0, 0]},
        layers=4,
    ),
    "smollm3": spec("smollm3", LLAMA, top=TIED, layers=5),
    "mistral3": spec("mistral3", LLAMA, YARN | MISTRAL3),
    "glm4": spec("glm4", GLM4, PARTIAL),
    "glm4 for images": spec("glm4", GLM4, PARTIAL | {"rope.dimension_sections": [2, 1, 1, 0]}),
    "glm4moe": spec("glm4moe", lambda n: GLM_ATTENTION | HEAD_NORMS | GLM_FEED_FORWARD[n], GLM_MOE),
    "glm4moe air": spec(
        "glm4moe", lambda n: GLM_ATTENTION | GLM_FEED_FORWARD[n], GLM_MOE | PARTIAL
    ),
    "olmo2": spec("olmo2", OLMO),
    "olmo 3": spec("olmo2", OLMO, YARN | {"attention.sliding_window": WINDOW}, layers=4),
}
WHOLE_NAMES = (".bias", ".scale", "ssm_a", "ssm_d")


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
        {n if n.endswith(WHOLE_NAMES) else f"{n}.weight": s for n, s in shapes.items() if s}
    )
    arrays |= {
        name: 1 + 6 * np.abs(array) for name, array in arrays.items() if name.startswith("rope_")
    }
    # Heads that forget in a token or two, and heads that remember for a hundred.
    rates = {name: array for name, array in arrays.items() if name.endswith("ssm_a")}
    arrays |= {n: -np.geomspace(0.01, 2, a.size).reshape(a.shape) for n, a in rates.items()}
    if architecture == "gpt-oss":  # large enough to be clamped
        arrays |= {
            n: 6 * a
            for n, a in arrays.items()
            if n.endswith(("gate_exps.weight", "up_exps.weight"))
        }
        arrays |= {n: a / 30 for n, a in arrays.items() if n.endswith("down_exps.weight")}
    if architecture == "gemma4":  # its queries have no other scale
        arrays |= {name: array / 4 for name, array in arrays.items() if "attn_q_norm" in name}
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
