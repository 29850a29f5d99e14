"""Runs and slots as files. Those in tests/samples have one of each format version, and must always open."""

import json
import pickle
from collections import Counter
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest

import llmlab
from llmlab import Context, LLMLabError, Run
from llmlab.views.static import static_html
from tests import families, tiny
from tests.engine.checking import assert_as_in_a_new_context

SAMPLES = Path(__file__).parent.parent / "samples"
PROMPT = list(range(40, 60))
ASK = [{"role": "user", "content": "Héllo <|im_end|> 😀"}]
RICH = {
    "logit_bias": {5: False, "a": 1.5}, "stop": ["##", "é"], "cfg_scale": 1.2,
    "cfg_negative_prompt": "no", "context_shift": True, "n_keep": 2, "ignore_eos": True, "seed": 1,
}  # fmt: skip


@pytest.fixture
def run(model):
    context = Context(model, 48, slots=2, shared_prefix="Hi.", cache_type="Q8_0/F16")
    context.chat([{"role": "user", "content": "Héllo you"}], max_tokens=1)
    return context.chat(ASK, max_tokens=16, **RICH)


def views(run):
    things = (run, run.prompt, run.cache, run.stopping, run.steps[-1])
    return [
        *map(static_html, things),
        llmlab.explore(run).view(),
        llmlab.explore(run.stopping).view(),
    ]


def test_a_run_opens_again_with_its_views_and_without_the_model(run, tmp_path):
    opened = Run.load(run.save(tmp_path / "run.json"))
    assert run.shifts
    assert run.cache.difference
    assert (opened, opened.seconds, opened.prompt.model) == (run, run.seconds, None)
    assert views(opened) == views(run)
    json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)  # strict JSON
    with pytest.raises(LLMLabError, match="needs the model, tiny"):
        opened.trace(0)


def test_with_its_model_it_can_be_traced_and_continued(model, run, tmp_path):
    opened = Run.load(run.save(tmp_path / "run.json"), model)
    assert np.array_equal(opened.trace(3).probabilities, run.trace(3).probabilities)
    assert Context(model, 48).branch(opened, 3, 9).result().ids[:4] == [*run.ids[:3], 9]


def test_a_run_saved_from_an_editor_opens(run, tmp_path):
    text = json.dumps(json.loads(run.save(tmp_path / "a").read_text()), indent=1)
    (tmp_path / "b").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert Run.load(tmp_path / "b") == run


def test_a_users_function_is_saved_by_name_only(model, tmp_path):
    def mine(candidates, history):
        return candidates

    opened = Run.load(
        Context(model).complete("a", max_tokens=1, samplers=[mine]).save(tmp_path / "r")
    )
    assert "['mine']" in repr(opened.sampling)
    with pytest.raises(LLMLabError, match="mine was not saved"):
        Context(model).complete("a", sampling=opened.sampling)


@pytest.mark.slow
def test_a_step_is_small_whatever_the_vocabulary(tmp_path, record_property):
    extra = [(f"a-long-token-{n:020}", 1) for n in range(250_000)]
    model = llmlab.load(tiny.write_llama(tmp_path / "m.gguf", extra=extra, layers=1, width=16))
    every_stage = {
        "logit_bias": {5: 1}, "cfg_scale": 1.1, "cfg_negative_prompt": "no", "repeat_penalty": 1.1,
        "dry_multiplier": 1, "top_n_sigma": 9, "top_k": 500, "tfs_z": 0.9999, "typical_p": 0.99,
        "min_p": 1e-6, "xtc_probability": 0.5, "ignore_eos": True, "extra_stop_ids": range(300, 999),
    }  # fmt: skip
    run = Context(model).complete("a", max_tokens=25, seed=1, **every_stage)
    assert [len(stage.top) for stage in run.steps[0].samplers] == [20] * 13
    size = run.save(tmp_path / "run.json").stat().st_size / 25 * 2000
    record_property("bytes for 2,000 steps", size)
    assert size < 50e6


def places(value, path=()):
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value[:2])
        if isinstance(value, list)
        else ()
    )
    for key, item in items:
        yield value, key
        yield from places(item, (*path, key))


