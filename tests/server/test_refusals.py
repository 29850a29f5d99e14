import json

import pytest

import llmlab
from llmlab.server.fields import LACKING
from tests.server.talk import HELLO

CHAT = "/v1/chat/completions"
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", None), ("prompt", ""), ("prompt", []), ("prompt", 5), ("prompt", [1.5]),
        ("prompt", [10**6]), ("prompt", {"a": 1}), ("prompt", "\ud800"), ("prompt", [[True]]),
        ("stream", "yes"), ("n_predict", "5"), ("n_predict", 1.5), ("max_tokens", -2), ("n", 0),
        ("n", 10**9), ("temperature", "hot"), ("temperature", -1), ("temperature", float("nan")),
        ("top_p", True), ("top_k", [1]), ("seed", "a"), ("stop", 5), ("stop", [5]), ("stop", {"a": 1}),
        ("stop", [str(n) for n in range(257)]), ("stop", "x" * 4097), ("n_probs", 21),
        ("logit_bias", [[10**6, 1]]), ("logit_bias", "a"), ("samplers", ["nope"]), ("id_slot", "a"),
        ("cache_prompt", 1), ("system_prompt", 5), ("stream_options", 5), ("response_fields", "a"),
        ("samplers", {"a": 1}), ("samplers", "k" * 65), ("dry_sequence_breakers", 5), ("mirostat", 10**400),
    ],
    ids=lambda value: ascii(value)[:20],
)  # fmt: skip
def test_a_wrong_field_is_named(client, field, value):
    error = client.refusal(**{"prompt": "a", field: value})
    assert (error["code"], error["type"]) == (400, "invalid_request_error")
    assert field in error["message"]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0]"),
        ({"messages": HELLO * 10_001}, "limit is 10,000"),
        ({"messages": IMAGE}, "no projector"),
        ({"messages": HELLO, "tools": [5]}, "tools.0"),
        ({"messages": HELLO, "tools": [{"a": json.loads("[" * 600 + "]" * 600)}]}, "nested"),
        ({"messages": HELLO, "top_logprobs": 2}, "logprobs"),
        ({"messages": HELLO, "chat_template_kwargs": {"parse_special": True}}, "parse_special"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_wrong_chats(client, body, said):
    error = client.refusal(CHAT, **body)
    assert (error["code"], said in error["message"]) == (400, True), error


@pytest.mark.parametrize("field", LACKING)
def test_a_feature_that_we_lack_is_refused_unless_it_is_off(client, field):
    assert field in client.refusal(CHAT, messages=HELLO, **{field: "on"})["message"]
    for off in LACKING[field][1]:
        client.chat(max_tokens=0, **{field: off})


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[1]", b"\xff\xfe{", b"[" * 10**6], ids=lambda b: str(b[:4])
)
@pytest.mark.parametrize("path", ["/completion", "/tokenize"])
def test_bad_json(client, path, body):
    response = client.post(path, content=body)
    assert (response.status_code, "JSON" in response.json()["error"]["message"]) == (400, True)


def test_a_body_as_tools_really_send_it(client):
    body = json.dumps(
        {"prompt": "a", "n_predict": 2.0, "top_k": 40.0, "stop": None, "ignore_eos": True}
    )
    assert (
        client.post("/completion", content=body.encode("utf-8-sig")).json()["tokens_predicted"] == 2
    )


def test_a_prompt_that_is_too_long_gives_both_sizes(client, monkeypatch):
    error = client.refusal(prompt="a" * 300)
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == (
        "exceed_context_size_error",
        300,
        256,
    )
    assert error["message"].startswith("prompt: ")
    monkeypatch.setattr(
        "llmlab.tokenizer.tokenizer.Tokenizer._fragments", None
    )  # it never gets there
    error = client.refusal(CHAT, messages=[{"role": "user", "content": "a" * 2**21}])
    assert (error["type"], error["message"][:8]) == ("exceed_context_size_error", "messages")


@pytest.mark.slow
@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_that_is_too_large(client, chunked):
    parts = [b" " * 2**20] * 32 + [b"{}"]
    response = client.post("/completion", content=iter(parts) if chunked else b"".join(parts))
    assert (response.status_code, "33,554,432" in response.text) == (413, True)
    assert client.post("/tokenize", content=b"".join(parts)[2:]).json() == {"tokens": []}


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_at_the_first_token_has_its_own_status(client, model, stream):
    bans = [[id, False] for id in range(len(model.tokenizer))]
    error = client.refusal(prompt="a", logit_bias=bans, stream=stream)
    assert (error["code"], "logit_bias" in error["message"]) == (400, True)


def test_a_later_error_is_an_event_and_ends_no_other_request(start):
    def fussy(candidates, history):
        if len(history) == 3:
            raise RuntimeError("not today")
        return candidates

    server, client = start(samplers=[fussy], ignore_eos=True)
    *chunks, last = client.ask(prompt="a", stream=True)
    assert (len(chunks), last["error"]["code"], "not today" in last["error"]["message"]) == (
        2,
        500,
        True,
    )
    assert client.ask(prompt="abcd", n_predict=2)["tokens_predicted"] == 2
    assert [exchange.status for exchange in server.requests] == [500, 200]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "/v1/v1/chat/completions", 404),
        ("GET", "/completion", 405),
        ("POST", "/v1/embeddings", 501),
        ("POST", "/props", 501),
    ],
)
def test_other_routes(client, method, path, status):
    assert client.request(method, path).json()["error"]["code"] == status


