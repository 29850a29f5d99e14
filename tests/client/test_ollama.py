"""Real Ollama, with a store and a port of the test's own."""

import pytest

import llmlab
from tests import ollama, tiny
from tests.server.talk import HELLO

MODELFILE = (
    'FROM ./m.gguf\nTEMPLATE "[{{ .System }}|{{ .Prompt }}]"\nSYSTEM Hush\nPARAMETER stop ###\n'
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    model = tiny.scripted(folder / "m.gguf", [b"ok", b"###", b"more"])
    with ollama.running(folder) as real:
        real.create("mine", MODELFILE)
        yield real.url, model, folder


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


@pytest.mark.slow
def test_a_model_from_its_store_runs_as_it_does_in_ollama(served, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(served[2] / "models"))
    model = llmlab.load("ollama:mine")
    theirs = llmlab.connect(served[0], model).chat(HELLO, temperature=0, max_tokens=9)
    ours = llmlab.Context(model).chat(HELLO, temperature=0, max_tokens=9)
    assert (ours.text, ours.prompt.ids) == (theirs.text, theirs.prompt.ids)
    assert ours.stop.word == "###"
