"""Opening a Hugging Face folder as it is."""

import io

import numpy as np
import pytest
import sentencepiece
from safetensors.numpy import load_file, save_file

import llmlab
from tests import checkpoints, peers, texts

pytestmark = pytest.mark.usefixtures("cache")
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write_llama(tmp_path / "hf")


def test_weights_are_converted_at_first_use_and_again_when_they_change(folder, cache, tmp_path):
    model = llmlab.load(folder)
    llmlab.explore(model).on_show()
    assert model.prompt(HELLO).ids
    assert not list(cache.glob("*/*.gguf"))
    converted = llmlab.load(llmlab.convert(folder, tmp_path / "a.gguf", "f32"))
    assert np.array_equal(model.logits([5, 6]), converted.logits([5, 6]))

    [first] = cache.glob("*/*.gguf")
    written = first.stat().st_mtime_ns
    llmlab.load(folder).logits([5])
    assert first.stat().st_mtime_ns == written

    weights = load_file(folder / "model.safetensors")
    save_file(
        weights | {"lm_head.weight": -weights["lm_head.weight"]}, folder / "model.safetensors"
    )
    assert np.array_equal(llmlab.load(folder).logits([5, 6]), -converted.logits([5, 6]))
    assert len(list(cache.glob("*/*.gguf"))) == 1


def test_any_architecture_opens_with_no_weights_at_all(folder):
    config = {"model_type": "novel", "text_config": checkpoints.CONFIG | {"head_dim": 128}}
    checkpoints.write_json(folder / "config.json", config)
    (folder / "model.safetensors").unlink()
    model = llmlab.load(folder)
    assert model.prompt(HELLO).text.startswith("<|im_start|>user")
    assert (model.stop_ids, model.kv_size(10).total) == ({0, 2}, 2 * 2 * 10 * 256 * 2)
    with pytest.raises(llmlab.LLMLabError, match="type 'novel'"):
        model.logits([1])


def test_an_unknown_split_opens_and_an_override_names_it(folder):
    checkpoints.write_tokenizer(folder, pre_tokenizer={"type": "Novel"})
    with pytest.raises(llmlab.LLMLabError, match="override"):
        llmlab.load(folder).tokenizer.encode("hello")
    model = llmlab.load(folder, overrides={"tokenizer.ggml.pre": "gpt-2"})
    assert model.logits(model.tokenizer.encode("hello")).shape == (1, 272)


@pytest.mark.slow
def test_a_real_repository_tokenizes_as_transformers_does():
    theirs = peers.module("transformers").AutoTokenizer.from_pretrained("openai-community/gpt2")
    ours = llmlab.load("hf:openai-community/gpt2").tokenizer
    for text in [texts.PROSE, *texts.mixed_strings(300, ["<|endoftext|>"])]:
        assert ours.encode(text) == theirs.encode(text), repr(text)


@pytest.fixture
def pieces(folder):
    """A SentencePiece model like Llama 2's, as the folder's only tokenizer."""
    data = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts.PROSE.splitlines()), model_writer=data, model_type="bpe",
        vocab_size=500, byte_fallback=True, normalization_rule_name="identity",
        remove_extra_whitespaces=False, minloglevel=2,
    )  # fmt: skip
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(data.getvalue())
    added = {"500": {"content": "<|im_end|>", "special": True}}
    settings = {"bos_token": "<s>", "eos_token": "</s>", "added_tokens_decoder": added}
    checkpoints.write_json(folder / "tokenizer_config.json", settings)
    return sentencepiece.SentencePieceProcessor(model_proto=data.getvalue())


def assert_as_sentencepiece(folder, pieces):
    model = llmlab.load(folder)
    for text in [texts.PROSE, *texts.mixed_strings(300)]:
        assert model.tokenizer.encode(text) == [1, *pieces.encode(text)], repr(text)
    assert model.stop_ids == {2, 500}


def test_a_sentencepiece_model_gives_its_own_ids(folder, pieces):
    assert_as_sentencepiece(folder, pieces)


@pytest.mark.slow
def test_the_tokenizer_json_that_transformers_makes_of_it_gives_transformers_ids(folder, pieces):
    original = peers.module("transformers").LlamaTokenizer.from_pretrained(
        folder, add_bos_token=True
    )
    original.save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    ours = llmlab.load(folder).tokenizer
    for text in [texts.PROSE, *texts.mixed_strings(300, ["<|im_end|>"])]:
        assert ours.encode(text) == original.encode(text), repr(text)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_no_output_replaces_a_file_of_the_checkpoint(folder, name):
    before = (folder / name).read_bytes()
    with pytest.raises(llmlab.LLMLabError, match="also the input"):
        llmlab.quantize_model(folder, folder / name, "Q4_0", overwrite=True)
    assert (folder / name).read_bytes() == before


@pytest.mark.parametrize(
    ("config", "mib"),
    [
        (
            {
                "num_hidden_layers": 32,
                "hidden_size": 4544,
                "num_attention_heads": 71,
                "multi_query": True,
                "num_kv_heads": 71,
            },
            16,
        ),
        (
            {
                "num_hidden_layers": 60,
                "hidden_size": 8192,
                "num_attention_heads": 128,
                "num_kv_heads": 8,
            },
            240,
        ),
        (
            {
                "num_layers": 48,
                "d_model": 2048,
                "num_heads": 2,
                "d_kv": 256,
                "full_attention_interval": 4,
            },
            48,
        ),
    ],
    ids=["falcon 7B", "falcon 40B", "hybrid"],
)
def test_the_cache_size_follows_each_way_of_writing_a_configuration(folder, config, mib):
    checkpoints.write_json(folder / "config.json", config)
    assert llmlab.load(folder).kv_size(2048).total == mib * 2**20


def test_the_template_is_kept_when_the_tokenizer_is_missing(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.warns(llmlab.LLMLabWarning, match="no tokenizer.json"):
        assert llmlab.load(folder).template.render(HELLO).text.startswith("<|im_start|>user")


def test_llama_cpp_runs_a_conversion_with_a_sentencepiece_vocabulary(folder, pieces, tmp_path):
    checkpoints.write_json(folder / "config.json", checkpoints.CONFIG | {"vocab_size": 544})
    weights = load_file(folder / "model.safetensors")
    taller = {n: np.vstack([a, -a]) for n, a in weights.items() if len(a) == 272}
    save_file(weights | taller, folder / "model.safetensors")
    model = llmlab.load(llmlab.convert(folder, tmp_path / "a.gguf", "f32"))
    ids = peers.LlamaVocabulary(model.file.path).encode(texts.PROSE[:200] + "<|im_end|>")
    assert ids == [1, *pieces.encode(texts.PROSE[:200]), 500]
    assert (
        peers.normalised_error(peers.llama_logits(model.file.path, ids), model.logits(ids)) < 1e-9
    )
