import numpy as np
import pytest

import llmlab
from llmlab.sources.locate import DEFAULT_REPO
from tests import families, peers, texts

IDS = np.random.default_rng(0).integers(0, 267, 600).tolist()  # two batches


def test_only_what_is_asked_for_is_kept(model):
    kept = model.activations(IDS[:5], layers=-1)
    assert {name: array.shape for name, array in kept.items()} == {
        "embedding": (5, 64), "blk.1.q": (5, 4, 16), "blk.1.k": (5, 2, 16), "blk.1.v": (5, 2, 16),
        "blk.1.attention": (4, 5, 5), "blk.1.residual": (5, 64), "blk.1.heads": (5, 4, 16),
        "blk.1.attn_out": (5, 64), "blk.1.ffn_out": (5, 64),
    }  # fmt: skip
    assert list(model.activations("hello", kinds="q")) == ["embedding", "blk.0.q", "blk.1.q"]
    with pytest.raises(KeyError, match=r"blk\.0\.q"):
        kept["blk.0.q"]


def test_across_batches_the_weights_are_those_of_the_kept_queries_and_keys(tmp_path):
    kept = llmlab.load(families.write("mixtral", tmp_path)).activations(IDS, layers=[1])
    scores = np.einsum("qhd,khd->hqk", kept["blk.1.q"], kept["blk.1.k"].repeat(2, axis=1)) / 4
    weights = np.exp(scores) * np.tri(len(IDS))
    assert np.allclose(kept["blk.1.attention"], weights / weights.sum(-1, keepdims=True), atol=1e-5)
    assert (np.count_nonzero(kept["blk.1.experts"], axis=1) == 2).all()
    assert np.allclose(kept["blk.1.experts"].sum(axis=1), 1)


def test_a_real_models_activations_are_those_of_transformers(smol):
    torch, ids = peers.module("torch"), smol.tokenizer.encode(texts.PROSE)[:24]
    theirs = peers.module("transformers").AutoModelForCausalLM.from_pretrained(
        DEFAULT_REPO, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        result = theirs(torch.tensor([ids]), output_attentions=True, output_hidden_states=True)
    ours = smol.activations(ids, layers=[0, 17])
    for layer in (0, 17):
        assert np.allclose(ours[f"blk.{layer}.attention"], result.attentions[layer][0], atol=1e-4)
        assert (
            peers.normalised_error(
                result.hidden_states[layer + 1][0].numpy(), ours[f"blk.{layer}.residual"]
            )
            < 1e-9
        )


@pytest.mark.parametrize("name", ["llama", "gemma2", "phi2"])
def test_the_lens_at_the_last_layer_is_the_models_prediction(tmp_path, name):
    model = llmlab.load(families.write(name, tmp_path))
    lens, logits = model.activations(IDS[:20]).logit_lens([3, -1]), model.logits(IDS[:20])
    for position in (3, -1):
        probabilities = np.exp(logits[position]) / np.exp(logits[position]).sum()
        guesses = lens[lens.layers[-1], position]
        assert [guess.token.id for guess in guesses] == np.argsort(-probabilities)[:5].tolist()
        assert guesses[0].probability == pytest.approx(probabilities.max(), abs=1e-4)
    assert lens[0, 3] != lens[lens.layers[-1], 3]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layers": 2}, "layers.*-2 to 1"),
        ({"layers": []}, "layers is empty"),
        ({"kinds": "atention"}, "mean attention"),
    ],
)
def test_a_wrong_choice_is_named(model, options, words):
    with pytest.raises(llmlab.LLMLabError, match=words):
        model.activations("hello", **options)


def test_more_than_memory_holds_is_refused_before_any_work(tiny_path, passes):
    model = llmlab.load(tiny_path, overrides={"llama.context_length": 10**6})
    with pytest.raises(llmlab.LLMLabError, match=r"GiB.*fewer layers"):
        model.activations([5] * 200_000)
    assert passes == []
