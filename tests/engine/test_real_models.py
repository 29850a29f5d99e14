"""Two more real models, and quantized files, against transformers."""

import pytest

import llmlab
from tests import peers, texts


def assert_matches(model, record_property, source, **options):
    ids = model.tokenizer.encode(texts.PROSE)[:256]
    kl = peers.mean_kl(peers.transformers_logits(source, ids, **options), model.logits(ids))
    record_property("mean KL", float(kl))
    assert kl < 1e-4


@pytest.fixture(
    scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"]
)
def converted(request, tmp_path_factory):
    peers.module("transformers")  # or there is no point in the download
    path = llmlab.convert(f"hf:{request.param}", tmp_path_factory.mktemp("real") / "f16.gguf")
    yield request.param, path
    path.unlink()


def test_the_f16_file_matches_transformers(converted, record_property):
    repo, path = converted
    assert_matches(llmlab.load(path), record_property, repo)


@pytest.mark.parametrize("type", ["Q4_K_M", "Q8_0"])
def test_a_quantized_file_matches_transformers_reading_it(
    converted, tmp_path, record_property, type
):
    path = peers.llama_quantize_file(converted[1], tmp_path / "q.gguf", type)
    assert_matches(llmlab.load(path), record_property, tmp_path, gguf_file=path.name)
    path.unlink()
