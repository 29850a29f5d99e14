"""What a name on Hugging Face means, when the hub answers and when it does not."""

import os
import re
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

import llmlab
from llmlab import LLMLabError, LLMLabWarning
from tests import tiny, web

OTHERS = {
    "a projector": ({"general.architecture": "clip"}, "v.blk.0.attn_q.weight"),
    "an adapter": ({"general.type": "adapter"}, "blk.0.attn_q.weight.lora_a"),
    "EAGLE": ({"general.architecture": "eagle3"}, "blk.0.attn_q.weight"),
    "a new draft": ({"llama.target_layers": [1, 2]}, "blk.0.attn_q.weight"),
    "MTP": ({"llama.nextn_predict_layers": 1, "llama.block_count": 3}, "blk.2.nextn.enorm.weight"),
}


@pytest.fixture
def hub(server, cache, monkeypatch):
    address = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache.parent / "hub"))
    monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(server.url).model_info)
    return server


def publish(folder, name, label=None):
    metadata, arrays = tiny.llama()
    tiny.write(folder / name, metadata | {"general.name": label or name}, arrays)


def download(name):
    (model := llmlab.load(name)).logits([5])
    return model.name


@pytest.mark.slow
@pytest.mark.parametrize("other", OTHERS)
def test_what_goes_with_a_model_is_passed_over_whatever_its_name(hub, other):
    keys, tensor = OTHERS[other]
    metadata = {"general.architecture": "llama"} | keys
    tiny.write(hub.folder / "a-Q4_K_M.gguf", metadata, {tensor: np.ones((2, 2))})
    publish(hub.folder, "mtp-but-a-model-Q5_0.gguf")
    for source in ("hf:org/repo", hub.folder):
        assert llmlab.load(source).name == "mtp-but-a-model-Q5_0.gguf"
    with pytest.raises(LLMLabError, match="cannot generate"):
        llmlab.Context(llmlab.load("hf:org/repo:a-Q4_K_M.gguf"))


@pytest.mark.slow
@pytest.mark.parametrize(("status", "said"), [(429, "too many requests"), (500, "on its side")])
def test_without_the_hub_a_name_means_the_same_file_or_none(hub, cache, status, said):
    for name in ("m-Q2_K.gguf", "m-Q4_K_M.gguf"):
        publish(hub.folder, name)
    download("hf:org/repo:Q2_K")
    llmlab.load("hf:org/repo")
    hub.status = status
    with pytest.raises(LLMLabError, match=rf"{said}.* The name means m-Q4_K_M\.gguf"):
        llmlab.load("hf:org/repo")
    shutil.rmtree(cache, ignore_errors=True)
    for spelling in ("q2_k", "m-Q2_K.gguf"):
        assert download(f"hf:org/repo:{spelling}") == "m-Q2_K.gguf"


def test_a_download_still_opens_offline_once_there_is_a_newer_commit(hub):
    publish(hub.folder, "m.gguf", "old")
    download("hf:org/repo")
    hub.commit = "b" * 40
    publish(hub.folder, "m.gguf", "new")
    assert llmlab.load("hf:org/repo").name == "new"
    assert llmlab.load(f"hf:org/repo@{'a' * 40}:m.gguf").name == "old"
    hub.status = 503
    with pytest.warns(LLMLabWarning, match="aaaaaaaa, and not the newest"):
        assert download("hf:org/repo") == "old"


def test_another_programs_download_opens_offline_only_by_a_name_that_is_sure(hub):
    publish(hub.folder, "m-Q2_K.gguf")
    huggingface_hub.hf_hub_download("org/repo", "m-Q2_K.gguf")
    hub.status = 429
    assert download("hf:org/repo:Q2_K") == "m-Q2_K.gguf"
    with pytest.raises(LLMLabError, match=r"only Hugging Face can say.*m-Q2_K\.gguf"):
        llmlab.load("hf:org/repo")


def test_a_damaged_projector_does_not_hide_the_model(hub):
    publish(hub.folder, "m-Q4_K_M.gguf")
    (hub.folder / "mmproj-Q4_K_M.gguf").write_text("version https://git-lfs")
    assert llmlab.load("hf:org/repo").name == llmlab.load(hub.folder).name == "m-Q4_K_M.gguf"


@pytest.mark.slow
def test_a_urls_query_is_part_of_its_name_in_the_cache(server):
    metadata, arrays = tiny.llama()
    paths = [
        tiny.write(server.folder / name, metadata, {k: v * scale for k, v in arrays.items()})
        for name, scale in (("a", 1), ("b", 2))
    ]
    server.etag = '"the same"'
    for path in paths:
        remote = llmlab.load(f"{server.url}/get?model={path.name}")
        assert np.array_equal(remote.logits([5]), llmlab.load(path).logits([5]))


def refuse_files(server, status, headers=None, gated=False):
    """The hub lists a repository's files, but sends none of them."""

    class Handler(web.Handler):
        def do_GET(self):
            if "/resolve/" in self.path:
                return self.answer(status, b"{}", headers or {})
            return super().do_GET()

        def as_hub(self, path):
            return super().as_hub(path) | {"gated": gated and "manual"}

    server.RequestHandlerClass = Handler


@pytest.mark.slow
@pytest.mark.parametrize("lists_files", [True, False])
def test_a_file_whose_header_was_never_read_is_not_said_to_be_the_model(hub, lists_files):
    keys, tensor = OTHERS["EAGLE"]
    tiny.write(hub.folder / "eagle3-Q4_K_M.gguf", keys, {tensor: np.ones((2, 2))})
    for name in ("m-Q2_K.gguf", "m-Q8_0.gguf"):
        publish(hub.folder, name)
    download("hf:org/repo:Q2_K")
    refuse_files(hub, 429)
    hub.status = None if lists_files else 429
    with pytest.raises(LLMLabError, match="429") as caught:
        llmlab.load("hf:org/repo")
    assert "The name means" not in str(caught.value)
    assert ("header that has not been read" in str(caught.value)) != lists_files
    assert download("hf:org/repo:Q2_K") == "m-Q2_K.gguf"


def test_a_download_opens_when_the_newer_commit_is_listed_but_not_sent(hub):
    publish(hub.folder, "m.gguf", "old")
    download("hf:org/repo")
    hub.commit = "b" * 40
    refuse_files(hub, 429)
    with pytest.warns(LLMLabWarning, match="aaaaaaaa, and not the newest"):
        assert download("hf:org/repo") == "old"


@pytest.mark.slow
@pytest.mark.parametrize("file", ["config.json", "m.gguf"])
@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("gated", "org/repo is gated. Accept its terms"),
        ("500 for everything", "answered 500. The fault is on its side"),
        ("500 for files", "answered 500.*ry again later"),
    ],
)
@pytest.mark.thorough(keep_every=3)
def test_a_gate_and_a_500_each_get_one_plain_line(server, cache, file, trouble, said):
    (server.folder / file).write_text("{}")
    if trouble == "gated":
        refuse_files(server, 401, {"X-Error-Code": "GatedRepo"}, gated=True)
    else:
        refuse_files(server, 500)
        server.status = 500 if trouble == "500 for everything" else None
    env = {"HF_ENDPOINT": server.url, "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache / "hub")}
    command = [sys.executable, "-m", "llmlab", "inspect", "hf:org/repo"]
    done = subprocess.run(
        command, env=os.environ | env | {"HF_TOKEN": ""}, capture_output=True, text=True
    )
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert re.search(said, line)
