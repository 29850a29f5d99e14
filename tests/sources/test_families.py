"""A tiny random checkpoint of each newer family converts, and gives transformers' logits."""

import json

import numpy as np
import pytest

import llmlab
from tests import checkpoints, peers, tiny
from tests.sources.test_conversion import IDS, YARN, converted

pytestmark = pytest.mark.slow

DELTA = {
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "head_dim": 32,
    "rms_norm_eps": 1e-6,  # as in the real models. For the keys' length, transformers uses no other
}  # fmt: skip
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED = DELTA | EXPERTS | {"shared_expert_intermediate_size": 48}
GEMMA4 = {
    "head_dim": 16, "global_head_dim": 32, "sliding_window": 7, "vocab_size_per_layer_input": 272,
    "layer_types": ["sliding_attention", "full_attention"] * 2, "tie_word_embeddings": True,
}  # fmt: skip
GRANITE = {
    "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1,
    "logits_scaling": 2.5,
}  # fmt: skip
HYBRID = GRANITE | {"mamba_n_heads": 8, "mamba_d_state": 16, "shared_intermediate_size": 48}
HYBRID |= {"layer_types": ["mamba", "attention"] * 2}
MISTRAL3_ROPE = YARN | {"original_max_position_embeddings": 24, "llama_4_scaling_beta": 0.3}
MISTRAL3_ROPE |= {"beta_fast": 2.0, "beta_slow": 0.1, "mscale": 1.0, "mscale_all_dim": 0.7}
CONFIGS = {
    "mixtral": {},
    "stablelm": {"use_qkv_bias": True},
    "gemma3_text": {
        "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 7, "num_hidden_layers": 6,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": SHARED,
    "qwen3_next": SHARED,
    "gemma4_text": GEMMA4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
    | {"use_double_wide_mlp": True},
    "gemma4_text experts": GEMMA4 | {
        "hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 8, "top_k_experts": 3,
        "moe_intermediate_size": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
        "final_logit_softcapping": 3.0,
    },
    "gpt_oss": {"num_local_experts": 8, "head_dim": 32, "sliding_window": 7, "rope_parameters": YARN},
    "gpt_oss unrounded": {"num_local_experts": 8, "head_dim": 32, "sliding_window": 7},
    "lfm2": {"full_attn_idxs": [1], "tie_word_embeddings": True},
    "lfm2_moe": EXPERTS | {"layer_types": ["conv", "full_attention"] * 2},
    "granite": GRANITE,
    "granitemoe": GRANITE,
    "granitemoeshared": GRANITE | {"shared_intermediate_size": 48},
    "granitemoehybrid": HYBRID,
    "granitemoehybrid dense": HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "nemotron_h": {
        "hybrid_override_pattern": "M-*M", "mamba_num_heads": 8, "mamba_head_dim": 16,
        "ssm_state_size": 16, "n_groups": 2, "head_dim": 16,
    },
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1},
    "smollm3": {},
    "ministral3": {"head_dim": 16, "rope_parameters": MISTRAL3_ROPE, "max_position_embeddings": 96},
    "glm4": {"head_dim": 16},
    "glm4_moe": {
        "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "use_qk_norm": True,
        "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "attention_bias": True,
    },
    "olmo2": {},
    "olmo3": {"sliding_window": 7},
}  # fmt: skip


def saved(folder, name, **options):
    torch, transformers = peers.module("torch"), peers.module("transformers")
    torch.manual_seed(0)
    own = {
        "model_type": name.split()[0],
        "num_hidden_layers": 4,
        "pad_token_id": 0,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(**checkpoints.CONFIG | own | CONFIGS[name])
    original = transformers.AutoModelForCausalLM.from_config(config)
    for part, array in original.state_dict().items():  # buffers too, such as the experts' biases
        array += (0.05 if "gemma4" in name and "q_proj" not in part else 0.15) * torch.randn_like(
            array
        )
    original.to(torch.bfloat16).save_pretrained(folder, **options)
    checkpoints.write_tokenizer(folder)
    return folder


@pytest.mark.parametrize("name", CONFIGS)
def test_it_gives_transformers_logits_here_and_in_llama_cpp(tmp_path, name, record_property):
    folder = saved(tmp_path / "hf", name)
    model, theirs = converted(folder), peers.transformers_logits(folder, IDS)
    error = peers.normalised_error(theirs, model.logits(IDS))
    record_property("normalised error", float(error))
    assert error < 1e-9
    assert peers.normalised_error(theirs, llmlab.load(folder).logits(IDS)) < 1e-9
    if name != "gpt_oss unrounded":  # llama.cpp always rounds YaRN's range
        limit = 1e-5 if "gemma" in name else 1e-9  # llama.cpp's GELU is a float16 table
        assert peers.normalised_error(theirs, peers.llama_logits(model.file.path, IDS)) < limit
    small = converted(folder, "q8_0")
    assert np.isfinite(peers.llama_logits(small.file.path, IDS)).all()
    # On that file llama.cpp rounds activations too, which flips random experts. So compare it decoded.
    arrays = {name: tensor.dequantize() for name, tensor in small.file.tensors.items()}
    decoded = tiny.write(tmp_path / "decoded.gguf", dict(small.file.stored), arrays)
    if name != "gpt_oss unrounded":
        assert peers.normalised_error(small.logits(IDS), peers.llama_logits(decoded, IDS)) < limit


def test_the_text_model_is_taken_out_of_one_that_sees(tmp_path):
    from safetensors.torch import load_file, save_file

    folder = saved(tmp_path / "hf", "qwen3_5_moe_text", save_original_format=False)
    plain, weights = converted(folder).logits(IDS), load_file(folder / "model.safetensors")
    weights = {name.replace("model.", "model.language_model."): w for name, w in weights.items()}
    extra = {
        name: weights["lm_head.weight"].clone()
        for name in ("model.visual.a.weight", "mtp.fc.weight")
    }
    save_file(weights | extra, folder / "model.safetensors")
    text_config = json.loads((folder / "config.json").read_text())
    checkpoints.write_json(
        folder / "config.json", {"model_type": "qwen3_5_moe", "text_config": text_config}
    )
    with pytest.warns(llmlab.LLMLabWarning, match="Left out: mtp, visual"):
        assert (converted(folder).logits(IDS) == plain).all()


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}),
        ("gpt_oss", {"swiglu_limit": 5.0}),
        ("olmo3", {"layer_types": ["full_attention"] * 4}),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}),
        ("mamba2", {"time_step_limit": [0.0, 1.0]}),
        ("qwen3_next", {"norm_topk_prob": False}),
    ],
)
def test_a_setting_that_gguf_cannot_hold_is_refused(tmp_path, name, setting):
    path = saved(tmp_path / "hf", name) / "config.json"
    checkpoints.write_json(path, json.loads(path.read_text()) | setting)
    with pytest.raises(llmlab.LLMLabError, match=next(iter(setting))):
        converted(path.parent)
