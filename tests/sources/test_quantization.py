from collections import Counter

import numpy as np
import pytest

import llmlab
from llmlab.conversion.mixes import MIXES, choose_types
from tests import peers, texts, tiny

LOSSY = [name for name in MIXES if name[0] == "Q" and name not in ("Q3_K", "Q4_K", "Q5_K")]


def types(file):
    return {name: tensor.type for name, tensor in file.tensors.items()}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for K-quants, except in its feed-forward network. It has 16 layers."""
    path = tmp_path_factory.mktemp("wide") / "f16.gguf"
    return tiny.write_llama(path, "F16", layers=16, width=256, heads=8, kv_heads=2)


@pytest.mark.slow
@pytest.mark.parametrize("mix", LOSSY)
def test_each_tensor_gets_the_type_that_llama_cpp_gives_it(tmp_path, wide, mix):
    theirs = llmlab.gguf.read(peers.llama_quantize_file(wide, tmp_path / "theirs.gguf", mix))
    ours = llmlab.gguf.read(llmlab.quantize_model(wide, tmp_path / "ours.gguf", mix.lower()))
    assert types(ours) == types(theirs)
    assert ours.metadata == theirs.metadata
    assert np.isfinite(peers.llama_logits(ours.path, [5, 6])).all()


def test_rows_that_do_not_divide_by_256_fall_back_as_in_llama_cpp(smol):
    chosen = choose_types(smol.file.tensors, smol.file.metadata, MIXES["Q4_K_M"])
    assert Counter(chosen.values()) == {"Q5_0": 166, "Q4_K": 16, "Q8_0": 15, "Q6_K": 14}


def test_llama_cpp_runs_our_q4_k_m_of_a_real_model_as_well_as_its_own(
    tmp_path, smol, record_property
):
    ids = smol.tokenizer.encode(texts.PROSE)[:256]
    ours = llmlab.quantize_model(smol.file.path, tmp_path / "ours.gguf", "Q4_K_M")
    theirs = peers.llama_quantize_file(smol.file.path, tmp_path / "theirs.gguf", "Q4_K_M")
    exact = smol.logits(ids)
    kls = [peers.mean_kl(exact, peers.llama_logits(path, ids)) for path in (ours, theirs)]
    record_property("mean KL", kls)
    assert kls[0] < 1.2 * kls[1]


def test_quantizing_twice_must_be_asked_for(tmp_path, tiny_path):
    once = llmlab.quantize_model(tiny_path, tmp_path / "once.gguf", "Q8_0")
    with pytest.raises(llmlab.LLMLabError, match="--allow-requantize"):
        llmlab.quantize_model(once, tmp_path / "twice.gguf", "Q4_0")
    twice = llmlab.quantize_model(once, tmp_path / "twice.gguf", "Q4_0", allow_requantize=True)
    assert llmlab.gguf.read(twice).tensors["blk.0.attn_q.weight"].type == "Q4_0"


def test_a_failure_harms_neither_the_input_nor_an_earlier_output(tmp_path):
    metadata, arrays = tiny.llama()
    source = tiny.write(tmp_path / "in.gguf", metadata, arrays)
    damaged = source.read_bytes()[:-4] + np.float32("nan").tobytes()
    source.write_bytes(damaged)
    (tmp_path / "out.gguf").write_text("earlier")
    with pytest.raises(llmlab.LLMLabError, match=r"blk.1.ffn_down.weight: Cannot store NaN"):
        llmlab.quantize_model(source, tmp_path / "out.gguf", "Q4_0", overwrite=True)
    with pytest.raises(llmlab.LLMLabError, match="also the input"):
        llmlab.quantize_model(source, source, "Q4_0")
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {
        "in.gguf": damaged,
        "out.gguf": b"earlier",
    }
