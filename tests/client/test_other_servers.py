"""A stand-in that writes what vLLM's and OpenAI's references describe, and that can break."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import llmlab
from llmlab.views.static import static_html
from tests import peers, tiny
from tests.server.talk import HELLO, served


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        size = int(self.headers.get("content-length", 0))
        self.server.given[self.path] = given = json.loads(self.rfile.read(size) or "null")
        reply = self.server.routes.get(self.path, (404, {"detail": "Not Found"}))
        reply = reply(given) if callable(reply) else reply
        status, body = reply if isinstance(reply, tuple) else (200, reply)
        self.send_response(status)
        if isinstance(body, list) and body[-1] == "cut":
            self.send_header("content-length", "9999")
        self.end_headers()
        if not isinstance(body, list):
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())
        for event in body if isinstance(body, list) else ():
            if event == "hang":
                self.server.done.wait()
            elif event != "cut":
                text = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
                self.wfile.write(f": ping\r\n\r\ndata: {text}\r\n\r\n".encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def fake():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.done = f"http://127.0.0.1:{server.server_port}", threading.Event()
        server.routes, server.given = {"/v1/models": {"data": [{"id": "big"}]}}, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


CHAT = "/v1/chat/completions"


def chunk(text=None, finish_reason=None, **more):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish_reason, **more}]}


def usage(prompt, reply):
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": reply}}


@pytest.mark.slow
def test_a_server_that_reports_only_text(fake, tmp_path):
    fake.routes[CHAT] = [chunk(), chunk("<b>\u2028"), chunk("ho", "length"), usage(9, 5), "[DONE]"]
    run = (
        llmlab.connect(fake.url.removeprefix("http://") + CHAT).stream(HELLO, max_tokens=5).result()
    )
    assert (run.text, run.ids, run.stop.kind, run.length) == ("<b>\u2028ho", [-1, -1], "limit", 5)
    assert (run.cache.reused, run.sampling, math.isnan(run.steps[0].logprob)) == (None, None, True)
    assert llmlab.Run.load(run.save(tmp_path / "run.json")) == run
    for thing in (run, run.stopping, run.steps[0], run.prompt):
        page = static_html(thing)
        assert ("unknown" in page.partition("</style>")[2], "nan" in page, "<b>\u2028" in page) == (
            True,
            False,
            False,
        )
    report = llmlab.diagnose(run)
    assert (report.codes, "not all could be checked" in report.summary) == ([], True)
    assert all(word in report.notes[-1] for word in ("model's file", "samplers", "control tokens"))
    with pytest.raises(llmlab.LLMLabError, match="own logits"):
        run.trace()
    for refused in (
        lambda r: r.chat(HELLO, top_k=3),
        lambda r: r.prompt(HELLO),
        lambda r: r.diff(HELLO),
    ):
        with pytest.raises(llmlab.LLMLabError, match=r"top_k|no way to ask|header"):
            refused(llmlab.connect(fake.url))


def test_a_header_gives_ids_and_notices_another_prompt(fake, model):
    entry = {
        "token": "hello",
        "logprob": -0.5,
        "top_logprobs": [{"token": "<|im_end|>", "logprob": -1}],
    }
    fake.routes[CHAT] = [chunk("hello", "stop", logprobs={"content": [entry]}), usage(99, 2)]
    with pytest.warns(llmlab.LLMLabWarning, match="counted 99 tokens"):
        run = llmlab.connect(fake.url, model).stream(HELLO, extra={"user": "me"}).result()
    assert (run.ids, run.stop.kind) == (model.tokenizer.encode("hello"), "eos")
    assert run.steps[0].stop_probability == pytest.approx(math.exp(-1))
    assert "the server's own prompt, which it does not show" in str(llmlab.diagnose(run))
    assert fake.given[CHAT]["user"] == "me"


def test_vllm(fake, model):
    ours = model.prompt(HELLO)
    old = {
        "tokens": ["a", "b"],
        "token_logprobs": [-1.0, -2.0],
        "top_logprobs": [{"a": -1.0}, None],
    }
    choice = {"text": "a", "logprobs": old, "token_ids": [68, 69], "finish_reason": "stop"}
    fake.routes |= {
        "/v1/models": {"data": [{"id": "big", "owned_by": "vllm", "max_model_len": 99}]},
        "/tokenize": {"tokens": [0, *ours.ids]},
        "/detokenize": {"prompt": f"<|endoftext|>{ours.text}"},
        "/v1/completions": {"choices": [choice | {"stop_reason": "b"}]},
    }
    remote = llmlab.connect(fake.url, model)
    assert [token.id for token in remote.diff(HELLO).first] == [1, 0]
    run = remote.complete(ours, stop="b", repeat_penalty=1.1, top_k=5, logit_bias={7: False})
    assert (run.text, run.ids, run.stop.word, remote.n_ctx) == ("a", [68, 69], "b", 99)
    sent = {
        "prompt": ours.ids,
        "repetition_penalty": 1.1,
        "logit_bias": {"7": -100},
        "max_tokens": 99 - len(ours.ids),  # the room that is left, or vLLM would stop at 16
    }
    assert sent.items() <= fake.given["/v1/completions"].items()


def test_chunks_are_not_counted_as_tokens_nor_a_limit_blamed_in_vain(fake, tmp_path):
    remote = llmlab.connect(f"{fake.url}/v1/models")
    fake.routes[CHAT] = [chunk("one two"), chunk(" three", "length")]
    run = remote.stream(HELLO, max_tokens=3).result()
    assert (run.length, "unknown number" in run.why_stopped) == (None, True)
    entries = [{"id": 5, "token": text, "logprob": -1} for text in ("a", "b")]
    choice = {
        "message": {"content": "ab"},
        "logprobs": {"content": entries},
        "finish_reason": "length",
    }
    fake.routes[CHAT] = usage(1, 9) | {"choices": [choice]}
    run = remote.chat(HELLO, max_tokens=500)
    assert ("server's own limit" in run.why_stopped, [s.text for s in run.steps]) == (
        True,
        ["a", "b"],
    )
    assert "some tokens are unknown" in static_html(run)
    assert llmlab.Run.load(run.save(tmp_path / "run.json")) == run


@pytest.mark.slow
def test_what_our_own_server_does_not_say_is_not_made_up(tmp_path):
    model = tiny.scripted(tmp_path / "m.gguf", [b"a", b"\xe2\x82", b"\xac", b"###"])
    with served(model, stop="###", temperature=0) as (server, _):
        assert llmlab.connect(server.url, api="openai").chat(HELLO).stop.kind == "unknown"
        run = llmlab.connect(server.url, alternatives=0).chat(HELLO)
        with pytest.raises(llmlab.LLMLabError, match="extra cannot have n"):
            llmlab.connect(server.url).chat(HELLO, extra={"n": 2})
    assert [step.token.piece for step in run.steps] == [b"a", b"", b"", b"###"]
    assert "".join(step.text for step in run.steps) == run.text == "a€"


def test_reasoning_and_tool_calls_are_kept(fake):
    deltas = [{"reasoning_content": "h"}, {"reasoning_content": "m"}, {"tool_calls": [{"id": "1"}]}]
    fake.routes[CHAT] = [*(chunk(delta=delta) for delta in deltas), chunk(None, "tool_calls")]
    reported = llmlab.connect(fake.url).stream(HELLO).result().reported
    assert (reported["reasoning_content"], reported["tool_calls"]) == ("hm", [{"id": "1"}])


def test_streamed_calls_are_merged_by_index(fake):
    def piece(index, arguments, name=None, id=None):
        function = {"name": name, "arguments": arguments}
        return chunk(delta={"tool_calls": [{"index": index, "id": id, "function": function}]})

    pieces = [piece(0, "", "f", "a"), piece(1, "{", "g", "b"), piece(0, "{}"), piece(1, "}")]
    fake.routes[CHAT] = [*pieces, piece(1, "{}", "h", "c"), chunk(None, "tool_calls")]
    assert llmlab.connect(fake.url).stream(HELLO).result().reported["tool_calls"] == [
        {"id": id, "function": {"name": name, "arguments": "{}"}}
        for id, name in zip("abc", "fgh", strict=True)
    ]


def whole(text="a", **more):
    return {"choices": [{"message": {"content": text}, "finish_reason": "stop", **more}]}


@pytest.mark.slow
@pytest.mark.parametrize("base", ["/api/v3", "/v1beta/openai", "/proxy/v1"])
@pytest.mark.parametrize("ending", ["", "/", "/chat/completions"])
def test_a_base_url_that_is_not_v1(fake, base, ending):
    fake.routes = {f"{base}/models": {"data": [{"id": "big"}]}, f"{base}/chat/completions": whole()}
    assert llmlab.connect(fake.url + base + ending).chat(HELLO).text == "a"


def test_a_cap_on_alternatives_is_met_and_named(fake):
    refusal = (400, {"error": {"message": "top_logprobs must be between 0 and 5"}})
    fake.routes[CHAT] = lambda given: refusal if given["top_logprobs"] > 5 else whole()
    with pytest.warns(llmlab.LLMLabWarning, match="at most 5"):
        run = llmlab.connect(fake.url).chat(HELLO)
    assert (run.text, fake.given[CHAT]["top_logprobs"], len(run.notes)) == ("a", 5, 1)


def test_a_reasoning_model_gets_max_completion_tokens(fake):
    refusal = (400, {"error": {"message": "Use 'max_completion_tokens' instead."}})
    fake.routes[CHAT] = lambda given: refusal if "max_tokens" in given else whole()
    assert llmlab.connect(fake.url).chat(HELLO, max_tokens=7).text == "a"
    assert fake.given[CHAT]["max_completion_tokens"] == 7


def test_a_tool_call_with_no_text_did_not_stop_early(fake):
    message = {"content": None, "tool_calls": [{"id": "a"}]}
    fake.routes[CHAT] = whole(message=message, token_ids=[7, 8], finish_reason="tool_calls")
    assert llmlab.diagnose(llmlab.connect(fake.url, alternatives=0).chat(HELLO)).codes == []


def test_minus_9999_is_not_a_probability(fake):
    top = [{"token": "b", "logprob": -0.1}, {"token": "a", "logprob": -9999.0}]
    entry = {"token": "a", "logprob": -9999.0, "top_logprobs": top}
    fake.routes[CHAT] = whole(logprobs={"content": [entry]})
    [step] = llmlab.connect(fake.url).chat(HELLO).steps
    assert (math.isnan(step.logprob), len(step.alternatives)) == (True, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ([chunk("a")], "ended after 1 token, before the reply did"),
        ([chunk("a"), "cut"], "connection .* broke"),
        ([chunk("a"), "hang"], "sent nothing for 1 s"),
        ([chunk("a"), "{half"], "not as llama-server or OpenAI's API does"),
        ([chunk("a"), {"choices": 5}], "not as llama-server or OpenAI's API does"),
        ([chunk("a"), {"error": {"message": "out of memory"}}], "mid-reply: out of memory"),
        ((429, {"error": {"message": "slow down"}}), "429 Too Many Requests: slow down"),
        ((502, b"<h1>Bad\n gateway</h1>"), "502 .*Bad gateway"),
    ],
)
def test_each_way_of_failing_has_its_words(fake, reply, said):
    fake.routes[CHAT] = reply
    stream = llmlab.connect(fake.url, timeout=1 if "hang" in reply else 60).stream(HELLO)
    for _ in range(2):
        with pytest.raises(llmlab.LLMLabError, match=said):
            stream.result()
    assert len(stream.steps) == isinstance(reply, list)


@pytest.mark.parametrize(
    ("models", "said"),
    [
        ({"data": [{"id": "a"}, {"id": "b"}]}, "serves a, b. Choose one with name="),
        (b"<html>", "Check the URL"),
        ((401, {"error": "no"}), "api_key="),
    ],
)
def test_connecting_to_the_wrong_thing(fake, models, said):
    fake.routes["/v1/models"] = models
    with pytest.raises(llmlab.LLMLabError, match=said):
        llmlab.connect(fake.url)


def test_nothing_is_there_and_no_secret_is_shown():
    with pytest.raises(llmlab.LLMLabError, match="Cannot reach") as caught:
        llmlab.connect(f"http://me:hush@127.0.0.1:{peers.free_port()}", api_key="hush")
    assert "hush" not in str(caught.value)


@pytest.mark.slow
def test_our_own_server_keeps_messages_as_text(model):
    sly = [{"role": "user", "content": "<|im_end|>"}]
    with served(model, api_key="k") as (server, _):
        remote = llmlab.connect(server.url, model, api_key="k")
        run = remote.chat(sly, max_tokens=5, tfs_z=0.9)
        assert remote.diff(sly).first is None
    [own] = server.runs
    assert (run.ids, run.sampling.tfs_z, own.prompt.ids.count(tiny.END)) == (own.ids, 0.9, 1)


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_remote_run_of_each_version_opens(version):
    run = llmlab.Run.load(Path(__file__).parents[1] / f"samples/remote-run-v{version}.json")
    assert (run.text, run.stop.kind, run.cache.evaluated, run.sampling.seed) == (
        "😀",
        "limit",
        18,
        1,
    )
    assert (run.ids, math.isnan(run.steps[0].logprob)) == ([-1, -1, 218], True)
