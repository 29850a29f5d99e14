import json
import re
import shutil

import numpy as np
import pytest

import llmlab
from llmlab import LLMLabError, LLMLabWarning
from tests import families, peers, tiny

OFFICIAL = "registry.ollama.ai"
MANIFESTS = [
    f"{OFFICIAL}/library/tiny/latest", f"{OFFICIAL}/library/tiny/1b", f"{OFFICIAL}/a/b/latest",
    "hf.co/org/Repo/Q4_0", "localhost:5000/a/b/latest", "localhost:5000/a/b/v2",
    "example.com/library/tiny/latest",
]  # fmt: skip


def layer(kind, digest="sha256:def"):
    return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest}


def write_manifest(store, name, layers, **config):
    (store / "blobs/sha256-c0").write_text(json.dumps(config))
    (path := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"config": {"digest": "sha256:c0"}, "layers": layers}))


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch, tiny_path):
    """Each manifest has a blob of its own, named after its place in the list."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    for number, name in enumerate(MANIFESTS):
        shutil.copy(tiny_path, tmp_path / f"blobs/sha256-{number}")
        write_manifest(tmp_path, name, [layer("license"), layer("model", f"sha256:{number}")])
    return tmp_path


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("tiny", 0),
        ("library/tiny:latest", 0),
        (f"{OFFICIAL}/library/tiny", 0),
        ("Tiny:1B", 1),
        ("a/b", 2),
        ("hf.co/org/repo:q4_0", 3),
        ("https://hf.co/org/Repo:Q4_0", 3),
        ("localhost:5000/a/b", 4),
        ("http://localhost:5000/a/b:v2", 5),
        ("example.com/library/tiny", 6),
    ],
)
def test_a_name_means_what_it_does_to_ollama(name, number):
    file = llmlab.load(f"ollama:{name}").file
    assert (file.path.name, file.unread) == (f"sha256-{number}", ())


@pytest.mark.parametrize("name", ["tiny:7b", "org/Repo:Q4_0", "a/b:v2", "localhost/a/b"])
def test_another_name_lists_what_is_there_and_never_means_another_registrys(store, name):
    (store / f"manifests/{OFFICIAL}/library/tiny/.DS_Store").touch()
    listed = (
        "It has: example.com/library/tiny:latest, hf.co/org/Repo:Q4_0, localhost:5000/a/b:latest, "
        "localhost:5000/a/b:v2, a/b:latest, tiny:1b, tiny:latest.$"
    )
    with pytest.raises(LLMLabError, match=listed):
        llmlab.load(f"ollama:{name}")


@pytest.mark.parametrize("name", ["", "tiny:", "a/b/c/d", "../tiny", "localhost:5000/b", "ti ny"])
def test_what_ollama_does_not_take_for_a_name_is_refused(name):
    with pytest.raises(LLMLabError, match="not an Ollama name"):
        llmlab.load(f"ollama:{name}")


def test_an_empty_store_says_where_it_looked(store):
    shutil.rmtree(store / "manifests")
    with pytest.raises(LLMLabError, match="OLLAMA_MODELS"):
        llmlab.load("ollama:tiny")


def test_every_layer_that_is_not_applied_is_named_in_one_warning(store):
    kinds = ["draft", "draft", "projector", "novel"]
    layers = [layer("model", "sha256:0"), layer("license"), *map(layer, kinds)]
    write_manifest(store, MANIFESTS[0], layers, renderer="qwen3-coder")
    with pytest.warns(LLMLabWarning) as warned:
        model = llmlab.load("ollama:tiny", template="chatml", overrides={"general.name": "x"})
    names = ["draft model", "image encoder", "'novel' layer"]
    assert model.file.unread == tuple(f"Ollama's {name} for this model" for name in names)
    [warning] = warned
    assert all(name in str(warning.message) for name in names)
    with pytest.warns(LLMLabWarning, match="Not in the new file.*draft model"):
        llmlab.quantize_model("ollama:tiny", store / "copy.gguf", "COPY")


@pytest.mark.parametrize(
    ("layers", "config", "words"),
    [
        ([layer("tensor"), layer("json")], {}, "separate tensors"),
        (None, {"remote_host": "https://ollama.com:443"}, "is a cloud model"),
        ([layer("template")], {}, "lists no weights"),
        ([layer("model")], {}, "its file is gone"),
        ([layer("model", "../blobs/sha256-0")], {}, "its file is gone"),
        ("text", {}, "not a manifest"),
    ],
)
def test_a_model_with_no_gguf_says_what_it_is(store, layers, config, words):
    write_manifest(store, MANIFESTS[0], layers, **config)
    with pytest.raises(LLMLabError, match=words) as caught:
        llmlab.load("ollama:tiny")
    assert ("cloud" in str(caught.value).replace(str(store), "")) == bool(config)


IDS = np.random.default_rng(1).integers(0, 267, 80).tolist()
BASES = {"rope.freq_base": 5e4, "rope.freq_base_swa": 100.0}
SCALED = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
LONG = {"context_length": 131_072}


def gemma(path, keys, more_arrays=(), more_tokens=()):
    """A Gemma 3 with no RoPE settings and no epsilon but those in `keys`."""
    metadata, arrays = families.build("gemma3")
    metadata = {k: v for k, v in metadata.items() if not re.search("freq_base|scaling|epsilon", k)}
    metadata |= {f"gemma3.{key}": value for key, value in keys.items()}
    for text in more_tokens:
        metadata["tokenizer.ggml.tokens"] = [*metadata["tokenizer.ggml.tokens"], text]
        metadata["tokenizer.ggml.token_type"] = [*metadata["tokenizer.ggml.token_type"], 3]
    return tiny.write(path, metadata, arrays | dict.fromkeys(more_arrays, np.ones((2, 2))))


def assert_as_llama_cpp(model, store, keys):
    usual = gemma(store / "usual.gguf", keys | {"attention.layer_norm_rms_epsilon": 1e-6})
    assert peers.normalised_error(peers.llama_logits(usual, IDS), model.logits(IDS)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ollamas", "usual"),
    [
        ({"rope.global.freq_base": 5e4, "rope.local.freq_base": 100.0}, BASES),
        ({"rope.freq_base": 5e4, "rope.local.freq_base": 100.0}, BASES),
        ({"mm.tokens_per_image": 256}, {"rope.freq_base": 1e6}),
        ({"mm.tokens_per_image": 256} | LONG, {"rope.freq_base": 1e6} | SCALED | LONG),
    ],
)
def test_ollamas_gemma_3_gives_the_logits_of_the_same_model_in_llama_cpp(store, ollamas, usual):
    gemma(store / "blobs/sha256-a", ollamas)
    write_manifest(store, MANIFESTS[0], [layer("model", "sha256:a")])
    assert_as_llama_cpp(llmlab.load("ollama:tiny"), store, usual)


@pytest.mark.slow
def test_its_image_encoder_and_image_token_are_left_out_and_named(store):
    encoder = ["v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"]
    path = gemma(store / "blob", {}, encoder, ["<image_soft_token>"])
    with pytest.warns(LLMLabWarning, match="from id 267 on|image encoder") as warned:
        model = llmlab.load(path)
    assert (len(warned), len(model.tokenizer)) == (2, 267)
    assert model.file.unread == ("The image encoder in this file",)
    assert_as_llama_cpp(model, store, {"rope.freq_base": 1e6})


def test_such_tensors_in_another_family_are_still_refused(store):
    metadata, arrays = tiny.llama()
    path = tiny.write(store / "blob", metadata, arrays | {"v.blk.0.attn_q.weight": np.ones((2, 2))})
    with pytest.raises(LLMLabError, match="no use for"):
        llmlab.load(path).logits([5])
