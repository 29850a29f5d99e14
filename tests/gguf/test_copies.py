"""Split models, and copies with the same or other metadata."""

import subprocess
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

import llmlab
from llmlab import LLMLabError, gguf
from llmlab.gguf.file import regions
from llmlab.gguf.writer import write_to
from tests import peers, tiny


def test_a_file_that_llama_cpp_wrote_is_written_back_the_same(tmp_path, tiny_path):
    theirs = peers.llama_quantize_file(tiny_path, tmp_path / "q.gguf", "Q5_1")
    assert gguf.read(theirs).save(tmp_path / "copy.gguf").read_bytes() == theirs.read_bytes()


def test_public_vocabularies_are_written_back_the_same(tmp_path, corpus):
    paths = list(corpus.glob("vocab/*.gguf"))
    assert paths
    for path in paths:
        assert gguf.read(path).save(tmp_path / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("padded", [True, False])
def test_version_2_and_a_last_padding_are_kept(tmp_path, padded):
    with (tmp_path / "a.gguf").open("wb") as file:
        write_to(file, {"a": 1}, (), version=2, padded=padded)
    copy = gguf.read(tmp_path / "a.gguf").save(tmp_path / "b.gguf")
    assert copy.read_bytes() == (tmp_path / "a.gguf").read_bytes()
    assert (gguf.read(copy).version, copy.stat().st_size) == (2, 64 if padded else 41)


def test_metadata_is_edited_into_a_copy_and_the_tensors_are_streamed(tmp_path):
    metadata = {"small": np.uint8(1), "real": 0.5, "gone": "x", "types": [1, 2]}
    original = tiny.write(tmp_path / "a.gguf", metadata, {"big": np.ones((2000, 2000))})
    before, file = original.read_bytes(), gguf.read(original)
    changes = {"small": 7, "real": 2, "gone": None, "types": [3], "general.alignment": 4096}
    tracemalloc.start()
    copy = gguf.read(file.with_metadata(changes).save(tmp_path / "b.gguf"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000
    assert copy.metadata == {key: value for key, value in changes.items() if value is not None}
    assert [copy.stored[key].dtype for key in ("small", "real", "types")] == ["u1", "f4", "i4"]
    assert np.array_equal(copy.tensors["big"].blocks, file.tensors["big"].blocks)
    with pytest.raises(LLMLabError, match="also the input"):
        file.save(original)
    assert original.read_bytes() == before


@pytest.mark.parametrize("value", ["2", -1, 2.5, True, [2]])
def test_an_override_of_the_wrong_type_is_refused(tiny_path, value):
    with pytest.raises(LLMLabError, match="eos_token_id holds uint32"):
        llmlab.load(tiny_path, overrides={"tokenizer.ggml.eos_token_id": value})


def test_the_byte_map_tiles_the_file(tiny_path):
    whole = regions(gguf.read(tiny_path).parts[0])
    assert [r.name for r in whole] == [
        "header",
        "token_embd",
        "output_norm",
        "output",
        "blk.0",
        "blk.1",
    ]
    leaves = [leaf for region in whole for leaf in region.inside]
    assert all(a.end == b.start for a, b in pairwise(leaves))
    data = tiny_path.read_bytes()
    assert (leaves[0].start, leaves[-1].end) == (0, len(data))
    assert all(
        data[r.start + 8 : r.end].startswith(r.name.encode())
        for r in leaves
        if r.kind == "metadata"
    )


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]])
def test_any_shard_that_llama_cpp_wrote_opens_the_whole_model(tmp_path, model, flags):
    command = [peers.program("llama-gguf-split"), "--split-max-tensors", "8", *flags]
    subprocess.run([*command, model.file.path, tmp_path / "m"], check=True, capture_output=True)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) >= 3
    for source in [*shards, tmp_path]:
        assert np.array_equal(llmlab.load(source).logits([5, 6]), model.logits([5, 6]))
    joined = gguf.read(shards[1]).save(tmp_path / "joined.gguf")
    assert peers.normalised_error(peers.llama_logits(joined, [5, 6]), model.logits([5, 6])) < 1e-9


def test_missing_renamed_and_mixed_up_shards_are_named(tmp_path, model):
    first, second, third = tiny.split(model.file, tmp_path)
    with pytest.raises(LLMLabError, match="also the input"):
        gguf.read(first).save(third)
    third.write_bytes(second.read_bytes())
    with pytest.raises(LLMLabError, match="not of one set"):
        gguf.read(first)
    first.unlink()
    third.unlink()
    with pytest.raises(LLMLabError, match=f"missing: {first.name}, {third.name}"):
        gguf.read(second)
    with pytest.raises(LLMLabError, match=r"shard 2 of 3.*-00002-of-00003.gguf"):
        gguf.read(second.rename(tmp_path / "renamed.gguf"))


def test_a_new_key_gets_the_type_that_llama_cpp_wants(model):
    assert (
        model.file.with_metadata({"llama.rope.freq_base": 500}).stored["llama.rope.freq_base"].dtype
        == "f4"
    )
    for changes in ({"tokenizer.ggml.add_space_prefix": 0}, {"my.own": 1e99}, {"split.count": 3}):
        with pytest.raises(LLMLabError, match=next(iter(changes))):
            model.file.with_metadata(changes)


def test_a_wrong_tensor_name_suggests_the_right_one(model):
    with pytest.raises(KeyError, match=r"Did you mean blk\.0\.attn_k\.weight"):
        model.file.tensors["blk.0.attn_k"]
