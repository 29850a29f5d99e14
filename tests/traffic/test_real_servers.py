"""Sessions with real llama-server and real Ollama."""

import json
import random
import subprocess

import pytest

import llmlab
from tests import ollama, peers
from tests.cache.test_llama_server import load
from tests.conversations import user
from tests.server.talk import Client
from tests.traffic import sessions
from tests.traffic.sessions import misses, write_log

pytestmark = pytest.mark.slow
CHAT = "/v1/chat/completions"


def llama_server(model, flags):
    return peers.llama_server(model.file.path, "--cache-ram", 8192, *flags.split())


@pytest.mark.parametrize(
    "flags", ["", "-np 1", "-np 2 -c 8192 --cache-ram 0", "-np 1 --cache-ram 0"]
)
def test_a_replay_has_the_servers_counts_and_the_true_causes(thinker, flags, tmp_path):
    requests, causes = zip(*sessions.faulty(), strict=True)
    with llama_server(thinker, flags) as url, Client(url) as client:
        answers = [client.ask(CHAT, **body, temperature=0) for body in requests]
    assert answers[0]["choices"][0]["message"] == sessions.REPLY
    counts = [answer["timings"]["cache_n"] for answer in answers]
    without_counts = [{"choices": answer["choices"]} for answer in answers]
    rows = [{"request": q, "response": a} for q, a in zip(requests, without_counts, strict=True)]
    for log in (requests, rows):
        traffic = llmlab.replay(write_log(tmp_path, log), thinker, server=flags)
        assert [request.cache.reused for request in traffic.requests] == counts
    assert [request.conversation for request in traffic.requests] == [1, 1, 2, 1, 2, 1, 1, 2]
    assert "reasoning-dropped" in [finding.code for finding in traffic.requests[-1].findings]
    if flags == "-np 1 --cache-ram 0":  # the two chats push each other out
        assert traffic.requests[4].cache.cause == "evicted"
        assert "Another request had taken" in misses(traffic.requests[4])[0]
        return
    for request, cause in zip(traffic.requests, causes, strict=True):
        assert [cause in each for each in misses(request)] == [True] * bool(cause)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("qwen35", ""), ("lfm2", "-np 1"), ("gemma4 small", "-np 2 -c 8192"), ("llama", "-np 3 -kvu")],
)
def test_the_counts_hold_while_three_texts_grow_and_are_edited(name, flags, tmp_path):
    model, rng, rows, counts = load(name, tmp_path), random.Random(1), [], []
    texts = [f"{n} " + "".join(rng.choices("ABCDEFG", k=300)) for n in range(3)]
    with llama_server(model, flags) as url, Client(url) as client:
        for _ in range(24):
            text = texts[which := rng.randrange(3)]
            text = text[: rng.randrange(len(text))] if rng.random() < 0.3 else text
            body = {"prompt": text + "".join(rng.choices("HIJK", k=rng.randrange(5, 150)))}
            answer = client.ask(**body, n_predict=3, grammar="root ::= [X-Z]+", ignore_eos=True)
            texts[which] = body["prompt"] + answer["content"]
            counts.append(answer["timings"]["cache_n"])
            rows.append({"request": body, "response": answer})
    traffic = llmlab.replay(write_log(tmp_path, rows), model, server=flags)
    assert [request.forecast for request in traffic.requests] == counts
    assert sum(count > 0 for count in counts) > 12


