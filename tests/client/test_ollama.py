"""Real Ollama, with a store and a port of the test's own."""

import os
import subprocess

import pytest

import llmlab
from tests import peers, tiny
from tests.server.talk import HELLO

MODELFILE = (
    'FROM ./m.gguf\nTEMPLATE "[{{ .System }}|{{ .Prompt }}]"\nSYSTEM Hush\nPARAMETER stop ###\n'
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, host = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{peers.free_port()}"
    model = tiny.scripted(folder / "m.gguf", [b"ok", b"###", b"more"])
    (folder / "Modelfile").write_text(MODELFILE)
    env = os.environ | {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "HOME": str(folder)}
    options = {"env": env | {"OLLAMA_MODELS": str(folder / "models")}, "stdout": subprocess.DEVNULL}
    with peers.serving([ollama := peers.program("ollama"), "serve"], f"http://{host}", **options):
        subprocess.run([ollama, "create", "mine"], cwd=folder, check=True, **options)
        yield f"http://{host}", model, folder


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed", [False, True])
def test_only_what_was_observed_is_on_record(served, is_streamed):
    remote = llmlab.connect(*served[:2])
    given = {"temperature": 0, "max_tokens": 9}
    run = remote.stream(HELLO, **given).result() if is_streamed else remote.chat(HELLO, **given)
    assert (run.text, run.prompt.text) == ("ok", "[Hush|hello]")  # and not the header's ChatML
    assert run.stop.kind == "unknown"  # it was the Modelfile's stop string, which we never saw
    assert (remote.n_ctx, run.sampling, run.cache.reused) == (None, None, None)


@pytest.mark.slow
def test_what_ollama_would_drop_is_refused_or_named(served):
    remote = llmlab.connect(served[0])
    with pytest.raises(llmlab.LLMLabError, match="top_k"):
        remote.chat(HELLO, top_k=1)
    with pytest.warns(llmlab.LLMLabWarning, match="does not read options"):
        remote.chat(HELLO, max_tokens=1, extra={"options": {"num_ctx": 8192}})
    with pytest.warns(llmlab.LLMLabWarning, match="even a completion's text"):
        assert remote.complete("a", max_tokens=1).prompt.text == "[Hush|a]"


def test_its_store_opens_with_no_all_clear(served, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(served[2] / "models"))
    with pytest.warns(llmlab.LLMLabWarning, match="Not applied"):
        report = llmlab.diagnose(llmlab.load("ollama:mine"))
    assert "no errors or warnings" not in str(report)
    assert all(word in report.notes[-1] for word in ("template", "system", "parameters"))
