import numpy as np
import pytest

import llmlab
from llmlab.kernels.numpy import rope
from llmlab.models import FAMILIES
from tests import families, peers, tiny

IDS = (
    np.random.default_rng(1).integers(0, 267, 80).tolist()
)  # longer than a window, or a block of queries


@pytest.fixture(params=families.VARIANTS)
def variant(request, tmp_path):
    return llmlab.load(families.write(request.param, tmp_path))


def test_every_family_has_a_variant():
    assert {variant["architecture"] for variant in families.VARIANTS.values()} == set(FAMILIES)


@pytest.mark.slow
def test_logits_are_those_of_llama_cpp(variant, record_property):
    logits = variant.logits(IDS)
    error = peers.normalised_error(peers.llama_logits(variant.file.path, IDS), logits)
    record_property("normalised error", float(error))
    assert error < 1e-5
    assert logits.dtype == np.float32


@pytest.mark.slow
def test_token_by_token_in_batches_and_all_at_once_agree(variant):
    whole = variant.logits(IDS)
    logits = families.logits_by_parts(variant, np.split(IDS, [1, 2, 3, 8, 9, 10, 76, 77]))
    assert np.abs(logits - whole).max() < 1e-3


@pytest.mark.slow
def test_it_prints_briefly(variant):
    assert 10 < len(repr(variant.decoder).splitlines()) < 70


@pytest.mark.slow
def test_the_cache_is_the_size_that_the_header_promises(variant):
    for n_ctx in (100, 2000):
        assert variant.decoder.new_cache(n_ctx).nbytes(n_ctx) == variant.kv_size(n_ctx, "F32").total


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma2", "gemma3", "phi2", "phi3", "stablelm"])
def test_the_other_rope_layout_would_fail_the_comparison(tmp_path, name):
    model = llmlab.load(families.write(name, tmp_path))
    right = model.logits(IDS)
    [other] = {rope.rotate_halves, rope.rotate_neighbours} - {model.decoder.rope.rotate}
    for block in model.layers:
        block.attention.rope.rotate = other
    assert peers.normalised_error(right, model.logits(IDS)) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma2", "attention.sliding_window", families.WINDOW + 1),
        ("gemma3", "attention.sliding_window", families.WINDOW - 1),
        ("gemma2", "attn_logit_softcapping", 50.0),
        ("llama yarn", "rope.scaling.original_context_length", 64),
        ("phi3 long factors", "rope.scaling.original_context_length", 1024),
        ("deepseek v3", "rope.scaling.yarn_log_multiplier", 0.1),
        ("deepseek v3", "expert_group_used_count", 4),
    ],
)
def test_so_would_a_slightly_wrong_mask_cap_scale_or_routing(tmp_path, name, key, value):
    model = llmlab.load(families.write(name, tmp_path))
    wrong = llmlab.load(
        model.file.path, overrides={f"{model.file.metadata['general.architecture']}.{key}": value}
    )
    assert peers.normalised_error(model.logits(IDS), wrong.logits(IDS)) > 1e-3


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen3", "blk.1.attn_k_norm.weight"),
        ("gemma2", "blk.0.post_ffw_norm.weight"),
        ("gpt2", "blk.1.ffn_up.bias"),
        ("gpt2", "position_embd.weight"),
        ("phi2", "output.bias"),
        ("mixtral", "blk.0.ffn_gate_inp.weight"),
        ("deepseek v3", "blk.2.ffn_up_shexp.weight"),
        ("phi3 long factors", "rope_factors_long.weight"),
    ],
)
def test_a_missing_tensor_is_named_and_the_model_does_not_run_without_it(tmp_path, name, tensor):
    metadata, arrays = families.build(name)
    del arrays[tensor]
    with pytest.raises(llmlab.LLMLabError, match=f"lacks the tensor {tensor}"):
        llmlab.load(tiny.write(tmp_path / "a.gguf", metadata, arrays)).logits([1])


