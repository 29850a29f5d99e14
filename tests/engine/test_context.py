from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from unittest.mock import Mock

import numpy as np
import pytest

import llmlab
from llmlab import Context, LLMLabError
from llmlab.cache.kv import KVCache
from tests import tiny
from tests.engine.checking import assert_as_in_a_new_context

PROMPT = list(range(40, 60))
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.mark.parametrize("length", [20, 19, 1])
def test_the_same_prompt_or_a_prefix_starts_afresh_and_evaluates_one_token(model, passes, length):
    context = Context(model)
    context.complete(PROMPT, **GREEDY)
    passes.clear()
    run = context.complete(PROMPT[:length], **GREEDY)
    assert passes[0] == [PROMPT[length - 1]]
    assert (run.cache.reused, run.cache.evaluated, run.cache.cause) == (length - 1, 1, "repeated")
    assert run.ids == Context(model).complete(PROMPT[:length], **GREEDY).ids
    assert_as_in_a_new_context(model, run)


def test_each_request_says_what_it_reused_and_why(model):
    context = Context(model)
    first = context.complete(PROMPT, **GREEDY)
    second = context.complete([*PROMPT, *first.ids, 7], **GREEDY)
    context.complete([*PROMPT[:5], 9, *PROMPT[6:]], **GREEDY)
    uses = [
        (r.cache.cause, r.cache.reused, r.cache.dropped, r.cache.evaluated) for r in context.runs
    ]
    assert uses == [("cold", 0, 0, 20), ("extended", 25, 0, 2), ("edited", 5, 27, 15)]
    assert [t.id for t in context.runs[-1].cache.lost] == second.prompt.ids[5:] + second.ids[:-1]


def test_a_long_prompt_goes_through_in_batches(model, passes):
    run = Context(model).complete(PROMPT * 60, temperature=0, max_tokens=2)
    assert [len(ids) for ids in passes] == [512, 512, 176, 1]
    assert_as_in_a_new_context(model, run)


@pytest.mark.parametrize("after", [0, 1, 4, 5])
def test_ctrl_c_in_the_middle_of_a_pass_leaves_the_cache_right(model, monkeypatch, after):
    context, write, calls = Context(model), KVCache.append, iter(range(99))
    context.complete(PROMPT[:9] + PROMPT, **GREEDY)

    def interrupted(*args):
        result = write(*args)
        if next(calls) == after:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch:
        patch.setattr(KVCache, "append", interrupted)
        with pytest.raises(KeyboardInterrupt):
            context.complete(PROMPT, **GREEDY)
    assert context.runs[-1].stop.kind == "cancelled"
    assert_as_in_a_new_context(model, context.complete(PROMPT, **GREEDY))


def test_two_streams_on_one_context_do_not_corrupt_each_other(model):
    context = Context(model)
    streams = [context.stream(PROMPT, **GREEDY), context.stream(PROMPT[::-1], **GREEDY)]
    assert len(list(zip(*streams, strict=True))) == 6
    for stream in streams:
        assert_as_in_a_new_context(model, stream.result())


def test_a_stream_computes_only_what_is_asked_for(model, passes):
    stream = Context(model).stream(PROMPT, **GREEDY)
    assert passes == []
    assert len(list(islice(stream, 2))) == len(passes) == 2
    next(stream)
    stream.cancel()
    run = stream.result()
    assert (len(passes), len(run.steps), run.stop.kind, run.stop.step) == (3, 3, "cancelled", 2)


def test_a_request_cancelled_before_it_starts_leaves_the_cache_alone(model):
    context = Context(model)
    context.complete(PROMPT, **GREEDY)
    stream = context.stream([9, 9], **GREEDY)
    stream.cancel()
    use = stream.result().cache
    assert (use.reused, use.evaluated, use.dropped) == (0, 0, 0)
    assert context.complete(PROMPT, **GREEDY).cache.cause == "repeated"


def test_ctrl_c_while_a_token_is_chosen_leaves_a_true_record(tmp_path, monkeypatch):
    context = Context(tiny.scripted(tmp_path / "m.gguf", [b"one"]))
    stream = context.stream("hello")
    next(stream)
    monkeypatch.setattr("llmlab.engine.sequence.describe", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    [run] = context.runs[-1:]
    assert (run.text, run.stop.kind, run.stop.step) == ("one", "cancelled", 0)


def test_two_threads_on_one_stream_make_one_reply(model):
    stream = Context(model).stream(PROMPT, temperature=0, max_tokens=40)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: stream.result(), range(2))
    assert first is second
    assert first.ids == Context(model).complete(PROMPT, temperature=0, max_tokens=40).ids