def test_a_verbose_log_gives_the_requests_of_every_api(thinker, tmp_path):
    log, port = tmp_path / "server.log", peers.free_port()
    command = (
        f"{peers.program('llama-server')} -m {thinker.file.path} -v --port {port} --log-file {log}"
    )
    first, second = (sessions.chat(n, temperature=0) for n in (1, 2))
    opening, asks, _, again = second["messages"]
    blocks = [
        {"type": "thinking", "thinking": sessions.THOUGHT},
        {"type": "text", "text": sessions.ANSWER},
    ]
    anthropic = {"system": opening["content"], "max_tokens": 99, "temperature": 0}
    anthropic["messages"] = [asks, {"role": "assistant", "content": blocks}, again]
    url = f"http://127.0.0.1:{port}"
    with (
        peers.serving(command.split(), f"{url}/health", stdout=subprocess.DEVNULL),
        Client(url) as client,
    ):
        answers = [client.post(CHAT, content=json.dumps(first, indent=2)).json()]
        client.post("/tokenize", json={"content": "no request"})
        answers += [client.ask(CHAT, **second, stream=True)[-2]]
        client.post("/v1/messages", json=anthropic | {"stream": True})
        client.post(
            "/v1/responses",
            json={"instructions": opening["content"], "input": [asks], "temperature": 0},
        )
        client.get("/health")
        client.post("/tokenize", json={"content": "so that the last is logged"})
    traffic = llmlab.replay(log, thinker)
    assert (traffic.requests.total, traffic.unread, traffic.codes) == (4, [], [])
    assert [r.cache.reused for r in traffic.requests[:2]] == [
        a["timings"]["cache_n"] for a in answers
    ]
    for request in traffic.requests:
        assert (request.counts.prompt, request.counts.reused) == (request.length, request.forecast)
        assert request.reply.message["reasoning_content"] == sessions.THOUGHT


@pytest.mark.parametrize("has_header", [False, True])
def test_the_proxy_explains_llama_server_with_or_without_a_header(thinker, has_header, tmp_path):
    requests, causes = zip(*sessions.faulty(), strict=True)
    with (
        peers.llama_server(thinker.file.path, "--cache-ram", 8192, "--api-key", "sesame") as url,
        llmlab.proxy(f"{url}/v1", thinker if has_header else None, log=tmp_path / "log") as proxy,
        Client(proxy.url, headers={"authorization": "Bearer sesame"}) as client,
    ):
        for number, body in enumerate(requests):
            client.ask(CHAT, **body, temperature=0, stream=number % 2 == 1)
        proxy.wait(len(requests))
        assert (
            proxy.requests[1].prompt.tokens == thinker.request(requests[1]).tokens or not has_header
        )
        assert [(t.id, t.path) for t in proxy.requests[1].prompt.tokens] == [
            (t.id, t.path) for t in thinker.request(requests[1]).tokens
        ]
    for traffic in (proxy, llmlab.replay(tmp_path / "log", thinker)):
        for request, cause in zip(traffic.requests, causes, strict=True):
            assert (request.counts.reused, request.counts.prompt) == (
                request.forecast,
                request.length,
            )
            assert [cause in each for each in misses(request)] == [True] * bool(cause)
    assert "sesame" not in (tmp_path / "log").read_text()


def test_the_proxy_asks_ollama_for_its_model_and_sees_what_it_drops(thinker, tmp_path):
    template = "{{ range .Messages }}{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}assistant\n"
    with ollama.running(tmp_path) as real:
        real.create(
            "mine", f'FROM {thinker.file.path}\nTEMPLATE """{template}"""\nPARAMETER num_ctx 512'
        )
        with llmlab.proxy(real.url) as proxy, Client(proxy.url) as client:
            short, long = ({"model": "mine", "messages": sessions.history(n)} for n in (2, 9))
            client.post(
                "/api/chat", json=short | {"messages": [user("hi")], "options": {"temperature": 0}}
            )
            client.post(CHAT, json=long | {"options": {"num_ctx": 8192}, "max_tokens": 2})
            client.post("/api/chat", json=long | {"options": {"num_ctx": 2048, "num_predict": 2}})
            proxy.wait(3)
    assert [request.counts.prompt for request in proxy.requests] == [
        r.length for r in proxy.requests
    ]
    codes = [{finding.code for finding in request.findings} for request in proxy.requests]
    assert ["prompt-truncated" in each for each in codes] == [False, True, False]
    assert any("PARAMETER num_ctx 8192" in finding.fix for finding in proxy.requests[1].findings)
    assert [request.ending for request in proxy.requests] == ["stop", "length", "length"]
