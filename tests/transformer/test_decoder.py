import numpy as np
import pytest

import llmlab
from llmlab.cache.kv import KVCache
from llmlab.transformer.batch import Feed
from tests import peers, tiny

IDS = np.random.default_rng(1).integers(0, 267, 48).tolist()


def new_cache(model):
    return KVCache(model.decoder.config.cache_shape, limit=2048)


def test_logits_are_those_of_llama_cpp(model):
    assert (
        peers.normalised_error(peers.llama_logits(model.file.path, IDS), model.logits(IDS)) < 1e-9
    )


@pytest.mark.parametrize("size", [1, 5, 47])
def test_batches_of_any_size_agree(model, size):
    cache = new_cache(model)
    parts = [IDS[start : start + size] for start in range(0, len(IDS), size)]
    logits = [model.decoder.forward([Feed(cache, part, len(part))])[0] for part in parts]
    assert np.abs(np.concatenate(logits) - model.logits(IDS)).max() < 1e-3


def test_sequences_in_one_batch_do_not_mix(model):
    started = new_cache(model)
    model.decoder.forward([Feed(started, IDS[:7], 0)])
    feeds = [Feed(new_cache(model), IDS[20:], 2), Feed(started, IDS[7:10])]
    first, second = model.decoder.forward(feeds)
    assert np.abs(first - model.logits(IDS[20:])[-2:]).max() < 1e-3
    assert np.abs(second - model.logits(IDS[:10])[-1:]).max() < 1e-3


def test_the_tap_is_shown_each_activation(model):
    seen = {}
    model.decoder.forward(
        [Feed(new_cache(model), IDS[:5])], tap=seen.__setitem__, shows_attention=[1]
    )
    shapes = [seen[f"blk.1.{name}"].shape for name in ("q", "k", "attention", "residual")]
    assert shapes == [(5, 4, 16), (5, 2, 16), (4, 5, 5), (5, 64)]


@pytest.mark.parametrize("type", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_a_stored_type_runs_as_its_decoded_weights_do(tmp_path, type):
    stored = llmlab.load(tiny.write_llama(tmp_path / "a.gguf", type))
    arrays = {name: tensor.dequantize() for name, tensor in stored.file.tensors.items()}
    decoded = llmlab.load(tiny.write(tmp_path / "b.gguf", stored.file.stored, arrays))
    assert stored.file.tensors["output.weight"].type == type
    assert stored.logits(IDS).dtype == np.float32
    assert np.array_equal(stored.logits(IDS), decoded.logits(IDS))


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({}, {"blk.0.extra.weight": np.ones(4)}, "no use for: blk.0.extra.weight"),
        ({}, {"blk.0.attn_k.weight": np.ones((64, 64))}, r"attn_k.weight has shape \(64, 64\)"),
        ({"llama.block_count": "two"}, {}, "llama.block_count should be a whole number"),
        ({"llama.attention.head_count": 0}, {}, "head_count should be above 0"),
        ({"llama.rope.scaling.type": "novel"}, {}, "'novel'"),
    ],
)
def test_a_model_that_cannot_run_opens_and_then_says_why(tmp_path, keys, tensors, words):
    metadata, arrays = tiny.llama()
    arrays = {name: array for name, array in (arrays | tensors).items() if array is not None}
    model = llmlab.load(tiny.write(tmp_path / "a.gguf", metadata | keys, arrays))
    prompt = model.prompt([{"role": "user", "content": "hello"}])
    with pytest.raises(llmlab.LLMLabError, match=words):
        model.logits(prompt.ids)
