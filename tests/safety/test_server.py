"""A server is as closed as its user takes it to be."""

import os
import stat
import subprocess
import sys

import pytest

from llmlab.cli import main
from tests.server.talk import Client, served


def test_the_key_in_the_environment_is_asked_for(model, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "one,two")
    with served(model) as (_, client):
        assert client.refusal(prompt="a")["code"] == 401
        assert client.get("/props", headers={"authorization": "Bearer two"}).status_code == 200


@pytest.mark.parametrize("keys", ["", "one,"])
def test_an_empty_key_in_the_environment_is_refused_by_name(tiny_path, monkeypatch, capsys, keys):
    monkeypatch.setenv("LLAMA_API_KEY", keys)
    assert main(["serve", str(tiny_path), "--port", "0"]) == 1
    assert "LLAMA_API_KEY is set" in capsys.readouterr().err


@pytest.mark.parametrize("allowed", [(), ("llm.example",)])
def test_on_loopback_it_answers_to_no_other_name(model, allowed):
    with served(model, allowed_hosts=allowed) as (_, client):
        names = ["localhost:80", "127.0.0.9", "[::1]:8", "LLM.example:80", "127.0.0.1.example"]
        statuses = [client.get("/health", headers={"host": name}).status_code for name in names]
    assert statuses == [200, 200, 200, 200 if allowed else 403, 403]


@pytest.mark.slow
def test_llama_servers_variables_stand_in_for_flags_and_saved_runs_are_private(tiny_path, tmp_path):
    given = {"MODEL": tiny_path, "PORT": 0, "N_PARALLEL": 2, "CTX_SIZE": 1024, "N_PREDICT": 3}
    given |= {"ALIAS": "loses to its flag", "NO_CACHE_PROMPT": 1, "FLASH_ATTN": "on"}
    env = {f"LLAMA_ARG_{name}": str(value) for name, value in given.items()} | {
        "LLAMA_API_KEY": "k"
    }
    command = [sys.executable, "-m", "llmlab", "serve", "-a", "mine", "--kernels", "numpy"]
    command += ["--save-runs", tmp_path / "runs"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | env
    ) as process:
        try:
            assert "LLAMA_ARG_FLASH_ATTN is set, and has no effect" in process.stderr.readline()
            url, sizes = process.stderr.readline().partition(" at ")[2].split(", ")
            with Client(url) as client:
                assert client.refusal(prompt="a")["code"] == 401
                client.headers["x-api-key"] = "k"
                _, reply = (client.ask(prompt="a b c", ignore_eos=True) for _ in range(2))
        finally:
            process.terminate()
    assert (sizes, reply["model"], reply["tokens_predicted"]) == ("in 2 × 512 tokens.\n", "mine", 3)
    assert reply["timings"]["cache_n"] == 0
    paths = [tmp_path / "runs", *(tmp_path / "runs").iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600, 0o600]