def test_a_key_guards_all_but_health_and_models(start):
    server, client = start(api_key=["one", "two"])
    paths = ["/health", "/v1/models", "/props", "/slots", "/metrics"]
    assert [client.get(path).status_code for path in paths] == [200, 200, 401, 401, 401]
    assert client.refusal(prompt="secret")["type"] == "authentication_error"
    assert (server.requests[-1].status, server.requests[-1].body) == (401, "")
    keys = [
        ("authorization", "Bearer two"),
        ("x-api-key", "one"),
        ("authorization", "Bearer on"),
        ("x-api-key", b"\xe9"),
    ]
    assert [client.get("/slots", headers=[key]).status_code for key in keys] == [200, 200, 401, 401]


def test_no_web_page_may_call_unless_it_is_listed(start):
    page, body = {"origin": "http://app.test"}, {"prompt": "a", "n_predict": 1}
    server, client = start()
    assert server.url.startswith("http://127.0.0.1:")
    response = client.post("/completion", json=body, headers=page)
    assert (response.status_code, server.runs) == (403, [])
    assert "access-control-allow-origin" not in response.headers
    _, client = start(cors_origins="http://app.test")
    before = client.options("/completion", headers=page | {"access-control-request-method": "POST"})
    for response in (before, client.post("/completion", json=body, headers=page)):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (
            200,
            page["origin"],
        )
    assert client.get("/props", headers={"origin": "http://other.test"}).status_code == 403


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": ""},
        {"api_key": []},
        {"system_prompt": "a" * 3000},
        {"port": -1},
        {"queue": -1},
        {"temprature": 1},
        {"slots": 0},
        {"host": ""},
    ],
)
def test_wrong_options(model, options):
    with pytest.raises(llmlab.LLMLabError, match=next(iter(options))):
        llmlab.serve(model, **{"port": 0} | options)


@pytest.mark.slow
def test_a_port_is_one_servers_until_it_stops(start, model):
    server, _ = start()
    port = int(server.url.rpartition(":")[2])
    with pytest.raises(llmlab.LLMLabError, match="Stop the server that has it"):
        llmlab.serve(model, port=port)
    server.stop()
    with llmlab.serve(model, port=port) as again:
        assert again.url == server.url
