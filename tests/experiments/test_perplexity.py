import re
import subprocess

import numpy as np
import pytest

import llmlab
from tests import peers, texts, tiny


def llama_perplexity(path, text, n_ctx, tmp_path):
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    command = [
        peers.program("llama-perplexity"),
        "-m",
        path,
        "-f",
        tmp_path / "text.txt",
        "-c",
        str(n_ctx),
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    return map(
        float, re.search(r"PPL = ([\d.]+) \+/- ([\d.]+)", done.stdout + done.stderr).groups()
    )


def test_the_default_model_agrees_with_llama_perplexity(smol, tmp_path, record_property):
    value, uncertainty = llama_perplexity(smol.file.path, texts.PROSE, 64, tmp_path)
    ours = llmlab.perplexity(smol, texts.PROSE, n_ctx=64)
    record_property("perplexity", (ours.value, value))
    assert (ours.value, ours.uncertainty) == pytest.approx((value, uncertainty), rel=0.005)


@pytest.mark.slow
def test_so_does_a_model_that_adds_bos_with_chunks_longer_than_a_batch(model, tmp_path):
    path = model.file.with_metadata({"tokenizer.ggml.add_bos_token": True}).save(
        tmp_path / "m.gguf"
    )
    text = texts.PROSE * 3 + "<|im_end|>" + texts.PROSE
    value, _ = llama_perplexity(path, text, 1280, tmp_path)
    assert llmlab.perplexity(llmlab.load(path), text, n_ctx=1280).value == pytest.approx(
        value, rel=0.005
    )


def test_a_model_that_knows_nothing_is_choosing_among_all_tokens(tmp_path):
    metadata, arrays = tiny.llama()
    blank = llmlab.load(
        tiny.write(tmp_path / "m.gguf", metadata, arrays | {"output.weight": np.zeros((267, 64))})
    )
    result = llmlab.perplexity(blank, "a" * 100, n_ctx=16, chunks=5)
    assert (result.value, result.scored, result.chunks) == (pytest.approx(267), 5 * 7, 5)


def test_a_text_shorter_than_a_chunk_gives_both_sizes(model):
    with pytest.raises(llmlab.LLMLabError, match="has 3 tokens, and one chunk takes 512"):
        llmlab.perplexity(model, "abc")


@pytest.mark.slow
@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_comparison_is_what_the_two_sets_of_logits_give(tiny_path, tmp_path, adds_bos):
    paths = (tiny_path, llmlab.quantize_model(tiny_path, tmp_path / "q.gguf", "Q4_0"))
    models = [
        llmlab.load(path, overrides={"tokenizer.ggml.add_bos_token": adds_bos}) for path in paths
    ]
    ids, both = (
        models[0].tokenizer.encode(texts.PROSE),
        llmlab.compare(*models, texts.PROSE, n_ctx=100),
    )
    assert [both.first.id, *(place.token.id for place in both.places)] == ids

    size = 100 - adds_bos
    chunks = [
        [0] * (adds_bos and at > 0) + ids[:-1][at : at + size]
        for at in range(0, len(ids) - 1, size)
    ]
    a, b = (
        np.concatenate(
            [model.logits(chunk)[adds_bos and n > 0 :] for n, chunk in enumerate(chunks)]
        )
        for model in models
    )
    assert both.mean_kl == pytest.approx(peers.mean_kl(a, b), rel=1e-4)
    assert 0 < both.agreement == (a.argmax(-1) == b.argmax(-1)).mean() < 1
    surprises = np.log(np.exp(b).sum(-1)) - b[np.arange(len(b)), ids[1:]]
    assert both.perplexities[1] == pytest.approx(np.exp(surprises.mean()), rel=1e-4)


def test_models_with_different_vocabularies_are_not_compared(model, smol):
    with pytest.raises(llmlab.LLMLabError, match="different vocabularies"):
        llmlab.compare(model, smol, "hello world")
