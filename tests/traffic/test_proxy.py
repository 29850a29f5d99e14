"""The proxy in front of a server that says what it was sent."""

import gzip
import json
import socket
import stat
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import llmlab
from llmlab import LLMLabError
from tests import peers
from tests.server.talk import HELLO, Client, served, until

pytestmark = pytest.mark.slow
CHAT = "/v1/chat/completions"
REPLY = json.dumps(
    {
        "choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 7},
    }
)


class Upstream(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, body))
        if "wait" in self.path:
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\ndata: {}\n\n" * ("first" in self.path))
            self.server.left.append(
                self.connection.recv(1)
            )  # which returns when the proxy hangs up
            return
        status = int(self.headers.get("x-status", 200))
        data = (
            REPLY
            if status == 200
            else json.dumps({"error": f"no {self.headers['authorization']} at {self.path}"})
        )
        self.send_response(status)
        for pair in (
            ("Set-Cookie", "a=1"),
            ("Set-Cookie", "b=2"),
            ("Location", "/else"),
            ("Content-Encoding", "gzip"),
        ):
            self.send_header(*pair)
        self.send_header("Content-Length", len(packed := gzip.compress(data.encode(), mtime=0)))
        self.end_headers()
        self.wfile.write(packed * (self.command != "HEAD"))

    do_GET = do_POST = do_DELETE = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def upstream():
    with ThreadingHTTPServer(("127.0.0.1", 0), Upstream) as server:
        server.seen, server.left, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def proxy(upstream):
    with llmlab.proxy(upstream.url) as running:
        yield running


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", CHAT, 200),
        ("POST", "/api/chat", 500),
        ("GET", "/a%2Fb//c?x=%20&x=2", 302),
        ("DELETE", "/x", 404),
        ("HEAD", "/", 200),
    ],
)
def test_status_headers_and_bytes_pass_unchanged(upstream, proxy, method, path, status):
    def exchange(url):
        content, headers = (
            b"\xff not JSON" * (method == "POST"),
            {"x-status": str(status), "cookie": "c=3"},
        )
        with (
            Client(url) as client,
            client.stream(method, path, content=content, headers=headers) as response,
        ):
            back = [pair for pair in response.headers.raw if pair[0].lower() != b"date"]
            got = (response.status_code, back, b"".join(response.iter_raw()))
        verb, target, sent, body = [each for each in upstream.seen if "cookie" in each[2]][-1]
        return (
            got,
            verb,
            target,
            {k.lower(): v for k, v in sent.items() if k.lower() != "connection"},
            body,
        )

    assert exchange(proxy.url) == exchange(upstream.url)


@pytest.mark.parametrize("when", ["first", "nothing"])
def test_a_stream_is_not_held_up_and_a_client_that_leaves_cancels(upstream, proxy, when):
    before = len(upstream.left)
    with Client(proxy.url) as client:
        if when == "first":
            with client.stream("POST", f"{CHAT}?wait=first", json={"messages": HELLO}) as response:
                assert next(response.iter_raw()) == b"data: {}\n\n"
        else:
            with pytest.raises(httpx.ReadTimeout):
                client.post(f"{CHAT}?wait", json={"messages": HELLO}, timeout=0.5)
    until(lambda: upstream.left[before:] == [b""])
    until(lambda: proxy.requests and proxy.requests[-1].ending == "the client left")


def test_it_goes_only_to_its_server_and_answers_only_to_loopback(upstream, proxy):
    before, port = len(upstream.seen), httpx.URL(proxy.url).port
    with socket.create_connection(("127.0.0.1", port)) as raw:
        raw.sendall(f"GET {upstream.url}/other HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert b" 400 " in raw.recv(100)
    with Client(proxy.url) as client:
        assert client.get("/", headers={"host": "page.example"}).status_code == 403
    assert not [each for each in upstream.seen[before:] if each[1] in ("/", "/other")]


def test_the_log_is_private_has_no_keys_and_goes_on_after_a_cut_line(upstream, tmp_path):
    log, secrets = tmp_path / "log", {"authorization": "Bearer sesame", "cookie": "id=sesame2"}
    for status in ("200", "401"):
        with (
            llmlab.proxy(upstream.url, log=log) as proxy,
            Client(proxy.url, headers=secrets) as client,
        ):
            client.post(
                f"{CHAT}?key=sesame3",
                json={
                    "messages": HELLO,
                    "api_key": "sesame4",
                    "tools": [{"authorization": "sesame5"}],
                },
                headers={"x-status": status},
            )
        with log.open("a") as file:
            file.write('{"cut')
    assert (stat.S_IMODE(log.stat().st_mode), "sesame" in log.read_text()) == (0o600, False)
    first, _, second, _ = log.read_text().splitlines()
    assert (json.loads(first)["response"], json.loads(second)["status"]) == (json.loads(REPLY), 401)


def test_what_cannot_be_explained_is_said_and_harms_no_request(upstream, monkeypatch, caplog):
    with llmlab.proxy(upstream.url) as proxy, Client(proxy.url) as client:
        client.chat()
        proxy.wait(1)
        assert "with -m" in proxy.requests[0].notes[0]
        monkeypatch.setattr(proxy, "add", lambda row: 1 / 0)
        assert client.chat() == json.loads(REPLY)
    assert "ZeroDivisionError" in proxy.notes[-1]


def test_a_server_that_is_down_gives_502():
    with llmlab.proxy(f"localhost:{peers.free_port()}") as proxy, Client(proxy.url) as client:
        assert client.refusal(CHAT, messages=HELLO)["code"] == 502
    assert proxy.requests[0].ending == "error 502"


def test_what_cannot_work_is_refused(upstream, tiny_path):
    port = peers.free_port()
    for url, options, words in [
        ("ftp://localhost", {}, "not a URL"),
        ("http://me:secret@localhost", {}, "cannot have a password"),
        (upstream.url, {"port": upstream.server_port}, "Cannot listen"),
        (upstream.url, {"log": tiny_path}, "not a log"),
        (f"localhost:{port}", {"port": port}, "own address"),
    ]:
        with pytest.raises(LLMLabError, match=words):
            llmlab.proxy(url, **options)


def test_the_command_prints_a_line_for_each_request_and_a_summary(model):
    with served(model) as (server, _):
        command = [sys.executable, "-m", "llmlab", "proxy", server.url, "--port", "0"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            with Client(process.stderr.readline().split()[1]) as client:
                length = client.chat(max_tokens=2, ignore_eos=True)["usage"]["prompt_tokens"]
            line = process.stdout.readline()
            process.terminate()
            rest, _ = process.communicate()
    assert (
        line.split(CHAT)[1]
        == f"  chat 1, {length} tokens, 0 reused (cold), 2 written, ended: length\n"
    )
    assert ("1 request in 1 conversation" in rest, process.returncode) == (True, 0)


def test_a_body_that_is_not_json_is_not_logged(upstream, tmp_path):
    with llmlab.proxy(upstream.url, log=tmp_path / "log") as proxy, Client(proxy.url) as client:
        client.post(CHAT, content='{"api_key": "sesame", "messages": [],}')
    assert json.loads((tmp_path / "log").read_text())["request"] == "(not a JSON object)"
