import os
import subprocess
import sys

import pytest

import llmlab
from llmlab.downloads import hub
from tests import checkpoints, peers


def test_the_default_model_is_downloaded_and_converted_once(tmp_path, monkeypatch):
    folder = checkpoints.write_llama(tmp_path / "snapshot")
    monkeypatch.setenv("LLMLAB_CACHE", str(tmp_path / "new" / "cache"))
    monkeypatch.setattr(hub, "find", lambda name, _: (hub.Snapshot(name.repo, folder, (), {}), ""))
    monkeypatch.setattr(hub.Snapshot, "fetch", lambda snapshot, name: folder / name)
    path = llmlab.load().file.path
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert llmlab.load().file.tensors["output.weight"].type == "F16"
    assert path.read_bytes() == whole
    monkeypatch.delattr(hub, "find")
    assert [llmlab.load().file.path] == list((tmp_path / "new/cache").iterdir())


@pytest.mark.slow
def test_with_no_network_and_no_copy_it_says_how_to_use_a_local_file(tmp_path):
    nowhere = {
        "HF_ENDPOINT": f"http://127.0.0.1:{peers.free_port()}",
        "HF_HUB_CACHE": str(tmp_path),
        "LLMLAB_CACHE": str(tmp_path),
    }
    command = [sys.executable, "-m", "llmlab", "run", "-p", "Hi"]
    done = subprocess.run(command, env=os.environ | nowhere, capture_output=True, text=True)
    assert done.returncode == 1
    assert 'llmlab.load("model.gguf")' in done.stderr
    assert "Traceback" not in done.stderr
