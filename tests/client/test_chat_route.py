"""A chat goes to real llama-server's chat route, which parses thoughts and tool calls."""

import json

import pytest

import llmlab
from tests import peers, tiny
from tests.client.reciter import reciter
from tests.conversations import TOOLS, user
from tests.server.talk import HELLO

REQUEST = {"messages": [user("Weather?")], "tools": TOOLS, "temperature": 0}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'
SCRIPT = "<think>Look it up.</think>" + CALL % "Oslo" + CALL % "Rome"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reciter(tmp_path_factory.mktemp("reciter") / "m.gguf", REQUEST, SCRIPT)


@pytest.fixture(scope="module")
def url(model):
    with peers.llama_server(model.file.path, "-np", 1, "-c", 512) as url:
        yield url


@pytest.mark.slow
@pytest.mark.parametrize("api", ["auto", "openai"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_thought_and_each_call_come_back_whole(url, model, api, is_streamed, tmp_path):
    remote = llmlab.connect(url, model, api=api, alternatives=0)
    body = REQUEST | {"parallel_tool_calls": True}
    run = remote.stream(body).result() if is_streamed else remote.chat(body)
    calls = [call["function"] for call in run.reported["tool_calls"]]
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == [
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
