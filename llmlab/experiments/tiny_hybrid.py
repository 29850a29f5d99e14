"""`llmlab.tiny_hybrid`: a Qwen3.5 with random weights, to see how a hybrid model's cache behaves."""

import numpy as np

from llmlab.experiments.reciter import byte_vocabulary, made_up_file
from llmlab.model import Model
from llmlab.templates.loading import TemplateLike, find_template

WIDTH, HEADS, HEAD_DIM = 64, 4, 16
_KEYS = {
    "block_count": 4, "context_length": 32_768, "embedding_length": WIDTH, "feed_forward_length": WIDTH,
    "attention.head_count": HEADS, "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.dimension_sections": [3, 3, 2, 0], "ssm.conv_kernel": 4, "ssm.inner_size": WIDTH,
    "ssm.state_size": HEAD_DIM, "ssm.time_step_rank": HEADS, "ssm.group_count": HEADS,
}  # fmt: skip


def tiny_hybrid(template: TemplateLike = "chatml") -> Model:
    """Three recurrent layers and one of attention, with a token for each byte. What it writes is noise.

    `model.file.save(path)` writes a GGUF that llama.cpp runs too.
    """
    metadata = byte_vocabulary(find_template(template))
    metadata |= {"general.architecture": "qwen35", "general.name": "tiny hybrid"}
    metadata |= {f"qwen35.{key}": value for key, value in _KEYS.items()}
    rows = {"token_embd": len(metadata["tokenizer.ggml.tokens"])}  # of each matrix
    arrays, random = {"output_norm.weight": np.ones(WIDTH)}, np.random.default_rng(0)
    for layer in range(4):
        own = dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], WIDTH)
        small = {f"{name}.weight": np.ones(WIDTH) for name in ("attn_norm", "post_attention_norm")}
        if layer < 3:
            own |= {"attn_qkv": 3 * WIDTH, "attn_gate": WIDTH, "ssm_out": WIDTH}
            own |= {"ssm_alpha": HEADS, "ssm_beta": HEADS}
            small |= {"ssm_conv1d.weight": random.normal(0, 0.5, (3 * WIDTH, 4))}
            small |= {"ssm_norm.weight": np.ones(HEAD_DIM), "ssm_dt.bias": np.zeros(HEADS)}
            small |= {"ssm_a": -np.geomspace(0.5, 0.002, HEADS)}  # from quick to forget, to slow
        else:
            own |= {"attn_q": 2 * WIDTH, "attn_k": WIDTH, "attn_v": WIDTH, "attn_output": WIDTH}
            small |= {f"attn_{name}_norm.weight": np.ones(HEAD_DIM) for name in "qk"}
        rows |= {f"blk.{layer}.{name}": count for name, count in own.items()}
        arrays |= {f"blk.{layer}.{name}": array for name, array in small.items()}
    for name, count in rows.items():
        arrays[f"{name}.weight"] = random.normal(0, WIDTH**-0.5, (count, WIDTH))
    return Model(made_up_file(metadata, arrays), "numpy")
