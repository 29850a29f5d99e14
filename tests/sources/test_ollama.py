import json
import shutil

import pytest

import llmlab


@pytest.fixture(autouse=True)
def _store(tmp_path, monkeypatch, tiny_path):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    shutil.copy(tiny_path, tmp_path / "blobs/sha256-abc")
    layers = [
        {"mediaType": "application/vnd.ollama.image.template", "digest": "sha256:def"},
        {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:abc"},
    ]
    for name in ("host/library/tiny/latest", "host/library/tiny/1b", "hf.co/org/Repo/Q4_0"):
        (path := tmp_path / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"layers": layers}))


@pytest.mark.parametrize("name", ["tiny", "tiny:1B", "library/tiny:latest", "hf.co/org/Repo:Q4_0"])
def test_a_pulled_model_opens_by_its_name(name):
    assert llmlab.load(f"ollama:{name}").name == "tiny"


def test_another_name_lists_what_is_there():
    with pytest.raises(llmlab.LLMLabError, match="It has: org/Repo:Q4_0, tiny:1b, tiny:latest"):
        llmlab.load("ollama:tiny:7b")


def test_an_empty_store_says_where_it_looked(tmp_path):
    shutil.rmtree(tmp_path / "manifests")
    with pytest.raises(llmlab.LLMLabError, match="OLLAMA_MODELS"):
        llmlab.load("ollama:tiny")
