import signal
import socket
import subprocess
import sys

import pytest

import llmlab
from tests import tiny
from tests.server.talk import Client


@pytest.mark.slow
def test_flags_reach_the_server_and_each_request_leaves_a_line_and_a_run(tmp_path):
    path = tiny.scripted(tmp_path / "m.gguf", [b"ok", b"###", b"more"]).file.path
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfkey\r\n")
    flags = ["-m", path, "--port", "0", "-r", "###", "--chat-template", "alpaca", "--temp", "0"]
    flags += ["--override-kv", "tokenizer.ggml.add_bos_token=bool:true", "--system-prompt", r"Hi\n"]
    flags += ["--api-key-file", tmp_path / "keys", "--save-runs", tmp_path / "runs", "-c", "512"]
    command = [sys.executable, "-m", "llmlab", "serve", *flags, "--kernels", "numpy"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url, sizes = process.stderr.readline().partition(" at ")[2].split(", ")
            with Client(url, headers={"x-api-key": "key"}) as client:
                assert client.chat()["choices"][0]["message"]["content"] == "ok"
                assert (
                    client.refusal(prompt="a", system_prompt="x", **{"\x1b[2J": 1})["code"] == 403
                )
        finally:
            process.send_signal(signal.SIGTERM)
        first, second = process.stderr.read().splitlines()
    assert (process.returncode, sizes) == (0, "in 4 × 512 tokens.\n")
    assert "Slot 3, reused 4 of" in first
    assert ("403" in second, "\x1b" in second) == (True, False)
    [run] = map(llmlab.Run.load, (tmp_path / "runs").iterdir())
    assert (run.prompt.ids[0], run.prompt.text[:3], run.stop.word) == (0, "Hi\n", "###")
    assert "### Instruction:" in run.prompt.text


@pytest.mark.slow
def test_sigterm_in_the_middle_of_a_body_ends_it_with_no_traceback(tiny_path):
    command = [sys.executable, "-m", "llmlab", "serve", "-m", tiny_path, "--port", "0"]
    with subprocess.Popen([*command, "--kernels", "numpy"], stderr=subprocess.PIPE, text=True) as p:
        try:
            url = p.stderr.readline().partition(" at ")[2].split(", ")[0]
            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as link:
                link.sendall(
                    b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n"
                    b"Expect: 100-continue\r\n\r\n"
                )
                assert b"100 Continue" in link.recv(99)  # so the server is now reading the body
                p.terminate()
                said = p.communicate(timeout=60)[1]
        finally:
            p.kill()
    assert (p.returncode, "Traceback" in said) == (0, False)


@pytest.mark.parametrize("flags", [["--api-key", ""], ["-np", "0"], ["-c", "-5"], ["--top-p", "7"]])
def test_wrong_flags(command, tiny_path, flags):
    code, _, said = command("serve", "-m", tiny_path, "--port", 0, *flags)
    assert (code, said.count("\n"), said[:6]) == (1, 1, "error:")


@pytest.mark.slow
def test_without_the_extra_it_says_what_to_install(tiny_path):
    code = (
        "import sys; sys.modules['uvicorn'] = None; from llmlab.cli import main; main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", code, "serve", "-m", tiny_path]
    assert (
        "pip install 'prometheus-client"
        in subprocess.run(command, capture_output=True, text=True).stderr
    )
