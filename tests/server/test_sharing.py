"""Many clients, and one set of slots."""

import gc
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import llmlab
from llmlab.bench import load
from tests.server.talk import ENDLESS, HELLO, until


@contextmanager
def asking(server, **body):
    """A client that sends a request, reads nothing, and leaves at the end of the block."""
    data, before = json.dumps(body).encode(), server.under_way
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as line:
        line.sendall(
            b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
            % (len(data), data)
        )
        until(lambda: server.under_way > before)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_gets_503_and_a_client_that_leaves_frees_its_place(start, stream):
    server, client = start(slots=2, queue=1, n_ctx=64, context_shift=True)
    with ExitStack() as seated:
        for _ in range(2):
            seated.enter_context(asking(server, **ENDLESS | {"stream": stream}))
        until(lambda: client.metrics()["requests_processing"] == 2)
        with asking(server, **ENDLESS | {"stream": stream}):
            assert client.metrics()["requests_deferred"] == 1
            assert client.refusal(prompt="a")["type"] == "unavailable_error"
            assert [slot["is_processing"] for slot in client.get("/slots").json()] == [True, True]
        until(lambda: server.runs)
        assert (server.runs[0].stop.kind, server.runs[0].cache.slot) == ("cancelled", None)
    until(lambda: len(server.runs) == 3)
    assert {run.stop.kind for run in server.runs} == {"cancelled"}
    assert client.ask(prompt="a", n_predict=1)["tokens_predicted"] == 1


def test_a_new_request_joins_the_passes_of_one_under_way(start, passes):
    server, client = start(slots=2, n_ctx=64, context_shift=True)
    with asking(server, **ENDLESS):
        until(lambda: len(passes) > 1)
        client.ask(prompt="abcde", n_predict=4, ignore_eos=True)
    assert [len(ids) for ids in passes[1:] if len(ids) > 1] == [6, 2, 2, 2]


def test_stopping_tells_those_under_way(start):
    server, client = start(n_ctx=64, context_shift=True)
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(client.refusal, **ENDLESS | {"stream": False})
        streamed = pool.submit(client.ask, **ENDLESS)
        until(
            lambda: (
                sum(
                    "next_token" in s and s["next_token"][0]["n_decoded"] > 0
                    for s in client.get("/slots").json()
                )
                == 2
            )
        )
        server.stop()
    assert whole.result()["code"] == streamed.result()[-1]["error"]["code"] == 503


def test_the_system_prompt_is_evaluated_once_and_locked(start, passes):
    server, client = start(system_prompt="RULES. ", max_tokens=1)
    replies = [client.ask(prompt="a", id_slot=slot) for slot in range(4)]
    assert [reply["timings"]["cache_n"] for reply in replies] == [7] * 4
    assert list(map(len, passes)) == [7, 1, 1, 1, 1]
    for other in ("OTHER", ""):
        assert client.refusal(prompt="a", system_prompt=other)["type"] == "permission_error"
    client.ask(prompt="a", system_prompt="RULES. ")
    client.chat([{"role": "system", "content": "mine"}, *HELLO])
    client.chat()
    own, next_one = (run.prompt.text for run in server.runs[-2:])
    assert own.startswith("RULES. <|im_start|>system\nmine")
    assert next_one.startswith("RULES. <|im_start|>user\nhello")


@pytest.mark.slow
def test_when_it_may_change_those_under_way_and_in_the_queue_keep_the_old(start):
    options = {"system_prompt": "OLD ", "can_modify_system_prompt": True, "context_shift": True}
    server, client = start(slots=2, n_ctx=64, **options)
    with asking(server, **ENDLESS, id_slot=0), asking(server, **ENDLESS, id_slot=0):
        assert client.refusal(prompt="a", system_prompt="BAD ", top_k="x")["code"] == 400
        assert "system_prompt" in client.refusal(prompt="a", system_prompt="x" * 99)["message"]
        assert server.context.shared_prefix == "OLD "
        client.ask(prompt="a", n_predict=1, system_prompt="NEW ")
        client.ask(prompt="b", n_predict=1)
    until(lambda: len(server.runs) == 4)
    assert [run.prompt.text for run in server.runs] == ["NEW a", "NEW b", "OLD hello", "OLD hello"]


def test_no_route_shows_one_clients_words_to_another(start):
    server, client = start(slots=2, n_ctx=64, context_shift=True, system_prompt="secret ")
    private = {"prompt": "secret", "stop": "secret", "dry_sequence_breakers": ["secret"]}
    client.ask(**private, n_predict=3, id_slot=0)
    with asking(server, **ENDLESS | private, id_slot=1):
        seen = [client.get(path).text for path in ("/slots", "/props", "/metrics", "/v1/models")]
        seen += [
            client.ask(prompt="s", n_predict=1, id_slot=0),
            client.ask("/apply-template", messages=HELLO),
        ]
    assert "secret" not in str(seen)


def test_metrics_count_what_was_done(start):
    _, client = start(slots=2, n_ctx=100, ignore_eos=True)
    client.ask(prompt="abcdefgh", n_predict=3)
    client.ask(prompt="abcdefgX", n_predict=5)
    metrics = client.metrics()
    names = (
        "prompt_tokens_total",
        "tokens_predicted_total",
        "n_decode_total",
        "kv_cache_usage_ratio",
    )
    assert [metrics[name] for name in names] == [9, 8, 8, 12 / 200]
    assert metrics["prompt_tokens_seconds"] == pytest.approx(9 / metrics["prompt_seconds_total"])
    assert metrics["predicted_tokens_seconds"] == pytest.approx(
        6 / metrics["tokens_predicted_seconds_total"]
    )


@pytest.mark.slow
def test_only_the_last_few_requests_are_kept(start):
    server, client = start(keep=5)
    counts = []
    for _ in range(2):
        for _ in range(40):
            client.ask(prompt="a", n_predict=1, stream=True)
        gc.collect()
        counts.append(sum(type(each) is llmlab.Run for each in gc.get_objects()))
    assert (list(server.requests.numbered()), counts[1] <= counts[0]) == (
        [76, 77, 78, 79, 80],
        True,
    )


def test_a_follower_that_fails_stops_nothing(start, caplog):
    class Broken:
        def hear(self):
            raise RuntimeError

    server, client = start()
    broken = Broken()
    server.requests.follow(broken.hear)
    assert client.ask(prompt="a", n_predict=1)["tokens_predicted"] == 1
    assert "follower" in caplog.text


@pytest.mark.slow
@pytest.mark.thorough
def test_of_a_thousand_requests_some_abandoned_none_fails_or_mixes():
    assert [result.ours for result in load.soak_test("numpy")][:4] == [800, 200, 0, 0]


def test_a_fault_in_the_loop_itself_fails_requests_and_not_the_server(start, monkeypatch):
    server, client = start(keep=2)
    with monkeypatch.context() as patch:
        patch.setattr("llmlab.engine.slots.explain_reuse", None)
        assert client.refusal(prompt="a")["code"] == 500
    for _ in range(3):
        assert client.ask(prompt="a", n_predict=1)["tokens_predicted"] == 1
    assert (server.under_way, len(server.context.runs)) == (0, 2)
