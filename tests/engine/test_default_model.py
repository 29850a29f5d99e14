"""The whole pipeline, on a real model."""

import json
import urllib.request

import pytest

from llmlab import Context
from llmlab.sources.locate import DEFAULT_REPO
from tests import peers, texts

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
FEW_SHOT = "".join(
    f"### Instruction:\nName the capital of {country}.\n### Response:\n{answer}"
    for country, answer in [("France", "Paris\n"), ("Japan", "Tokyo\n"), ("Italy", "")]
)


@pytest.fixture(scope="module")
def ids(smol):
    ids = smol.tokenizer.encode(texts.PROSE)[:256]
    assert len(ids) == 256
    return ids


def test_logits_match_transformers(smol, ids, record_property):
    kl = peers.mean_kl(peers.transformers_logits(DEFAULT_REPO, ids), smol.logits(ids))
    record_property("mean KL", kl)
    assert kl < 1e-10


def test_logits_match_llama_cpp(smol, ids, record_property):
    kl = peers.mean_kl(peers.llama_logits(smol.file.path, ids), smol.logits(ids))
    record_property("mean KL", kl)
    assert kl < 1e-10


def test_the_prompt_matches_transformers(smol):
    tokenizer = peers.module("transformers").AutoTokenizer.from_pretrained(DEFAULT_REPO)
    theirs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    assert smol.prompt(QUESTION).ids == theirs["input_ids"]


def test_it_answers_and_the_next_turn_reuses_the_cache(smol):
    context = Context(smol)
    run = context.chat(QUESTION, temperature=0)
    assert (run.text, run.stop.kind) == ("The capital of France is Paris.", "eos")
    turns = [{"role": "assistant", "content": run.text}, {"role": "user", "content": "And Spain?"}]
    second = context.chat(QUESTION + turns, temperature=0, max_tokens=20)
    assert second.ids == Context(smol).chat(QUESTION + turns, temperature=0, max_tokens=20).ids
    assert second.cache.reused == len(run.prompt.ids) + len(run.ids) - 1


@pytest.mark.parametrize("cut", [0, 9])
def test_a_repeated_prompt_never_continues_the_last_reply(smol, cut):
    context, ids = Context(smol), smol.tokenizer.encode(FEW_SHOT)
    context.complete(ids, temperature=0, max_tokens=8)
    again, fresh = (
        each.complete(ids[: len(ids) - cut], temperature=0, max_tokens=8)
        for each in (context, Context(smol))
    )
    assert (again.ids, again.cache.evaluated) == (fresh.ids, 1)
    assert [s.logprob for s in again.steps] == pytest.approx(
        [s.logprob for s in fresh.steps], abs=1e-3
    )


def test_few_shot_runs_on_unless_it_has_a_stop_string(smol, passes):
    run = Context(smol).complete(FEW_SHOT, temperature=0, max_tokens=30)
    assert run.stop.kind == "limit"
    assert run.text.startswith("Rome\n### Instruction:")
    passes.clear()
    stream = Context(smol).stream(FEW_SHOT, temperature=0, max_tokens=30, stop=["###"])
    assert [step.text for step in stream] == ["Rome", "\n", ""]
    assert (stream.result().stop.kind, len(passes)) == ("word", 3)


def test_llama_server_gives_the_same_replies_and_cache_counts(smol):
    url = f"http://127.0.0.1:{(port := peers.free_port())}"
    command = [peers.program("llama-server"), "-m", smol.file.path, "--port", str(port)]
    command += ["--host", "127.0.0.1", "-np", "1", "-c", "512", "--cache-ram", "0"]
    context = Context(smol)
    with peers.serving(command, f"{url}/health"):
        for prompt, stop in [(FEW_SHOT, []), (FEW_SHOT, ["###"]), (smol.prompt(QUESTION).text, [])]:
            request = {"temperature": 0, "max_tokens": 10, "stop": stop}
            body = json.dumps(request | {"prompt": prompt, "return_tokens": True}).encode()
            with urllib.request.urlopen(f"{url}/completion", body) as response:
                theirs = json.load(response)
            run = context.complete(prompt, **request)
            assert (run.text, run.ids) == (theirs["content"], theirs["tokens"])
            assert run.stop.kind == theirs["stop_type"]
            assert run.cache.reused == theirs["timings"]["cache_n"]
