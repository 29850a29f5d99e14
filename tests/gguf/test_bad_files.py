import pickle
import struct
import tracemalloc

import gguf as peer
import numpy as np
import pytest

import llmlab
from llmlab import LLMLabError, gguf
from tests import tiny


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(data):
    return struct.pack("<Q", len(data)) + data


def key(type, value, name=b"k"):
    return text(name) + struct.pack("<I", type) + value


def tensor(name=b"t", shape=(32,), type=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type, offset)


BAD = {
    "empty": (b"", "is empty"),
    "html": (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "HTML.*/resolve/"),
    "json": (b'{"error": "Invalid credentials"}', "is JSON"),
    "text": (b"Entry not found", "is text"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab", "git lfs pull"),
    "ggml": (b"lmgg" + bytes(30), "old GGML"),
    "ggjt": (b"tjgg" + bytes(30), "GGJT"),
    "torch zip": (b"PK\x03\x04" + bytes(30), "PyTorch pickle"),
    "pickle": (pickle.dumps({"a": 1}), "PyTorch pickle"),
    "safetensors": (struct.pack("<Q", 60) + b'{"a":{}}', "safetensors file"),
    "zeros": (bytes(99), "begins with zeros"),
    "noise": (b"\x01\xff" * 20, "not a GGUF"),
    "v1": (header(version=1), "version 1"),
    "future": (header(version=4), "version 4"),
    "big-endian": (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
    "tensors": (header(tensors=65_537), "65,537 tensors, and the limit is 65,536"),
    "keys": (header(keys=16_385), "16,385 metadata keys, and the limit is 16,384"),
    "items": (
        header(keys=1) + key(9, struct.pack("<IQ", 8, 2**22 + 1)),
        "4,194,305 items.*4,194,304",
    ),
    "items past the end": (header(keys=1) + key(9, struct.pack("<IQ", 12, 2**22)), "incomplete"),
    "nesting": (header(keys=1) + key(9, struct.pack("<IQ", 9, 1) * 5), "5 levels.*limit is 4"),
    "header size": (header(keys=1) + key(8, struct.pack("<Q", 2**27)), "limit is 134,217,728"),
    "value type": (header(keys=1) + key(13, b"x"), "no value has type 13"),
    "same key": (header(keys=2) + key(0, b"x") * 2, "comes twice"),
    "alignment": (header(keys=1) + key(4, bytes(4), b"general.alignment"), "power of two"),
    "dimensions": (header(1) + tensor(shape=(1,) * 5), "5 dimensions"),
    "ragged rows": (header(1) + tensor(shape=(48, 2), type=2), "do not fit Q4_0"),
    "overlap": (header(2) + tensor() + tensor(b"u"), "offset 0, where 128"),
}


@pytest.mark.parametrize(("content", "words"), BAD.values(), ids=BAD)
def test_a_bad_file_is_named_before_anything_large_is_made(tmp_path, content, words):
    (tmp_path / "a.gguf").write_bytes(content)
    tracemalloc.start()
    with pytest.raises(LLMLabError, match=words):
        gguf.read(tmp_path / "a.gguf")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000


def test_a_big_endian_file_from_the_gguf_package_is_refused(tmp_path):
    writer = peer.GGUFWriter(tmp_path / "a.gguf", "llama", endianess=peer.GGUFEndian.BIG)
    writer.write_header_to_file()
    writer.close()
    with pytest.raises(LLMLabError, match="big-endian"):
        gguf.read(tmp_path / "a.gguf")


@pytest.fixture
def small(tmp_path):
    metadata = {
        "general.architecture": "llama",
        "n": 1,
        "f": [0.5],
        "t": ["a", "bc"],
        "a": [[1], ["x"]],
    }
    return tiny.write(
        tmp_path / "small.gguf", metadata, {"a": np.ones((16, 32)), "b": np.ones(8)}, "Q8_0"
    )


@pytest.mark.slow
def test_a_file_cut_at_every_byte_raises_only_our_own_error(small):
    whole, start = small.read_bytes(), gguf.read(small).parts[0].header.end
    for length in range(1, len(whole)):
        small.write_bytes(whole[:length])
        if length < start:
            with pytest.raises(LLMLabError, match=r"incomplete.*inside its header"):
                gguf.read(small)
        else:
            file = gguf.read(small)
            with pytest.raises(LLMLabError, match=f"{len(whole) - length:,} bytes of its weights"):
                file.tensors["a"].dequantize()


@pytest.mark.slow
def test_a_header_with_any_one_byte_changed_opens_or_raises_our_own_error(small):
    whole, refused = small.read_bytes(), 0
    for at in range(gguf.read(small).parts[0].header.end):
        for byte in (0, 0xFF):
            small.write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
            try:
                file = gguf.read(small)
                llmlab.explore(file).on_show()
                [tensor.dequantize() for tensor in file.tensors.values()]
            except LLMLabError:
                refused += 1
    assert refused > 100


def test_what_is_wrong_with_a_path_is_said_with_the_files_nearby(tmp_path):
    for name in ("one.gguf", "two.gguf"):
        tiny.write(tmp_path / name, {}, {})
    (tmp_path / "link").symlink_to("gone")
    (tmp_path / "nothing").touch()
    for name, words in [
        ("on.gguf", "There is no file"),
        ("no/such.gguf", "There is no file"),
        ("link", "broken link, to gone"),
        ("nothing", "is empty"),
        ("", "several models"),
    ]:
        with pytest.raises(LLMLabError, match=f"{words}.*one.gguf, two.gguf"):
            llmlab.load(tmp_path / name)


def test_home_spaces_accents_and_no_extension_are_fine(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny.write_llama(tmp_path / "mon modèle")
    assert llmlab.load("~/mon modèle").name == "tiny"


def test_a_folder_with_one_model_and_its_projector_opens_the_model(tmp_path):
    tiny.write(tmp_path / "mmproj-f16.gguf", {}, {})
    assert llmlab.load(tiny.write_llama(tmp_path / "z.gguf").parent).name == "tiny"


@pytest.mark.parametrize(
    ("metadata", "arrays", "words"),
    [
        (
            {"general.type": "adapter"},
            {"blk.0.attn_q.weight.lora_a": np.ones((2, 4))},
            "LoRA adapter",
        ),
        ({"general.architecture": "clip"}, {"mm.0.weight": np.ones((2, 4))}, "mmproj"),
        ({"general.type": "imatrix"}, {"a.in_sum2": np.ones(4)}, "imatrix"),
        ({}, {}, "vocabulary with no weights"),
    ],
)
def test_a_companion_file_inspects_and_says_why_it_cannot_generate(
    tmp_path, metadata, arrays, words
):
    model = llmlab.load(tiny.write(tmp_path / "a.gguf", metadata | tiny.vocabulary(), arrays))
    assert llmlab.explore(model).value.parameters == sum(array.size for array in arrays.values())
    assert len(model.tokenizer.encode("hello")) == 1
    with pytest.raises(LLMLabError, match=words):
        llmlab.Context(model)


def test_an_unknown_tensor_type_opens_and_copies_but_does_not_run(tmp_path, model):
    tensors = dict(model.file.tensors)
    odd = tensors["blk.0.ffn_up.weight"]
    tensors[odd.name] = gguf.Tensor(odd.name, 99, odd.shape, odd.nbytes, odd.read)
    gguf.write(tmp_path / "a.gguf", model.file.stored, tensors.values())
    opened = llmlab.load(tmp_path / "a.gguf")
    assert opened.prompt([{"role": "user", "content": "hello"}]).ids
    assert opened.file.save(tmp_path / "b.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()
    with pytest.raises(LLMLabError, match=r"ffn_up.weight is stored as type 99"):
        opened.logits([1])
