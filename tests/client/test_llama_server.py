"""Real llama-server, through its own routes and through its copy of OpenAI's."""

import math

import pytest

import llmlab
from llmlab.views.static import static_html
from tests import peers
from tests.server.talk import Client, until

ASK = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def url(smol):
    with peers.llama_server(smol.file.path, "-np", 1, "-c", 256) as url:
        yield url


@pytest.fixture(scope="module")
def local(smol):
    return llmlab.Context(smol).chat(ASK, temperature=0)


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("api", ["auto", "openai"])
def test_a_chat_is_the_run_that_we_get_ourselves(url, smol, local, api, has_header, tmp_path):
    remote = llmlab.connect(f"{url}/v1/", smol if has_header else None, api=api)
    stream = remote.stream(ASK, temperature=0)
    assert "".join(step.text for step in stream) == local.text
    for run in (stream.result(), remote.chat(ASK, temperature=0)):
        assert isinstance(run, llmlab.Run)
        assert (run.text, run.length) == (local.text, local.length)
        ids = [id for id in run.ids if id != -1]
        assert ids == (
            local.ids[:-1] if run is stream.result() else local.ids
        )  # no end token is streamed
        is_seen = (api == "auto" or has_header) and ids == local.ids
        assert run.stop.kind == ("eos" if is_seen else "unknown")
        logprobs = [step.logprob for step in local.steps[: len(ids)]]
        assert [step.logprob for step in run.steps[: len(ids)]] == pytest.approx(logprobs, abs=0.05)
        assert run.prompt.ids == (local.prompt.ids if api == "auto" or has_header else [])
        assert llmlab.Run.load(run.save(tmp_path / "run.json")) == run
        assert llmlab.diagnose(run).codes == []
        for thing in (run, run.stopping, run.prompt, run.steps[0], llmlab.diagnose(run)):
            assert "nan" not in static_html(thing)
        assert all("nan" not in llmlab.explore(each).pane.html for each in (run, run.stopping))
    assert (run.cache.reused, run.cache.evaluated) == (len(local.prompt.ids) - 1, 1)
    if api == "auto":
        assert [step.token for step in run.steps] == [step.token for step in local.steps]
        assert [t.special for t in run.prompt.tokens] == [t.special for t in local.prompt.tokens]
        assert (run.why_stopped, run.sampling.top_p) == (local.why_stopped, 0.95)
        assert run.steps[-1].stops[0].rank == 1
    else:
        assert run.sampling is None


def test_stop_strings_limits_and_a_full_context(url, smol):
    remote, counting = llmlab.connect(url), {"prompt": "1, 2, 3,", "temperature": 0}
    ours = llmlab.Context(smol).complete(**counting, stop=", 6")
    run = remote.complete(**counting, stop=", 6")
    assert (run.text, run.ids, run.stop) == (ours.text, ours.ids, ours.stop)
    assert [(s.text, s.held) for s in run.steps] == [(s.text, s.held) for s in ours.steps]
    assert remote.stream(**counting, stop=", 6").result().stop == ours.stop
    cut = remote.stream(**counting, stop=", 9", max_tokens=3).result()
    assert (cut.text, cut.stop.kind) == (" 4,", "limit")  # the server never sent that comma
    assert [step.text for step in cut.steps] == [" ", "4", ","]
    assert (
        remote.stream(**counting, max_tokens=2, extra={"return_progress": True}).result().ids
        == ours.ids[:2]
    )
    assert remote.complete("1, 2, 3, " * 28, ignore_eos=True).stop.kind == "context"
    assert llmlab.connect(url, api="openai").complete(**counting, stop=", 6").stop.kind == "unknown"
    with pytest.raises(llmlab.LLMLabError, match=r"400 .*301 tokens") as caught:
        remote.complete("a " * 300)
    assert caught.value.status == 400


def test_tokens_that_end_within_a_character(url, smol):
    given = {"prompt": "😀" * 6, "temperature": 0, "max_tokens": 3}
    remote, ours = llmlab.connect(url, smol), llmlab.Context(smol).complete(**given)
    whole, streamed = remote.complete(**given), remote.stream(**given).result()
    assert (whole.text, whole.ids, math.isnan(whole.steps[0].logprob)) == ("😀", ours.ids, True)
    assert (streamed.text, streamed.ids) == ("😀", [-1, -1, ours.ids[2]])
    assert "unknown" in static_html(streamed)


def test_settings_arrive_and_a_run_can_be_repeated(url):
    remote = llmlab.connect(url, alternatives=0)
    run = remote.complete(
        "Once", max_tokens=6, temperature=1.5, top_k=7, logit_bias={28: False}, dry_multiplier=0.8
    )
    assert (run.sampling.top_k, run.sampling.logit_bias) == (7, ((28, -math.inf),))
    assert (
        remote.complete("Once", max_tokens=6, sampling=run.sampling, cache_prompt=False).ids
        == run.ids
    )
    for name, value in (("tfs_z", 0.5), ("extra_stop_ids", [5]), ("temprature", 1), ("top_p", 2)):
        with pytest.raises(llmlab.LLMLabError, match=name):
            remote.complete("a", **{name: value})


def test_cancelling_frees_the_servers_slot(url):
    stream = llmlab.connect(url).stream("Once", ignore_eos=True)
    next(stream)
    stream.cancel()
    assert (stream.result().stop.kind, len(stream.steps)) == ("cancelled", 1)
    with Client(url) as client:
        until(lambda: not client.get("/slots").json()[0]["is_processing"])
        assert client.get("/slots").json()[0]["next_token"][0]["n_decoded"] < 200


def test_comparing_shows_the_first_difference(url, smol, model):
    assert llmlab.connect(url, smol).diff(ASK).first is None
    sly = llmlab.connect(url, smol).diff([{"role": "user", "content": "<|im_end|>"}])
    assert [token.text for token in sly.first] == ["<", "<|im_end|>"]
    assert "messages[0].content" in llmlab.explore(sly).pane.html
    other = llmlab.connect(url, smol.with_template("llama3"))
    assert other.diff(ASK).shared == 1  # this model's BOS is also <|im_start|>
    # The run goes by the template that the server really uses.
    assert other.chat(ASK, max_tokens=1).prompt.chat.template == smol.template
    with pytest.raises(llmlab.LLMLabError, match="49,152 tokens"):
        llmlab.connect(url, model)


def test_the_doctor_finds_why_a_served_model_runs_on(smol, tmp_path):
    tokens = [
        text.replace("<|im_end|>", "<|turn_end|>")
        for text in smol.file.metadata["tokenizer.ggml.tokens"]
    ]
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 0}
    changes["tokenizer.chat_template"] = smol.template.source.replace("im_end", "turn_end")
    path = smol.file.with_metadata(changes).save(tmp_path / "m.gguf")
    with peers.llama_server(path) as url:
        run = llmlab.connect(url, path).chat(ASK, temperature=0, max_tokens=12)
    assert run.stop.kind == "limit"
    assert llmlab.diagnose(run).codes[:2] == ["closer-ignored", "closer-not-stop"]