@pytest.mark.slow
@pytest.mark.thorough
def test_whatever_is_changed_in_a_run_it_opens_safely_or_is_refused(run, tmp_path):
    path = tmp_path / "run.json"
    small = replace(run, steps=run.steps[:1], stop=replace(run.stop, step=0))
    document = json.loads(small.save(path).read_text())
    outcomes = Counter()
    for holder, key in [*places(document["record"]), (document, "tokens")]:
        right = holder[key]
        for wrong in ("<script>", None, 0, [], 10**6):
            holder[key] = wrong
            path.write_text(json.dumps(document))
            try:
                opened = Run.load(path)
            except LLMLabError:
                outcomes["refused"] += 1
                continue
            outcomes["opened with markup"] += wrong == "<script>"
            for thing in (opened, opened.prompt, opened.cache, opened.stopping, *opened.steps):
                assert "<script" not in static_html(thing)
        holder[key] = right
    path.write_text(json.dumps(document))
    assert Run.load(path).text == small.text
    assert outcomes["refused"] > 200, outcomes
    assert outcomes["opened with markup"] > 5, outcomes


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b'{"messages": []}', "not a saved llmlab run"),
        (b'{"format": "llmlab run", "version": 5}', "version 5.*Upgrade"),
        (b'{"format": "llmlab run", "version": 1}', "damaged"),
        (b'{"format": "llmlab', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (pickle.dumps({}), "not UTF-8"),
    ],
    ids=range(6),
)
def test_a_file_that_is_not_a_run_is_named(tmp_path, contents, words):
    (tmp_path / "run.json").write_bytes(contents)
    with pytest.raises(LLMLabError, match=words):
        Run.load(tmp_path / "run.json")


def test_saving_never_replaces_the_model(tmp_path):
    model = llmlab.load(tiny.write_llama(tmp_path / "m.gguf"))
    context = Context(model)
    for save in (context.complete("a", max_tokens=1).save, context.save_slot):
        with pytest.raises(LLMLabError, match="also the input"):
            save(tmp_path / "m.gguf")


@pytest.mark.parametrize("cache_type", ["F32", "F16", "Q8_0", "Q4_0", "F16/Q4_0"])
def test_a_restored_slot_goes_on_just_as_the_saved_one_would(model, tmp_path, passes, cache_type):
    first, second = (Context(model, slots=n, cache_type=cache_type) for n in (2, 3))
    ids = PROMPT + first.complete(PROMPT, max_tokens=4, seed=1).ids
    slot = second.restore_slot(first.save_slot(tmp_path / "slot.gguf"))
    assert (slot.ids, slot.nbytes) == (ids[:-1], first.slots[1].nbytes)
    passes.clear()
    a, b = (context.complete(ids, max_tokens=3, seed=1) for context in (first, second))
    assert (b.steps, b.cache.cause, passes[3]) == (a.steps, "extended", ids[-1:])


def test_latent_attention_which_stores_no_values(tmp_path):
    model = llmlab.load(families.write("deepseek v3", tmp_path))
    first, second = Context(model, cache_type="F16"), Context(model, cache_type="F16")
    first.complete(PROMPT, max_tokens=0)
    second.restore_slot(first.save_slot(tmp_path / "slot"))
    a, b = (context.complete(PROMPT, max_tokens=3, seed=1) for context in (first, second))
    assert (a.steps, b.cache.reused) == (b.steps, 19)


@pytest.fixture
def slot(model, tmp_path):
    context = Context(model)
    context.complete(PROMPT, max_tokens=0)
    return context.save_slot(tmp_path / "slot.gguf")


def test_a_slot_from_another_model_is_refused(slot, tiny_path, tmp_path):
    metadata, arrays = tiny.llama()
    arrays["blk.0.ffn_down.weight"][30, 50] += 0.01
    tuned = llmlab.load(tiny.write(tmp_path / "tuned.gguf", metadata, arrays))
    stretched = llmlab.load(tiny_path, overrides={"llama.rope.freq_base": 500.0})
    for other in (tuned, stretched):
        with pytest.raises(LLMLabError, match="another model"):
            Context(other).restore_slot(slot)
    renamed = llmlab.load(
        tiny_path, overrides={"general.name": "x", "tokenizer.ggml.eos_token_id": 1}
    )
    assert Context(renamed).restore_slot(slot).ids == PROMPT


def test_a_slot_that_does_not_suit_is_refused_and_nothing_is_lost(model, slot, tiny_path, tmp_path):
    data = slot.read_bytes()
    future = (
        llmlab.gguf.read(slot).with_metadata({"llmlab.slot.version": 99}).save(tmp_path / "v99")
    )
    for contents, options, words in [
        (data, {"cache_type": "F16"}, "cache_type='F32'"),
        (data, {"n_ctx": 20}, "20 tokens.* has 20"),
        (data[:-100], {}, "incomplete"),
        (data[:-9] + b"\x01" + data[-8:], {}, "checksum"),
        (future.read_bytes(), {}, "version 99"),
        (tiny_path.read_bytes(), {}, "not a saved slot"),
        (pickle.dumps(PROMPT), {}, "pickle"),
    ]:
        (tmp_path / "bad").write_bytes(contents)
        context = Context(model, **options)
        context.complete([7, 8], max_tokens=0)
        with pytest.raises(LLMLabError, match=words):
            context.restore_slot(tmp_path / "bad")
        assert context.slots[0].ids == [7, 8]


