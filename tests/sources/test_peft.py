"""PEFT's adapters give PEFT's logits, here and, once converted, in llama.cpp."""

import json
import shutil

import numpy as np
import pytest

import llmlab
from llmlab import LLMLabError, LLMLabWarning
from llmlab.conversion.peft import _OTHER_NAMES
from llmlab.errors import gathering_warnings
from tests import adapters, checkpoints, peers
from tests.doctor.patients import finding
from tests.sources.test_conversion import IDS, converted
from tests.sources.test_families import saved

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.fixture
def base(tmp_path):
    return checkpoints.write_llama(tmp_path / "base")


def check(base, tune, theirs, in_llama_cpp=True):
    plain = converted(base)
    assert peers.mean_kl(theirs[:, :272], plain.logits(IDS)) > 1e-3  # or the adapter would not show
    assert peers.mean_kl(theirs, llmlab.load(plain.file.path, lora=tune).logits(IDS)) < 1e-9
    if in_llama_cpp:
        path = adapters.converted(tune)
        assert peers.mean_kl(theirs, llmlab.load(plain.file.path, lora=path).logits(IDS)) < 1e-9
        logits = peers.llama_logits(plain.file.path, IDS, lora_path=str(path))
        assert peers.mean_kl(theirs, logits) < 1e-6


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2, "1.mlp.up_proj": 7}, "alpha_pattern": {"^.*0.*_proj": 3}},
        {"use_rslora": True, "rank_pattern": {"k_proj": 9}, "alpha_pattern": {"k_proj": 1.5}},
        {"target_modules": ["embed_tokens", "lm_head", "k_proj"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=["plain", "rslora", "patterns", "both", "on embeddings", "saved embeddings"],
)
def test_each_of_pefts_settings(base, tmp_path, config):
    check(base, tmp_path / "tune", adapters.write_peft(base, tmp_path / "tune", IDS, **config))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5_text", "all-linear"),
        ("qwen3_next", [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]),
        ("granitemoehybrid dense", [*ATTENTION, "input_linear", "output_linear", "in_proj"]),
        ("lfm2", "all-linear"),
        ("glm4", "all-linear"),
        ("gpt_oss", ATTENTION),
        ("smollm3", ATTENTION),
    ],
)
def test_other_families(tmp_path, family, targets):
    base, tune = saved(tmp_path / "base", family), tmp_path / "tune"
    check(base, tune, adapters.write_peft(base, tune, IDS, target_modules=targets))


def test_the_names_for_families_with_no_converter_are_llama_cpps():
    gguf = peers.module("gguf")
    theirs = {}
    for family in (gguf.MODEL_ARCH.PHI2, gguf.MODEL_ARCH.PHI3, gguf.MODEL_ARCH.GEMMA2):
        theirs |= gguf.get_tensor_name_map(family, 1).mapping
    for old, new in _OTHER_NAMES.items():
        assert "." not in old or theirs[f"model.layers.0.{old}"][1] == f"blk.0.{new}"


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_a_tied_base_runs_here_and_is_not_converted(tmp_path, config):
    base, tune = (
        checkpoints.write_llama(tmp_path / "base", tie_word_embeddings=True),
        tmp_path / "t",
    )
    torch = peers.module("safetensors.torch")
    weights = torch.load_file(base / "model.safetensors")
    torch.save_file(
        {n: w for n, w in weights.items() if "lm_head" not in n}, base / "model.safetensors"
    )
    check(base, tune, adapters.write_peft(base, tune, IDS, **config), in_llama_cpp=False)
    with pytest.raises(LLMLabError, match=r"one tensor.*merge_and_unload"):
        adapters.converted(tune)
    assert finding("adapter-mismatch", llmlab.load(converted(base).file.path, lora=tune))


