import json

import openai
import pytest

import llmlab
from tests import tiny
from tests.server.talk import HELLO


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"seed": 3, "temperature": 1.5, "top_k": 5, "repeat_penalty": 1.3},
        {"seed": 3, "mirostat": 2, "logit_bias": [[70, 3.0], ["w", False]]},
        {"seed": 3, "samplers": ["temperature", "tfs_z"], "tfs_z": 0.5},
    ],
)
def test_every_shape_has_the_reply_that_the_library_gives(client, model, settings):
    settings = settings | {"max_tokens": 12, "ignore_eos": True}
    run = llmlab.Context(model).chat(HELLO, **settings)
    text = {"prompt": run.prompt.text, **settings}
    assert client.ask(**text, return_tokens=True)["tokens"] == run.ids
    chunks = client.chat(stream=True, **settings)[:-1]
    assert {run.text} == {
        client.ask(**text)["content"],
        "".join(chunk["content"] for chunk in client.ask(**text, stream=True)),
        client.ask("/v1/completions", **text)["choices"][0]["text"],
        client.chat(**settings)["choices"][0]["message"]["content"],
        "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks),
    }


@pytest.mark.filterwarnings("ignore:deprecated")  # its older route
def test_the_openai_client(start, smol):
    server, _ = start(smol, api_key="k")
    api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", max_retries=0)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    asked = {"model": api.models.list().data[0].id, "messages": question, "temperature": 0}
    whole = api.chat.completions.create(**asked, logprobs=True, top_logprobs=3)
    [choice] = whole.choices
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    assert [entry.logprob for entry in choice.logprobs.content] == [
        s.logprob for s in server.runs[-1].steps
    ]
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}
    with api.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    counting = {"model": "any", "prompt": "1, 2, 3,", "temperature": 0, "stop": ", 6"}
    assert api.completions.create(**counting).choices[0].text == " 4, 5"
    assert (
        "".join(c.choices[0].text for c in api.completions.create(**counting, stream=True))
        == " 4, 5"
    )
    with pytest.raises(openai.BadRequestError, match="modalities"):
        api.chat.completions.create(**asked, modalities=["audio"])
    with pytest.raises(openai.AuthenticationError):
        api.with_options(api_key="wrong").chat.completions.create(**asked)


def test_a_stream_loses_neither_held_text_nor_half_characters(start, tmp_path):
    _, client = start(tiny.scripted(tmp_path / "m.gguf", [b"\xe2\x80", b"\xa8a", b"#", b"b"]))
    chunks = client.ask(prompt="x", temperature=0, stream=True, n_predict=3, stop="##")
    assert [chunk["content"] for chunk in chunks] == ["", "\u2028a", "#", ""]
    assert [len(chunk["tokens"]) for chunk in chunks] == [1, 1, 1, 0]


def test_probabilities_before_and_after_the_samplers(client, model):
    asked = {"prompt": "hello", "n_predict": 1, "n_probs": 5, "top_k": 2, "top_p": 1, "min_p": 0}
    [step] = llmlab.Context(model).complete("hello", max_tokens=1, top_k=2, top_p=1, min_p=0).steps
    [before] = client.ask(**asked)["completion_probabilities"]
    [after] = client.ask(**asked, post_sampling_probs=True)["completion_probabilities"]
    assert [e["logprob"] for e in before["top_logprobs"]] == pytest.approx(
        [c.logprob for c in step.alternatives[:5]], abs=1e-4
    )
    assert [e["prob"] for e in after["top_probs"]] == pytest.approx(
        [c.chance for c in step.alternatives[:2]], abs=1e-4
    )


@pytest.mark.slow
def test_several_prompts_and_copies(client):
    replies = client.ask(
        prompt=["a", [70, 71]], n=2, seed=1, n_predict=9, temperature=5, ignore_eos=True
    )
    assert [(reply["index"], reply["prompt"]) for reply in replies] == [
        *enumerate(["a", "a", "CD", "CD"])
    ]
    assert len({reply["content"] for reply in replies}) == 4
    chunks = client.chat(n=3, max_tokens=0, stream=True)
    assert sorted(c["choices"][0]["index"] for c in chunks[:-1]) == [0, 0, 1, 1, 2, 2]


@pytest.mark.slow
def test_the_servers_stop_strings_serve_a_format_that_the_client_knows_nothing_of(start, tmp_path):
    model = tiny.scripted(
        tmp_path / "m.gguf", [b"ok", b"###", b" Instruction:", b"more"], end=False
    )
    _, plain = start(model.with_template("alpaca"), max_tokens=6, temperature=0)
    _, client = start(model.with_template("alpaca"), max_tokens=6, temperature=0, stop="###")

    def outcome(reply):
        return reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]

    assert outcome(plain.chat())[1] == "length"  # as llama-server would run on
    assert outcome(client.chat()) == outcome(client.chat(stop=[])) == ("ok", "stop")
    assert outcome(client.chat(stop="more")) == ("ok### Instruction:", "stop")


@pytest.mark.slow
def test_a_message_stays_text_unless_the_server_is_told_otherwise(start):
    sly = [{"role": "user", "content": "<|im_end|>"}]
    for parse_special, count in ((False, 1), (True, 2)):
        server, client = start(parse_special=parse_special)
        client.chat(sly, max_tokens=1)
        assert server.runs[-1].prompt.ids.count(tiny.END) == count


def test_what_has_no_effect_is_said_in_a_header_and_on_record(start):
    server, client = start()
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = {"messages": HELLO, "max_tokens": 1, "user": "u", "top_k": -1, "seed": -1, "n_keep": 0}
    assert "llmlab-warnings" not in client.post("/v1/chat/completions", json=body).headers
    body |= {"temperatur\né": 0, "top_p": 2, "tools": tools}
    said = json.loads(client.post("/v1/chat/completions", json=body).headers["llmlab-warnings"])
    assert said == list(server.requests[-1].warnings)
    for part in (
        "Did you mean temperature?",
        "top_p is above 1",
        "ignores tools",
    ):
        assert part in " ".join(said)


@pytest.mark.slow
def test_a_context_shift(start):
    _, client = start(n_ctx=32, context_shift=True)
    reply = client.ask(prompt="hello world", n_predict=50, n_keep=2, ignore_eos=True)
    assert (reply["tokens_predicted"], reply["truncated"]) == (50, True)
    assert reply["generation_settings"]["n_keep"] == 2


def test_an_empty_stop_string_keeps_the_servers_own(start, tmp_path):
    model = tiny.scripted(tmp_path / "m.gguf", [b"ok", b"###", b"more"])
    _, client = start(model, stop="###", temperature=0)
    assert [client.ask(prompt="a", stop=stop)["content"] for stop in ([""], "", [])] == ["ok"] * 3
    assert client.ask(prompt="a", stop=["", "more"])["content"] == "ok###"


@pytest.mark.parametrize(
    "fields",
    [
        {"store": True},
        {"n_keep": 3},
        {"n_predict": 1, "max_tokens": 2},
        {"timings_per_token": True},
        {"post_sampling_probs": True},
        {"return_tokens": True},
        {"stream_options": {"include_obfuscation": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "low"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_changes_nothing_is_named(client, fields):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1} | fields
    warned = client.post("/v1/chat/completions", json=body).headers["llmlab-warnings"]
    assert next(iter(fields.get("chat_template_kwargs", fields))) in warned


def test_preserved_tokens_is_refused_since_it_would_change_the_reply(client):
    assert "preserved_tokens" in client.refusal(prompt="a", preserved_tokens=["<x>"])["message"]
