import numpy as np
import pytest

import llmlab
from llmlab.conversion.tokens import pretokenizer_name
from tests import checkpoints, peers

IDS = np.random.default_rng(2).integers(0, 267, 60).tolist()
LLAMA3_ROPE = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64, "rope_theta": 500.0,
}  # fmt: skip
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "rope_theta": 1e4,
}


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write_llama(tmp_path / "my model")


def converted(folder, outtype="f32"):
    return llmlab.load(llmlab.convert(folder, folder.parent / "out.gguf", outtype, overwrite=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
        {"rope_parameters": LLAMA3_ROPE},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0}},
        {"model_type": "mistral"},
        {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 8},
        {"model_type": "qwen2", "rope_parameters": YARN},
        {"model_type": "qwen3", "head_dim": 32},
        {"model_type": "gpt2", "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 2},
    ],
    ids=[
        "plain",
        "tied",
        "biases",
        "llama3",
        "linear",
        "mistral",
        "qwen2",
        "yarn",
        "qwen3",
        "gpt2",
    ],
)
def test_what_transformers_saves_in_shards_gives_its_logits_here_and_in_llama_cpp(
    tmp_path, changes
):
    torch, transformers = peers.module("torch"), peers.module("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**checkpoints.CONFIG | changes)
    original = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in original.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    original.to(torch.bfloat16).save_pretrained(tmp_path / "hf", max_shard_size="50KB")
    checkpoints.write_tokenizer(tmp_path / "hf")

    model, theirs = converted(tmp_path / "hf"), peers.transformers_logits(tmp_path / "hf", IDS)
    assert peers.normalised_error(theirs, model.logits(IDS)) < 1e-9
    limit = 1e-5 if config.model_type == "gpt2" else 1e-9  # llama.cpp's GELU is a float16 table
    assert peers.normalised_error(theirs, peers.llama_logits(model.file.path, IDS)) < limit


@pytest.mark.parametrize(("outtype", "error"), [("f16", 1e-5), ("bf16", 1e-3), ("q8_0", 1e-2)])
def test_llama_cpp_runs_each_outtype(folder, outtype, error):
    exact = converted(folder).logits(IDS)
    file = converted(folder, outtype).file
    assert {tensor.type for tensor in file.tensors.values()} == {"F32", outtype.upper()}
    assert peers.normalised_error(exact, peers.llama_logits(file.path, IDS)) < error


def test_the_tokenizer_and_the_template_come_along(folder):
    (folder / "chat_template.jinja").write_text("{{ eos_token }}{{ messages[0].content }}")
    model = converted(folder)
    prompt = model.prompt([{"role": "user", "content": "hello"}])
    assert [token.text for token in prompt.tokens] == ["<|im_end|>", "hello"]
    assert (model.name, len(model.tokenizer)) == ("my model", 272)


def test_bos_is_added_if_the_post_processor_adds_it(folder):
    single = [{"SpecialToken": {"id": "<|endoftext|>"}}, {"Sequence": {"id": "A"}}]
    steps = [checkpoints.BYTE_LEVEL, {"type": "TemplateProcessing", "single": single}]
    checkpoints.write_tokenizer(folder, post_processor={"type": "Sequence", "processors": steps})
    assert converted(folder).tokenizer.encode("") == [0]


@pytest.mark.parametrize(
    ("digits", "ignore_merges", "name"),
    [
        ("{1,3}", True, "llama-bpe"),
        ("{1,3}", False, "smaug-bpe"),
        ("", False, "qwen2"),
        ("{2}", False, None),
    ],
)
def test_a_pretokenizer_is_named_by_what_it_does(digits, ignore_merges, name):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    steps = [split, checkpoints.BYTE_LEVEL | {"use_regex": False}]
    tokenizer = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    assert pretokenizer_name(tokenizer | {"model": {"ignore_merges": ignore_merges}}) == name


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{,}", "not valid JSON"),
        ("config.json", '{"model_type": "t5"}', "type 't5'"),
        ("config.json", '{"model_type": "llama"}', "lack the key"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", '{"model": {"vocab": [["a", 0]]}}', "no GGUF name for"),
        ("model.safetensors", None, "does not open PyTorch pickles"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_bad_folder_is_refused_and_nothing_is_written(folder, name, content, words):
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    with pytest.raises(llmlab.LLMLabError, match=words):
        converted(folder)
    assert list(folder.parent.iterdir()) == [folder]


def test_the_checkpoint_is_never_overwritten(folder):
    with pytest.raises(llmlab.LLMLabError, match="also the input"):
        llmlab.convert(folder, folder / "model.safetensors", overwrite=True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"head_dim": 24}, r"attn_q.weight has shape \(64, 64\).*calls for \(96, 64\)"),
        ({"num_hidden_layers": 3}, "lacks the tensor blk.2"),
        ({"num_hidden_layers": 1}, "no use for: blk.1"),
    ],
)
def test_weights_that_do_not_fit_the_configuration_are_refused(tmp_path, changes, words):
    with pytest.raises(llmlab.LLMLabError, match=words):
        converted(checkpoints.write_llama(tmp_path / "hf", **changes))


def test_a_sliding_window_shortens_the_context(tmp_path):
    with pytest.warns(llmlab.LLMLabWarning, match="last 8 tokens"):
        model = converted(checkpoints.write_llama(tmp_path / "hf", sliding_window=8))
    assert model.trained_length == 8


def test_a_tokenizer_that_rewrites_text_is_refused(folder):
    checkpoints.write_tokenizer(folder, normalizer={"type": "Lowercase"})
    with pytest.raises(llmlab.LLMLabError, match="rewrites text"):
        converted(folder)
