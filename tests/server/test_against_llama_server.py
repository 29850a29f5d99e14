"""The same flags and the same requests, in the same order. docs/server.md lists each difference."""

import sys

import pytest

from tests import peers
from tests.server.talk import Client

FLAGS = [
    "-np",
    "2",
    "-c",
    "300",
    "--metrics",
    "--jinja",
    "-a",
    "smol",
    "-r",
    "Tokyo",
    "--temp",
    "0",
]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASK = [{"role": "user", "content": "What is the capital of France?"}]
MORE = [
    *ASK,
    {"role": "assistant", "content": "The capital of France is Paris."},
    {"role": "user", "content": "And of Japan?"},
]
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
REQUESTS = [
    ("/completion", {"prompt": "1, 2, 3,", "n_predict": 4, "n_probs": 2, "return_tokens": True}),
    ("/completion", {"prompt": "1, 2, 3,", "stop": [", 5"], "n_probs": 1}),
    ("/completion", {"prompt": "1, 2, 3, 4,", "n_predict": 3, "stream": True, "n_probs": 1}),
    (
        "/completion",
        {
            "prompt": "1, 2, 3,",
            "n_predict": 2,
            "n_probs": 3,
            "post_sampling_probs": True,
            "cache_prompt": False,
        },
    ),
    (
        "/completion",
        {"prompt": ["1, 2,", 216, "3,"], "n_predict": 2, "logit_bias": [[28, 1.5]], "id_slot": 3},
    ),
    (CHAT, {"messages": ASK}),
    (CHAT, {"messages": MORE}),
    (CHAT, {"messages": ASK, "max_tokens": 3, "logprobs": True, "top_logprobs": 2, "stop": "x"}),
    (CHAT, {"messages": ASK, **USAGE}),
    (
        CHAT,
        {
            "messages": ASK,
            "max_completion_tokens": 2,
            "stream": True,
            "logprobs": True,
            "top_logprobs": 2,
        },
    ),
    (TEXT, {"prompt": "1, 2, 3,", "max_tokens": 2, "logprobs": 1}),
    (TEXT, {"prompt": "1, 2, 3,", "max_tokens": 2, **USAGE}),
    ("/completion", {"prompt": "1, 2, 3, " * 28, "ignore_eos": True}),
    ("/completion", {"prompt": "a " * 300}),
    (
        "/completion",
        {
            "prompt": "1, 2,",
            "n_predict": 1,
            "response_fields": ["content", "timings/cache_n", "no"],
        },
    ),
    ("/completion", {}),
    ("/tokenize", {"content": "hi 😀<|im_end|>", "with_pieces": True}),
    ("/tokenize", {"content": "hi<|im_end|>", "parse_special": False, "add_special": True}),
    ("/detokenize", {"tokens": [1, 6004, 2, 185]}),
    ("/apply-template", {"messages": MORE}),
    ("/v1/embeddings", {"input": "a"}),
    ("/nowhere", {}),
]
# Their values are each server's own. Of `generation_settings`, only the names are compared.
OWN = {"created", "system_fingerprint", "logprob", "prompt_ms", "predicted_ms"}
OWN |= {f"{a}_per_{b}" for a in ("prompt", "predicted") for b in ("token_ms", "second")}


def comparable(value, name=""):
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if isinstance(value, dict):
        return (
            sorted(value)
            if name == "generation_settings"
            else {n: comparable(v, n) for n, v in value.items()}
        )
    return (
        type(value)
        if name in OWN or (name in ("id", "message") and isinstance(value, str))
        else value
    )


@pytest.fixture(scope="module")
def both(smol):
    url = f"http://127.0.0.1:{(port := peers.free_port())}"
    command = [sys.executable, "-m", "llmlab", "serve", "-m", smol.file.path, "--port", str(port)]
    with (
        peers.serving([*command, *FLAGS, "--cache-ram", "0"], f"{url}/health"),
        peers.llama_server(smol.file.path, *FLAGS) as theirs,
        Client(url) as one,
        Client(theirs) as other,
    ):
        yield one, other


def test_fields_texts_counts_slots_and_stop_reasons(both):
    for path, body in REQUESTS:
        ours, theirs = (
            client.ask(path, **body) if body.get("stream") else client.post(path, json=body).json()
            for client in both
        )
        assert comparable(ours) == comparable(theirs), (path, body)
    ours, theirs = (client.metrics() for client in both)
    assert ours.keys() - theirs.keys() == {"kv_cache_tokens", "kv_cache_usage_ratio"}
    for name in ("prompt_tokens_total", "tokens_predicted_total", "n_tokens_max"):
        assert ours[name] == theirs[name]


def test_log_probabilities(both):
    ours, theirs = (
        [
            e["logprob"]
            for step in client.ask(prompt="1, 2, 3,", n_predict=3, n_probs=5)[
                "completion_probabilities"
            ]
            for e in step["top_logprobs"]
        ]
        for client in both
    )
    assert ours == pytest.approx(theirs, abs=0.05)  # its cache is F16


def test_the_routes_that_describe_the_server(both):
    ours, theirs = (client.get("/props").json() for client in both)
    same = {name for name in ours if ours[name] == theirs[name]}
    assert ours.keys() - same == {"default_generation_settings", "build_info"}
    ours, theirs = (props["default_generation_settings"] for props in (ours, theirs))
    assert (ours["n_ctx"], ours["params"].keys()) == (theirs["n_ctx"], theirs["params"].keys())
    ours, theirs = (client.get("/v1/models").json()["data"][0] for client in both)
    for name in ("n_vocab", "n_ctx", "n_ctx_train", "n_embd", "n_params"):
        assert (ours["id"], ours["meta"][name]) == (theirs["id"], theirs["meta"][name])
    ours, theirs = (client.get("/slots").json() for client in both)
    assert all(one.items() <= other.items() for one, other in zip(ours, theirs, strict=True))
