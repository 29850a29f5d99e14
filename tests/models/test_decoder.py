import re
from pathlib import Path

import numpy as np
import pytest

import llmlab
from llmlab.layers.basic import Linear
from llmlab.layers.batch import Chunk, Hook
from tests import families, peers, tiny

IDS = np.random.default_rng(1).integers(0, 267, 48).tolist()


def new_cache(model):
    return model.decoder.new_cache(2048)


def test_logits_are_those_of_llama_cpp(model):
    assert (
        peers.normalised_error(peers.llama_logits(model.file.path, IDS), model.logits(IDS)) < 1e-9
    )


@pytest.mark.parametrize("size", [1, 5, 47])
def test_batches_of_any_size_agree(model, size):
    parts = [IDS[start : start + size] for start in range(0, len(IDS), size)]
    assert np.abs(families.logits_by_parts(model, parts) - model.logits(IDS)).max() < 1e-3


def test_sequences_in_one_batch_do_not_mix(model):
    started = new_cache(model)
    model.decoder.forward([Chunk(started, IDS[:7])])
    chunks = [Chunk(new_cache(model), IDS[20:]), Chunk(started, IDS[7:10])]
    first, second = map(model.decoder.logits, model.decoder.forward(chunks))
    assert np.abs(first - model.logits(IDS[20:])).max() < 1e-3
    assert np.abs(second - model.logits(IDS[:10])[7:]).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("embedding", (5, 64)),
        ("blk.1.q", (5, 4, 16)),
        ("blk.1.k", (5, 2, 16)),
        ("blk.1.v", (5, 2, 16)),
        ("blk.1.attention", (4, 5, 5)),
        ("blk.0.residual", (5, 64)),
    ],
)
def test_a_hook_sees_its_own_sequence_and_what_it_gives_is_used(model, name, shape):
    seen = []

    def run(hook):
        chunks = [
            Chunk(new_cache(model), IDS[9:12]),
            Chunk(new_cache(model), IDS[:5], {name: Hook(hook)}),
        ]
        return model.decoder.forward(chunks)

    plain, halved = run(lambda x: seen.append(x.shape) or x), run(lambda x: x / 2)
    assert seen == [shape]
    assert np.abs(model.decoder.logits(plain[1]) - model.logits(IDS[:5])).max() < 1e-3
    assert np.array_equal(plain[0], halved[0])
    assert np.abs(plain[1] - halved[1]).max() > 1e-2


def test_a_layer_prints_its_parts_under_their_tensors_names(model):
    text = repr(model.layers[1])
    assert text.startswith(
        "Block(\n  attention_norm: RMSNorm(blk.1.attn_norm: 64)\n  attention: Att"
    )
    assert "    k: Linear(blk.1.attn_k: 64 -> 32, F32)\n" in text
    assert "    memory: KVMemory(kv_heads=2, key_dim=16, value_dim=16)\n" in text
    assert model.layers[1].attention.q.name + ".weight" in model.file.tensors


def test_layers_can_be_called_by_hand_as_the_docs_show(tmp_path):
    model = llmlab.load(tiny.write_llama(tmp_path / "m.gguf", "Q8_0"))
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    names = {"model": model, "np": np}
    exec(re.search(r"```python\n(block, batch.*?)```", page, re.DOTALL)[1], names)
    block, inside = model.layers[0], model.activations("Hello there")
    assert np.allclose(names["x"], inside["blk.0.residual"], atol=1e-5)
    assert np.allclose(
        names["q"], block.attention_norm(inside["embedding"]) @ names["w"].T, atol=1e-5
    )
    names["w"] *= 0  # it is a copy
    assert np.array_equal(model.activations("Hello there")["blk.0.q"], inside["blk.0.q"])
    with pytest.raises(ValueError, match="read-only"):
        block.attention.q.weight.floats()[:] = 0


def test_a_context_shifts_when_only_some_layers_have_rope(tiny_path):
    model = llmlab.load(tiny_path, kernels="numpy")
    model.layers[0].attention.rope = None
    run = llmlab.Context(model, 8).complete([5], max_tokens=12, ignore_eos=True, context_shift=True)
    assert (run.length, len(run.shifts) > 0) == (12, True)


def test_on_numpy_kernels_every_linear_layer_is_called(model, monkeypatch):
    called, call = [], Linear.__call__
    monkeypatch.setattr(
        Linear, "__call__", lambda self, *a: called.append(self.name) or call(self, *a)
    )
    model.logits([1])
    matrices = {n for n, tensor in model.file.tensors.items() if len(tensor.shape) == 2}
    assert {f"{name}.weight" for name in called} == matrices - {"token_embd.weight"}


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