def test_new_tokens_and_a_template_come_with_the_folder(base, tmp_path):
    tune, ids = tmp_path / "tune", [*IDS, 272, 273, 5]
    saving = {"modules_to_save": ["embed_tokens", "lm_head"]}
    theirs = adapters.write_peft(base, tune, ids, new_tokens=2, **saving)
    added = {"272": {"content": "<|done|>", "special": True}}
    settings = {"added_tokens_decoder": added, "eos_token": "<|done|>"}
    checkpoints.write_json(tune / "tokenizer_config.json", settings)
    (tune / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<|done|>{% endfor %}"
    )
    model = llmlab.load(tune)  # which finds its base
    assert peers.mean_kl(theirs, model.logits(ids)) < 1e-9
    assert model.prompt([{"role": "user", "content": "hello"}]).ids[-1] == 272 in model.stop_ids
    found = [f.message for f in llmlab.diagnose(model).findings if f.code == "adapter-mismatch"]
    assert [
        word in text for word, text in zip(["adds tokens", "template", "EOS"], found, strict=True)
    ] == [True] * 3
    with pytest.raises(LLMLabError, match="adds tokens"):
        adapters.converted(tune)
    with pytest.raises(LLMLabError, match="embeddings of its own"):
        model.with_lora_scales([0])


def test_new_tokens_whose_embeddings_were_not_saved_are_named(base, tmp_path):
    adapters.write_peft(base, tune := tmp_path / "tune", IDS)
    checkpoints.write_json(tune / "added_tokens.json", {"<|done|>": 270})
    with pytest.warns(LLMLabWarning, match=r"new tokens.*<\|done"):
        model = llmlab.load(base, lora=tune)
    assert finding("adapter-mismatch", model).severity == "error"


def test_what_is_not_supported_is_refused_by_name(base, tmp_path):
    adapters.write_peft(base, tune := tmp_path / "tune", IDS)
    config = json.loads((path := tune / "adapter_config.json").read_text())
    for setting in (
        {"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa_niter_4"},
        {"layer_replication": [[0, 1]]}, {"alora_invocation_tokens": [1]}, {"alpha_pattern": {"(": 1}},
        {"trainable_token_indices": [1]}, {"lora_alpha": "8"},
    ):  # fmt: skip
        checkpoints.write_json(path, config | setting)
        with pytest.raises(LLMLabError, match=next(iter(setting))):
            llmlab.load(base, lora=tune)
    adapters.write_peft(base, tune, IDS, modules_to_save=["norm"])
    with pytest.raises(LLMLabError, match=r"whole .*norm"):
        llmlab.load(base, lora=tune)
    (tune / "adapter_model.safetensors").rename(tune / "adapter_model.bin")
    with pytest.raises(LLMLabError, match="pickles"):
        llmlab.load(base, lora=tune)


def test_a_base_that_has_moved_is_asked_for(base, tmp_path, command):
    theirs = adapters.write_peft(base, tune := tmp_path / "tune", IDS)
    path = converted(base).file.path
    shutil.rmtree(base)
    with pytest.raises(LLMLabError, match="--base"):
        adapters.converted(tune)
    assert command("convert", tune, "-o", tmp_path / "a.gguf", "--base", path)[0] == 0
    assert peers.mean_kl(theirs, llmlab.load(path, lora=tmp_path / "a.gguf").logits(IDS)) < 1e-5


def test_the_default_model_under_an_adapter(smol, tmp_path, record_property):
    ids, tune = (
        smol.tokenizer.encode("The rain in Spain stays mainly in the plain."),
        tmp_path / "t",
    )
    config = {"target_modules": ATTENTION, "lora_alpha": 2}
    theirs = adapters.write_peft("HuggingFaceTB/SmolLM2-135M-Instruct", tune, ids, **config)
    with gathering_warnings():
        ours = llmlab.load(lora=tune).logits(ids)
    record_property("mean KL", kl := peers.mean_kl(theirs, ours))
    assert kl < 1e-6 < 1e-3 < peers.mean_kl(theirs, smol.logits(ids))
    assert np.isfinite(ours).all()


def test_a_lora_on_the_output_is_not_taken_for_saved_embeddings(base, tmp_path):
    adapters.write_peft(base, folder := tmp_path / "a", IDS, target_modules=["lm_head", "q_proj"])
    rounded = llmlab.convert(base, tmp_path / "q.gguf", "q8_0")
    plain = llmlab.load(rounded, lora=folder).with_lora_scales([0])
    assert (plain.logits(IDS) == llmlab.load(rounded).logits(IDS)).all()
    tensors = llmlab.gguf.read(adapters.converted(folder, base=rounded)).tensors
    assert len(tensors["output.weight.lora_a"].dequantize()) == 4
