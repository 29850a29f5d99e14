"""Small Hugging Face folders, made on the spot."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests import tiny

BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": True,
    "use_regex": True,
}
CONFIG = {
    "model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5, "vocab_size": 272, "tie_word_embeddings": False,
}  # fmt: skip


def write_json(path, value):
    path.write_text(json.dumps(value))


def write_tokenizer(folder, **changes):
    tokens = tiny.vocabulary()["tokenizer.ggml.tokens"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "added_tokens": [
            {"id": i, "content": tokens[i], "special": True, **flags} for i in range(3)
        ],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "vocab": {t: i for i, t in enumerate(tokens)},
            "merges": tiny.MERGES,
        },
    }
    write_json(folder / "tokenizer.json", tokenizer | changes)
    roles = {"bos_token": "<|endoftext|>", "eos_token": {"content": "<|im_end|>"}}
    write_json(folder / "tokenizer_config.json", roles | {"chat_template": tiny.CHATML})


def write_llama(folder, **changes):
    """Needs neither torch nor transformers."""
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", CONFIG | changes)
    write_tokenizer(folder)
    layer = {
        "input_layernorm": (64,), "post_attention_layernorm": (64,), "self_attn.q_proj": (64, 64),
        "self_attn.k_proj": (32, 64), "self_attn.v_proj": (32, 64), "self_attn.o_proj": (64, 64),
        "mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96),
    }  # fmt: skip
    shapes = {"model.embed_tokens": (272, 64), "model.norm": (64,), "lm_head": (272, 64)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    arrays = tiny.random_arrays({f"{name}.weight": shape for name, shape in shapes.items()})
    save_file({n: a.astype(np.float32) for n, a in arrays.items()}, folder / "model.safetensors")
    return folder
