"""A chat goes to real llama-server's chat route, which parses thoughts and tool calls."""

import pytest

import llmlab
from tests import peers, tiny
from tests.agents import REQUEST, calls_of, reciting
from tests.server.talk import HELLO


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return llmlab.load(reciting().file.save(tmp_path_factory.mktemp("reciter") / "m.gguf"))


@pytest.fixture(scope="module")
def url(model):
    with peers.llama_server(model.file.path, "-np", 1, "-c", 1024) as url:
        yield url


@pytest.mark.slow
@pytest.mark.parametrize("api", ["auto", "openai"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_thought_and_each_call_come_back_whole(url, model, api, is_streamed, tmp_path):
    remote = llmlab.connect(url, model, api=api, alternatives=0)
    body = REQUEST | {"parallel_tool_calls": True, "temperature": 0}
    run = remote.stream(body).result() if is_streamed else remote.chat(body)
    assert calls_of(run.reply) == [
        ("get_weather", {"city": "Oslo"}),
        ("get_weather", {"city": "Rome"}),
    ]
    assert (run.reported["reasoning_content"], run.text) == ("Look it up.", "")
    assert (run.reported["finish_reason"], run.prompt.ids) == (
        "tool_calls",
        model.request(body).ids,
    )
    assert llmlab.Run.load(run.save(tmp_path / "run.json")) == run
    assert "stopped-early" not in llmlab.diagnose(run).codes  # though its text is empty


def test_response_format_binds_the_reply(url):
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes"]}}}
    body = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}}
    run = llmlab.connect(url).chat(body | {"response_format": schema, "max_tokens": 40})
    assert '"yes"' in run.text


def test_the_settings_that_constrain_reach_the_server(url, model):
    remote, off = llmlab.connect(url, model), {"enable_thinking": False}
    assert remote.complete("a", grammar='root ::= "no"').text == "no"
    assert remote.chat(HELLO, variables=off, json_schema={"const": 7}, max_tokens=60).text[0] == "7"
    assert remote.chat(REQUEST, reasoning_budget=2, max_tokens=9).reply.reasoning == "Lo"
    unparsed = remote.chat(REQUEST, tool_choice="none")
    assert unparsed.reply.tool_calls == []  # as the server says, whatever our parser would find
    with pytest.raises(llmlab.LLMLabError, match="ignores a tool_choice that names a tool"):
        remote.chat(REQUEST, tool_choice="get_weather")
    with pytest.raises(llmlab.LLMLabError, match="only beside messages"):
        remote.complete("a", reasoning_budget=2)


def test_a_field_that_the_server_ignores_is_named(url):
    with pytest.warns(llmlab.LLMLabWarning, match="does not read the field temprature"):
        run = llmlab.connect(url).chat({"messages": HELLO, "temprature": 1, "max_tokens": 1})
    assert "Did you mean temperature?" in run.notes[0]


@pytest.mark.slow
def test_router_mode(tmp_path):
    for name, piece in (("first", b"one"), ("second", b"two")):
        tiny.scripted(tmp_path / f"{name}.gguf", [piece])
    url = f"http://127.0.0.1:{(port := peers.free_port())}"
    command = [peers.program("llama-server"), "--models-dir", tmp_path, "--port", port, "-c", 256]
    with peers.serving(list(map(str, command)), f"{url}/health"):
        with pytest.raises(llmlab.LLMLabError, match="first, second"):
            llmlab.connect(url)
        remote = llmlab.connect(url, tmp_path / "second.gguf", name="second")
        runs = remote.chat(HELLO, temperature=0), remote.complete("a", temperature=0)
        assert [(run.text, run.stop.kind) for run in runs] == [("two", "eos")] * 2
        assert (remote.n_ctx, remote.diff(HELLO).first) == (256, None)
