"""/v1/responses and /v1/messages, through their makers' clients and beside llama-server."""

import json
from contextlib import contextmanager

import anthropic
import openai
import pytest

import llmlab
from tests import agents, peers
from tests.conversations import user
from tests.server.talk import Client, served

pytestmark = pytest.mark.slow
FUNCTION = agents.TOOLS[0]["function"]
CALLS = [{"city": "Oslo"}, {"city": "Rome"}]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    script = [(agents.REQUEST, agents.SCRIPT.replace("</think>", "</think>Looking."))]
    model = llmlab.reciter(agents.TEMPLATE.replace("t.function", "t"), script, 2048)
    return llmlab.load(model.file.save(tmp_path_factory.mktemp("apis") / "m.gguf"))


@contextmanager
def both(model):
    with served(model, n_ctx=2048) as (server, _), peers.llama_server(model.file.path) as theirs:
        yield server.url, theirs


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    skipped = ("id", "call_id", "status", "parsed", "parsed_arguments", "parsed_output")
    if isinstance(value, dict):
        return {k: without_ids(v) for k, v in value.items() if k not in skipped and v is not None}
    return json.loads(value) if str(value).startswith("{") else value


def anthropics_loop(url):
    tools = [
        {
            "name": FUNCTION["name"],
            "description": FUNCTION["description"],
            "input_schema": FUNCTION["parameters"],
        }
    ]
    asked = {"model": "m", "max_tokens": 400, "tools": tools, "messages": [user("Weather?")]}
    asked["extra_body"] = {"temperature": 0}
    with anthropic.Anthropic(base_url=url, api_key="none") as client:
        whole = client.messages.create(**asked)
        with client.messages.stream(**asked) as stream:
            streamed = stream.get_final_message()
        results = [
            {"type": "tool_result", "tool_use_id": b.id, "content": "5"} for b in whole.content[2:]
        ]
        messages = [
            *asked["messages"],
            {"role": "assistant", "content": whole.content},
            user(results),
        ]
        length = client.messages.count_tokens(
            model="m", system="Be brief.", tools=tools, messages=messages
        )
    replies = [
        each.model_dump(include={"content", "stop_reason", "usage"}) for each in (whole, streamed)
    ]
    return without_ids(replies), length.input_tokens


def test_anthropics_client_gets_what_llama_server_gives_it(reciter):
    with both(reciter) as urls:
        ours, theirs = map(anthropics_loop, urls)
    assert ours == theirs
    assert [block.get("input") for block in ours[0][1]["content"]] == [None, None, *CALLS]


def openais_loop(url):
    asked = {"model": "m", "temperature": 0, "tools": [{"type": "function", **FUNCTION}]}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        whole = client.responses.create(input="Weather?", **asked)
        *events, last = client.responses.create(input="Weather?", stream=True, **asked)
        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": "5"}
            for c in whole.output[2:]
        ]
        items = [user("Weather?"), *whole.output, *results]
        length = client.responses.create(
            input=items, instructions="Be brief.", max_output_tokens=1, **asked
        )
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    replies = [each.model_dump(include={"output", "usage"}) for each in (whole, last.response)]
    return without_ids(replies), text, length.usage.input_tokens


def test_openais_client_gets_what_llama_server_gives_it(reciter):
    with both(reciter) as urls:
        ours, theirs = map(openais_loop, urls)
    assert ours == theirs
    assert [item.get("arguments") for item in ours[0][1]["output"]] == [None, None, *CALLS]


def test_openais_stream_helper_follows_the_events(reciter):
    tools = [{"type": "function", **FUNCTION}]
    with (
        served(reciter, n_ctx=2048) as (server, _),
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
        client.responses.stream(model="m", input="Weather?", tools=tools, temperature=0) as stream,
    ):
        assert stream.get_final_response().output_text == "Looking."


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_the_doctor_reads_their_requests_and_responses(reciter, route, stream):
    tool = {"name": FUNCTION["name"], "description": FUNCTION["description"]}
    body = {
        "messages": [user("Weather?")],
        "tools": [tool | {"input_schema": FUNCTION["parameters"]}],
    }
    if route == "/v1/responses":
        body = {"input": "Weather?", "tools": [{"type": "function", **FUNCTION}]}
    with served(reciter, n_ctx=2048) as (server, _), Client(server.url) as client:
        text = client.post(route, json=body | {"stream": stream, "temperature": 0}).text
    facts = llmlab.diagnose(reciter, request=body, reply=text).facts
    assert "11 characters of thought, 8 of content, and 2 tool calls" in facts[0]


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/responses", {}, "lacks the field 'input'"),
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, "whole chat"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
        ("/v1/responses", {"input": "a", "n": 2}, "one reply"),
        ("/v1/messages", {"messages": [5]}, "wrong type"),
        ("/v1/messages", {"messages": [user([{"type": "image", "source": {}}])]}, "no projector"),
    ],
)
def test_a_request_that_cannot_be_answered_says_why(client, route, body, words):
    error = client.refusal(route, **body)
    assert (error["code"], words in error["message"]) == (400, True)