def test_one_family_does_not_run_as_another(tmp_path):
    metadata, arrays = families.build("qwen3")
    metadata = {key.replace("qwen3", "qwen2"): value for key, value in metadata.items()}
    path = tiny.write(tmp_path / "a.gguf", metadata | {"general.architecture": "qwen2"}, arrays)
    with pytest.raises(llmlab.LLMLabError, match=r"no use for: blk\.0\.attn_q_norm"):
        llmlab.load(path).logits([1])


def test_a_layer_for_guessing_further_tokens_is_left_out(tmp_path):
    metadata, arrays = families.build("deepseek v3")
    plain = llmlab.load(tiny.write(tmp_path / "a.gguf", metadata, arrays))
    arrays |= {
        name.replace("blk.2", "blk.3"): array for name, array in arrays.items() if "blk.2" in name
    }
    arrays |= tiny.random_arrays(
        {
            "blk.3.nextn.eh_proj.weight": (64, 128),
            "blk.3.nextn.enorm.weight": (64,),
            "blk.3.nextn.hnorm.weight": (64,),
        }
    )
    metadata |= {"deepseek2.block_count": 4, "deepseek2.nextn_predict_layers": 1}
    path = tiny.write(tmp_path / "b.gguf", metadata, arrays)
    assert np.array_equal(llmlab.load(path).logits(IDS), plain.logits(IDS))
    assert peers.normalised_error(peers.llama_logits(path, IDS), plain.logits(IDS)) < 1e-5


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("attention.causal", False, "later ones"),
        ("attention.temperature_scale", 0.1, "temperature"),
        ("rope.scaling.type", "linear", "YaRN only"),
    ],
)
def test_a_setting_that_would_give_other_logits_is_refused(tmp_path, key, value, words):
    with pytest.raises(llmlab.LLMLabError, match=words):
        llmlab.load(
            families.write("deepseek v3", tmp_path), overrides={f"deepseek2.{key}": value}
        ).logits([1])


def test_with_its_n_ctx_the_lens_explains_a_run_that_used_the_long_factors(tmp_path):
    model = llmlab.load(families.write("phi3 long factors", tmp_path))
    [step] = llmlab.Context(model, n_ctx=100).complete(IDS[:9], max_tokens=1, temperature=0).steps
    guess = model.activations(IDS[:9], n_ctx=100).logit_lens()[-1, -1][0]
    assert guess == (step.token, pytest.approx(step.probability, abs=1e-4))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen35", "attention.clamp_kqv", 8.0),
        ("lfm2moe", "expert_weights_scale", 2.0),
        ("smollm3", "residual_scale", 0.2),
        ("gpt-oss", "swiglu_clamp_exp", [0.0, 5.0, 0.0]),
        ("smollm3", "attention.shared_kv_layers", 1),
    ],
)
def test_a_key_that_no_layer_reads_is_refused_by_name(tmp_path, name, key, value):
    metadata, arrays = families.build(name)
    path = tiny.write(tmp_path / "a.gguf", metadata | {f"{name}.{key}": value}, arrays)
    with pytest.raises(llmlab.LLMLabError, match=key):
        llmlab.load(path).logits([1])


def test_gpt_oss_runs_its_experts_from_mxfp4(tmp_path):
    metadata, arrays = families.build("gpt-oss")
    format, tensors = llmlab.quant.table.find_format("MXFP4"), []
    for name, array in arrays.items():
        tensor = llmlab.gguf.Tensor.from_array(name, array, "F32")
        if name.endswith("_exps.weight"):
            blocks = peers.llama_quantize(array.reshape(-1, array.shape[-1]).astype("f4"), format)
            arrays[name] = peers.llama_dequantize(blocks, format).reshape(array.shape)
            tensor = llmlab.gguf.Tensor(name, format.id, array.shape, blocks.size, blocks.ravel)
        tensors.append(tensor)
    llmlab.gguf.write(tmp_path / "a.gguf", metadata, tensors)
    expected = peers.llama_logits(tiny.write(tmp_path / "b.gguf", metadata, arrays), IDS)
    for kernels in ("numpy", "numba"):
        logits = llmlab.load(tmp_path / "a.gguf", kernels=kernels).logits(IDS)
        assert peers.normalised_error(expected, logits) < 1e-5
