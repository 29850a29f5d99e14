"""Thoughts, tool calls and constraints over HTTP, beside real llama-server."""

import json

import pytest

import llmlab
from llmlab.parsing.reported import received, reported_reply
from tests import peers
from tests.agents import CALL, REQUEST, SCRIPT, TEMPLATE, TOOLS, calls_of, reciting
from tests.parsing.writing import ASKS, written
from tests.server.talk import HELLO, Client, served

FORMATS = [
    *("Qwen-Qwen3-0.6B", "Qwen3-Coder", "Qwen3.5-4B", "GLM-4.6", "MiniMax-M2", "Kimi-K2-Instruct"),
    *("google-gemma-4-31B-it", "openai-gpt-oss-120b", "meta-llama-Llama-3.3-70B-Instruct"),
    *("mistralai-Ministral-3-14B-Reasoning-2512", "LFM2.5-8B-A1B", "deepseek-ai-DeepSeek-V3.1"),
]


def outcome(client, body, **more):
    """The message, less ids and outer spaces, and the finish reason."""
    answer = client.chat(**body, temperature=0, **more)
    got = received(
        [event for event in answer if event != "[DONE]"] if more.get("stream") else answer
    )
    reply = reported_reply(got.message)
    assert all(call.id for call in reply.tool_calls)
    return reply.content.strip(), reply.reasoning.strip(), calls_of(reply), got.reason


@pytest.mark.parametrize("name", FORMATS)
def test_the_message_is_llama_servers(corpus, name, tmp_path):
    template = llmlab.Template((corpus / "templates" / f"{name}.jinja").read_text())
    arguments = {"city": 'São "007"', "days": 3}
    call = {
        "id": "abcdefgh0",
        "type": "function",
        "function": {"name": "get_weather", "arguments": arguments},
    }
    thinks = {"role": "assistant", "content": "", "reasoning_content": "Hmm. Yes."}
    for message in (thinks | {"tool_calls": [call]}, thinks | {"content": "It is mild."}):
        prompt, text = written(template, message, TOOLS)
        ends = [span.start for span in prompt.parse(text).spans if span.kind == "end"]
        body = {"messages": [ASKS], "tools": TOOLS}
        model = reciting(text[: min(ends, default=None)], body, template)
        path = model.file.save(tmp_path / "m.gguf", overwrite=True)
        with peers.llama_server(path, "-np", 1, "-c", 0) as url, Client(url) as client:
            theirs = outcome(client, body)
        wanted = [("get_weather", arguments)] * ("tool_calls" in message)
        assert (theirs[0], theirs[2]) == (message["content"], wanted)
        with served(model, slots=1, n_ctx=10**6) as (_, client):
            assert outcome(client, body) == outcome(client, body, stream=True) == theirs


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_openai_client_completes_a_tool_loop(is_streamed):
    openai = peers.module("openai")
    first = "<think>Look it up.</think>" + CALL % "Oslo"
    called = llmlab.reciter(TEMPLATE, []).request(REQUEST).parse(first).message
    then = [*REQUEST["messages"], called, {"role": "tool", "content": "Rain."}]
    model = llmlab.reciter(
        TEMPLATE, [(REQUEST, first), (REQUEST | {"messages": then}, "It rains.")]
    )
    with (
        served(model, slots=1) as (server, _),
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="x") as api,
    ):

        def ask(messages):
            asked = {"model": "m", "messages": messages, "tools": TOOLS, "temperature": 0}
            if not is_streamed:
                return api.chat.completions.create(**asked).choices[0]
            state = peers.module("openai.lib.streaming.chat").ChatCompletionStreamState()
            for chunk in api.chat.completions.create(**asked, stream=True):
                state.handle_chunk(chunk)
            return state.get_final_completion().choices[0]

        choice = ask(REQUEST["messages"])
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.reasoning_content) == (
            "tool_calls",
            "Look it up.",
        )
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "get_weather",
            {"city": "Oslo"},
        )
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
        choice = ask([*REQUEST["messages"], choice.message, result])
        assert (choice.message.content, choice.finish_reason) == ("It rains.", "stop")
        assert server.context.runs[-1].cache.cause == "extended"


@pytest.mark.parametrize("stream", [False, True])
def test_each_field_changes_the_message(start, stream):
    _, client = start(reciting(), slots=1)
    oslo, rome = (("get_weather", {"city": city}) for city in ("Oslo", "Rome"))
    calls = SCRIPT.partition("</think>")[2]
    for fields, wanted in [
        ({}, ("", "Look it up.", [oslo, rome], "tool_calls")),
        ({"parallel_tool_calls": False}, ("", "Look it up.", [oslo], "tool_calls")),
        ({"tool_choice": "none"}, (calls, "Look it up.", [], "stop")),
        (
            {"reasoning_format": "none"},
            ("<think>Look it up.</think>", "", [oslo, rome], "tool_calls"),
        ),
        ({"max_tokens": 5}, ("", "Look", [], "length")),
        ({"max_tokens": 20}, (calls[:17], "Look it up.", [], "length")),
        ({"thinking_budget_tokens": 2, "max_tokens": 4}, ("", "Lo", [], "length")),
    ]:
        assert outcome(client, REQUEST | fields, stream=stream) == wanted, fields


def test_a_requests_constraint_replaces_the_servers(start):
    _, client = start(grammar='root ::= "no"')
    assert client.ask(prompt="a")["content"] == "no"
    assert client.ask(prompt="a", grammar='root ::= "si"')["content"] == "si"
    seven = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    for fields in ({"json_schema": {"const": 7}}, {"response_format": seven}):
        assert client.chat(**fields)["choices"][0]["message"]["content"].strip() == "7"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"grammar": 'root ::= "a"\nb ::= ('}, "line 2"),
        ({"json_schema": {"properties": {"a": {"type": "text"}}}}, "json_schema.properties.a"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "only one"),
        ({"tool_choice": "required"}, "no tools"),
        ({"reasoning_format": "deepsek"}, "deepseek"),
    ],
)
def test_a_constraint_that_cannot_be_used_is_refused(client, fields, words):
    error = client.refusal("/v1/chat/completions", messages=HELLO, **fields)
    assert (error["code"], words in error["message"]) == (400, True), error
