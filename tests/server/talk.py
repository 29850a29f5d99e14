"""A client's side of things."""

import json
import time
from contextlib import contextmanager

import httpx

import llmlab

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"prompt": "hello", "ignore_eos": True, "stream": True}


class Client(httpx.Client):
    def __init__(self, url, **options):
        super().__init__(base_url=url, timeout=120, trust_env=False, **options)

    def ask(self, path="/completion", **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return events(response.text) if body.get("stream") else response.json()

    def chat(self, messages=HELLO, **body):
        return self.ask("/v1/chat/completions", messages=messages, **body)

    def refusal(self, path="/completion", **body):
        response = self.post(path, content=json.dumps(body))
        error = response.json()["error"]
        assert error["code"] == response.status_code
        return error

    def metrics(self):
        lines = [line.split() for line in self.get("/metrics").text.splitlines() if line[0] != "#"]
        return {name.removeprefix("llamacpp:"): float(value) for name, value in lines}


def events(text):
    data = [line.removeprefix("data: ") for line in text.split("\n\n") if line]
    return [line if line == "[DONE]" else json.loads(line) for line in data]


@contextmanager
def served(model, **options):
    with llmlab.serve(model, port=0, **options) as server, Client(server.url) as client:
        yield server, client


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
