"""Two more real models, and quantized files, against transformers."""

import pytest

import llmlab
from tests import peers, texts

pytestmark = pytest.mark.slow

GPT2, LARGER = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"


def assert_matches(model, record_property, source, **options):
    ids = model.tokenizer.encode(texts.PROSE)[:256]
    kl = peers.mean_kl(peers.transformers_logits(source, ids, **options), model.logits(ids))
    record_property("mean KL", float(kl))
    assert kl < 1e-4


def converted(repo, folder):
    peers.module("transformers")  # or there is no point in the download
    return llmlab.convert(f"hf:{repo}", folder / "f16.gguf")


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    yield (path := converted(GPT2, tmp_path_factory.mktemp("real")))
    path.unlink()


def test_gpt2_in_f16_matches_transformers(gpt2, record_property):
    assert_matches(llmlab.load(gpt2), record_property, GPT2)


@pytest.mark.thorough
def test_so_does_a_larger_llama(tmp_path, record_property):
    assert_matches(llmlab.load(path := converted(LARGER, tmp_path)), record_property, LARGER)
    path.unlink()


def assert_quantized_matches(source, type, folder, record_property):
    path = peers.llama_quantize_file(source, folder / "q.gguf", type)
    assert_matches(llmlab.load(path), record_property, folder, gguf_file=path.name)
    path.unlink()


@pytest.mark.parametrize("type", ["Q4_K_M", "Q8_0"])
@pytest.mark.thorough
def test_a_quantized_gpt2_matches_transformers_reading_it(gpt2, tmp_path, record_property, type):
    assert_quantized_matches(gpt2, type, tmp_path, record_property)


@pytest.mark.parametrize("type", ["Q4_K_M", "Q8_0"])
@pytest.mark.thorough
def test_so_does_a_quantized_llama(smol, tmp_path, record_property, type):
    assert_quantized_matches(smol.file.path, type, tmp_path, record_property)