@pytest.mark.parametrize(
    "call",
    [
        lambda model: llmlab.load(3),
        lambda model: llmlab.load(model.file.path, template=["a"]),
        lambda model: llmlab.load(model.file.path, overrides=["a=1"]),
        lambda model: llmlab.convert("folder", None),
        lambda model: Context("model.gguf"),
        lambda model: Context(model).branch("x", 0, 1),
        lambda model: Context(model).complete(np.array(3)),
        lambda model: llmlab.Sampling().apply([[1], [2, 3]]),
        lambda model: llmlab.quant.quantize(["a"], "F16"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(model, call):
    with pytest.raises(LLMLabError, match="must be"):
        call(model)


def test_a_stop_string_ends_the_work_and_never_reaches_the_stream(tmp_path, passes):
    model = tiny.scripted(tmp_path / "m.gguf", [b"Rome", b".\n#", b"#", b"# Next", b"more"])
    stream = Context(model).stream("hello", stop="###")
    assert [(s.text, s.held) for s in stream] == [("Rome", ""), (".\n", "#"), ("", "##"), ("", "")]
    run = stream.result()
    assert (run.text, run.stop.kind, run.stop.word, len(passes)) == ("Rome.\n", "word", "###", 4)


@pytest.mark.parametrize(
    ("n_ctx", "max_tokens", "text", "kind", "steps"),
    [
        (99, None, "onetwo", "eos", 3),
        (99, 3, "onetwo", "eos", 3),
        (99, 1, "one", "limit", 1),
        (99, 0, "", "limit", 0),
        (3, None, "onetwo", "context", 2),
    ],
)
def test_each_way_of_stopping(tmp_path, n_ctx, max_tokens, text, kind, steps):
    context = Context(tiny.scripted(tmp_path / "m.gguf", [b"one", b"two"]), n_ctx)
    run = context.complete("hello", max_tokens=max_tokens)
    assert (run.text, run.stop.kind, len(run.ids)) == (text, kind, steps)


def test_a_seed_fixes_the_run_and_a_run_records_its_seed(model):
    context = Context(model)
    runs = [context.complete(PROMPT, max_tokens=12, seed=seed) for seed in (1, 1, 2, None)]
    assert runs[0].ids == runs[1].ids != runs[2].ids
    assert context.complete(PROMPT, max_tokens=12, sampling=runs[3].sampling).ids == runs[3].ids


def test_a_step_holds_the_alternatives_and_what_the_samplers_did(model):
    [step] = Context(model).complete(PROMPT, max_tokens=1, top_k=3, top_p=1, min_p=0).steps
    best = np.argsort(-model.logits(PROMPT)[-1])[:20].tolist()
    assert [choice.token.id for choice in step.alternatives] == best
    assert [choice.removed_by for choice in step.alternatives] == [None] * 3 + ["top_k"] * 17
    assert sum(choice.chance for choice in step.alternatives) == pytest.approx(1)
    assert [(s.name, s.count) for s in step.samplers] == [("top_k", 3), ("temperature", 3)]
    assert step.samplers[0].mass == pytest.approx(sum(c.probability for c in step.alternatives[:3]))


def test_a_branch_takes_the_other_token_and_goes_on_from_it(model):
    context = Context(model)
    run = context.complete(PROMPT, **GREEDY)
    other = run.steps[2].alternatives[3].token.id
    branch = context.branch(run, 2, other).result()
    rest = Context(model).complete([*PROMPT, *run.ids[:2], other], temperature=0, max_tokens=3)
    assert branch.ids == [*run.ids[:2], other, *rest.ids]
    assert [step.forced for step in branch.steps] == [False, False, True, False, False, False]
    assert (branch.cache.reused, branch.cache.evaluated, branch.cache.dropped) == (21, 1, 4)
    assert_as_in_a_new_context(model, branch)


def test_a_branch_to_the_same_token_is_the_same_run(model):
    context = Context(model)
    run = context.complete(PROMPT, max_tokens=12, seed=3)
    again = context.branch(run, 4, run.ids[4]).result()
    assert (again.ids, again.text) == (run.ids, run.text)


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        (None, {}, "prompt must be"),
        ([1, 999], {}, r"prompt\[1\] is 999"),
        ([{"role": "user", "content": "Hi"}], {}, r"model.prompt\(messages\)"),
        ("a" * 32, {}, "32 tokens.* context of 32"),
        ("a", {"max_tokens": -3}, "max_tokens"),
        ("a", {"max_token": 3}, "Did you mean max_tokens"),
        ("a", {"top_p": float("nan")}, "top_p"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(model, passes, prompt, options, words):
    with pytest.raises(LLMLabError, match=words):
        Context(model, n_ctx=32).stream(prompt, **options)
    assert passes == []


def test_a_cache_larger_than_memory_gives_both_sizes(tiny_path):
    model = llmlab.load(tiny_path, overrides={"llama.context_length": np.uint64(2**40)})
    with pytest.raises(LLMLabError, match=r"524,288.0 GiB, and this machine has [\d.,]+ GiB"):
        Context(model, n_ctx=2**40)


def test_a_prompt_from_another_vocabulary_is_refused(model, smol):
    with pytest.raises(LLMLabError, match="another vocabulary"):
        Context(smol).complete(model.prompt([{"role": "user", "content": "Hi"}]))


def test_a_chat_takes_the_templates_inputs_as_a_server_does(model):
    moody = model.with_template("{{ mood }} {{ tools[0].name }} {{ messages[0].content }}")
    inputs = {"tools": [{"name": "saw"}], "variables": {"mood": "glad"}}
    run = Context(moody).chat([{"role": "user", "content": "hi"}], max_tokens=0, **inputs)
    assert run.prompt.text == "glad saw hi"