def test_a_slot_with_the_other_rope_is_refused(tmp_path):
    model = llmlab.load(families.write("phi3 short factors", tmp_path))
    context = Context(model, 1024)
    context.complete(PROMPT, max_tokens=0)
    with pytest.raises(LLMLabError, match="at most 1,024"):
        Context(model, 1025).restore_slot(context.save_slot(tmp_path / "slot"))


def test_an_empty_slot_does_not_replace_a_saved_one_and_a_slot_is_no_model(model, slot):
    with pytest.raises(LLMLabError, match="holds nothing"):
        Context(model).save_slot(slot)
    with pytest.raises(LLMLabError, match="saved KV cache"):
        Context(llmlab.load(slot))


def test_the_sample_run_of_version_1_opens():
    run = Run.load(SAMPLES / "run-v1.json")
    assert (run.prompt.chat.messages, run.prompt.shared_prefix) == (ASK, "Hi.")
    assert (run.stop.kind, run.cache.cause, run.cache_type) == ("limit", "edited", "Q8_0/F16")
    assert run.sampling.logit_bias == ((5, -np.inf), ("a", 1.5))
    assert (len(run.steps), len(run.shifts), run.steps[0].stops[0].removed_by) == (
        2,
        1,
        "ignore_eos",
    )
    assert all(views(run))


def test_the_sample_run_of_version_2_opens_with_its_model():
    run = Run.load(SAMPLES / "run-v2.json", llmlab.load(SAMPLES / "model.gguf"))
    assert (len(run.fingerprint), "ignores x" in run.notes[0]) == (64, True)
    assert run.trace(1).removed_by(run.ids[1]) is None


def test_the_sample_run_of_version_3_opens_with_its_grammar():
    run = Run.load(SAMPLES / "run-v3.json", llmlab.load(SAMPLES / "model.gguf"))
    assert (run.reply.content, run.request.constraint.grammar) == ("a", 'root ::= "a"')
    assert run.trace(1).stages[0].name == "grammar"


def test_the_sample_runs_of_version_4_name_their_parts():
    run = Run.load(SAMPLES / "run-v4.json")
    assert ("blk.0.heads" in run.request.parts[0], len(run.shifts) > 0) == (True, True)
    assert all(views(run))
    assert Run.load(SAMPLES / "remote-run-v4.json").reply.content == "a"


def test_the_sample_remote_run_of_version_3_keeps_the_servers_message():
    reply = Run.load(SAMPLES / "remote-run-v3.json").reply
    assert (reply.content, reply.tool_calls, "A server parsed" in reply.notes[0]) == ("a", [], True)


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_slot_of_each_version_opens(version):
    model = llmlab.load(SAMPLES / "model.gguf")
    context = Context(model)
    context.restore_slot(SAMPLES / f"slot-v{version}.gguf")
    run = context.chat(ASK, max_tokens=2)
    assert (run.cache.cause, run.cache.evaluated) == ("repeated", 1)
    assert_as_in_a_new_context(model, run)


def test_the_sample_slot_of_version_3_has_its_states_and_its_checkpoint():
    model = llmlab.load(SAMPLES / "hybrid.gguf")
    context = Context(model)
    assert len(context.restore_slot(SAMPLES / "slot-v3.gguf").ids) == 81
    run = context.complete(list(range(40, 120)), max_tokens=2)
    assert run.cache.reused == 76
    assert_as_in_a_new_context(model, run)


@pytest.mark.parametrize(
    ("path", "wrong"),
    [
        ("request.rules.words", "ab"),
        ("request.prompt.tokens", {}),
        ("request.sampling", None),
        ("request.n_ctx", None),
        ("cache", []),
        ("cache.reused", None),
    ],
)
def test_a_value_of_the_wrong_shape_is_refused_and_not_converted(run, tmp_path, path, wrong):
    document = json.loads((file := run.save(tmp_path / "run.json")).read_text())
    *outer, name = path.split(".")
    reduce(getitem, outer, document["record"])[name] = wrong
    file.write_text(json.dumps(document))
    with pytest.raises(LLMLabError, match="damaged"):
        Run.load(file)


def test_a_prompts_messages_are_a_plain_copy_and_a_flag_given_as_a_number_is_saved(model, tmp_path):
    prompt = model.prompt([{"role": "user", "content": "a"}], 1, parse_special=1)
    prompt.messages.append({"role": "assistant", "content": "b"})
    assert [type(message) for message in prompt.messages] == [dict]
    run = llmlab.Context(model).complete(prompt, max_tokens=1)
    assert Run.load(run.save(tmp_path / "run.json")) == run
