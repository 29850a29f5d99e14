"""Loading or converting a checkpoint does not change the model in silence."""

import json
import os
from itertools import product

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import llmlab
from llmlab import LLMLabError, LLMLabWarning
from tests import checkpoints, peers
from tests.conversations import user


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMLAB_CACHE", str(tmp_path / "cache"))
    return checkpoints.write_llama(tmp_path / "hf")


def stopping_on(folder, ids):
    checkpoints.write_json(folder / "generation_config.json", {"eos_token_id": ids})


def test_every_eos_token_id_stops_the_loaded_and_the_converted_model(folder, tmp_path):
    stopping_on(folder, [2, 100, 101])
    path = llmlab.convert(folder, tmp_path / "m.gguf")
    wanted = {0, 2, 100, 101}
    assert llmlab.load(folder).stop_ids == llmlab.load(path).stop_ids == wanted
    assert peers.LlamaVocabulary(path).stop_ids() == wanted


def test_more_stop_ids_than_gguf_can_hold_load_but_are_never_written(folder, tmp_path):
    stopping_on(folder, [100, 101, 102])
    assert llmlab.load(folder).stop_ids >= {100, 101, 102}
    for write in (
        lambda path: llmlab.convert(folder, path),
        lambda path: llmlab.quantize_model(folder, path, "Q8_0"),
        llmlab.diagnose(llmlab.load(folder)).repair,
    ):
        with pytest.raises(LLMLabError, match=r"no key left for \[102\]"):
            write(tmp_path / "m.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("habit", ["lstrip", "rstrip", "single_word", "NFC"])
def test_a_checkpoint_gives_the_ids_of_tokenizers_and_its_gguf_names_the_loss(
    folder, tmp_path, habit
):
    described = json.loads((path := folder / "tokenizer.json").read_text())
    if habit == "NFC":
        described["normalizer"] = {"type": "NFC"}
    else:
        described["added_tokens"][1][habit] = True
    checkpoints.write_json(path, described)
    ours, theirs = (
        llmlab.load(folder).tokenizer,
        peers.module("tokenizers").Tokenizer.from_file(str(path)),
    )
    sides = ["", "a", " \n", "e\u0301 ", "\u2003", "\u1100\u1161."]
    for text in map("<|im_start|>".join, product(sides, repeat=2)):
        tokens = ours.tokenize(text)
        assert ours.encode(text) == [token.id for token in tokens] == theirs.encode(text).ids, text
        assert (tokens[0].start, tokens[-1].end) == (0, len(text))
    with pytest.warns(LLMLabWarning, match=habit):
        converted = llmlab.convert(folder, tmp_path / "m.gguf")
    assert habit in str(llmlab.diagnose(llmlab.load(converted)))


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_checkpoint_puts_its_spaces_where_tokenizers_does(folder, scheme):
    described = json.loads((path := folder / "tokenizer.json").read_text())
    tokens = [each["content"] for each in described["added_tokens"]] + ["▁", "a", "▁a"]
    model = {
        "vocab": {t: id for id, t in enumerate(tokens)},
        "merges": ["▁ a"],
        "byte_fallback": True,
    }
    cutter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    checkpoints.write_json(
        path, described | {"model": {"type": "BPE", **model}, "pre_tokenizer": cutter}
    )
    ours, theirs = (
        llmlab.load(folder).tokenizer,
        peers.module("tokenizers").Tokenizer.from_file(str(path)),
    )
    for text in map("<|im_start|>".join, product(["", "a", " a", "  a "], repeat=2)):
        assert ours.encode(text) == theirs.encode(text).ids, text


def test_other_weights_of_the_same_size_and_time_are_converted_again(folder):
    first, before = llmlab.load(folder).logits([5]), (path := folder / "model.safetensors").stat()
    save_file({name: 2 * array for name, array in load_file(path).items()}, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not np.allclose(llmlab.load(folder).logits([5]), first)


def test_a_template_that_cannot_be_read_is_not_a_missing_one(folder, tmp_path):
    (folder / "chat_template.jinja").write_bytes("{{ messages }} é".encode("latin-1"))
    model = llmlab.load(folder)
    with pytest.raises(LLMLabError, match=r"cannot be read.*not UTF-8"):
        model.prompt([user("a")])
    assert llmlab.diagnose(model).codes == ["template-error"]
    with pytest.raises(LLMLabError, match="template would be lost"):
        llmlab.quantize_model(folder, tmp_path / "m.gguf", "Q8_0")
    assert model.with_template("chatml").prompt([user("a")]).ids
