import gc
import json
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, islice
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llmlab
from llmlab import Context, LLMLabError
from llmlab.cache.kv import KVCache
from tests import peers
from tests.engine.checking import assert_as_in_a_new_context

A, B, C = (list(range(start, start + 20)) for start in (40, 70, 100))
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
PREFIX = "You are terse. "


def uses(context):
    return [(run.cache.slot, run.cache.cause, run.cache.reused) for run in context.runs]


def test_a_prompt_goes_to_the_longest_shared_prefix_and_then_to_the_oldest(model):
    context = Context(model, slots=2)
    for prompt in (A, B, [*A[:9], 7], C, [*A[:9], 7], B):
        context.complete(prompt, **GREEDY)
    assert uses(context) == [
        (1, "cold", 0), (0, "cold", 0), (1, "edited", 9),
        (0, "edited", 0), (1, "repeated", 9), (0, "evicted", 0),
    ]  # fmt: skip


def test_one_token_in_common_does_not_throw_a_conversation_out(model):
    context = Context(model, slots=2)
    for prompt in ([5, *A], [5, *B], [5, *A], [5, *B]):
        context.complete(prompt, **GREEDY)
    assert [run.cache.cause for run in context.runs] == ["cold", "cold", "repeated", "repeated"]


def test_a_short_prompt_that_a_long_one_goes_on_from_is_used(model):
    context = Context(model, slots=2)
    context.complete(A[:3], max_tokens=0)
    assert context.complete(A * 5, max_tokens=0).cache.reused == 3


def test_a_request_can_name_its_slot_or_do_without_the_cache(model):
    context = Context(model, slots=2)
    for more in ({"id_slot": 0}, {"id_slot": 1}, {"id_slot": 1, "cache_prompt": False}):
        context.complete(A, **GREEDY, **more)
    assert uses(context) == [(0, "cold", 0), (1, "cold", 0), (1, "cold", 0)]


def test_eight_slots_read_a_shared_prefix_once_and_decode_together(model, passes):
    prompts = [f"{n} " * (n + 1) for n in range(8)]
    runs = Context(model, slots=8, shared_prefix=PREFIX).complete_many(prompts, **GREEDY)
    prefix, own = model.tokenizer.encode(PREFIX), [model.tokenizer.encode(p) for p in prompts]
    assert passes[:2] == [prefix, [id for ids in own for id in ids]]
    assert [len(ids) for ids in passes[2:]] == [8, 8, 8]
    assert {run.cache.slot for run in runs} == set(range(8))
    for run, ids in zip(runs, own, strict=True):
        assert run.prompt.ids == prefix + ids
        assert (run.cache.shared, run.cache.reused) == (len(prefix), len(prefix))
        assert run.ids == Context(model).complete(prefix + ids, **GREEDY).ids
        assert_as_in_a_new_context(model, run)


def test_eight_slots_on_the_default_model_each_give_what_they_give_alone(smol, passes):
    prefix = "<|im_start|>system\nAnswer in one short sentence.<|im_end|>\n"
    lands = ("France", "Japan", "Peru", "Kenya", "Spain", "New Zealand", "Canada", "Egypt")
    prompts = [
        f"<|im_start|>user\nThe capital of {x}?<|im_end|>\n<|im_start|>assistant\n" for x in lands
    ]
    runs = Context(smol, slots=8, shared_prefix=prefix).complete_many(prompts, max_tokens=8, seed=1)
    assert sum(ids.count(smol.tokenizer.encode("Answer")[0]) for ids in passes) == 1
    for prompt, run in zip(prompts, runs, strict=True):
        assert run.ids == Context(smol).complete(prefix + prompt, max_tokens=8, seed=1).ids
        assert_as_in_a_new_context(smol, run)


def test_the_ids_are_bos_then_the_prefix_then_the_prompt_without_its_bos(tiny_path):
    model = llmlab.load(tiny_path, overrides={"tokenizer.ggml.add_bos_token": True})
    context, encode = Context(model, shared_prefix="he"), model.tokenizer.encode
    chat = model.prompt([{"role": "system", "content": "llo"}])
    for prompt, own in (("llo", encode("llo")), ([0, 9], [0, 9]), ([9], [0, 9]), (chat, chat.ids)):
        assert context.complete(prompt, max_tokens=0).prompt.ids == encode("he") + own[1:]
    whole = context.runs[-1].prompt
    assert whole.text == "he" + chat.text
    assert all(whole.text[t.start : t.end] == t.text for t in whole.tokens[1:])
    assert "".join(whole.text[span.start : span.end] for span in whole.spans) == whole.text
    assert whole.tokens[1].path == "shared_prefix"


def test_a_new_prefix_is_for_later_requests_only(model):
    context = Context(model, shared_prefix="old ")
    under_way, queued = context.stream("a", **GREEDY), context.stream("b", **GREEDY)
    next(under_way)
    context.shared_prefix = "newer "
    runs = [context.complete("c", **GREEDY), under_way.result(), queued.result()]
    runs.append(context.complete(runs[1].prompt, **GREEDY))
    assert [run.prompt.text for run in runs] == ["newer c", "old a", "old b", "newer a"]
    for run in runs:
        assert_as_in_a_new_context(model, run)
    context.shared_prefix = None
    assert context.complete("c", **GREEDY).prompt.text == "c"


def test_a_prefix_that_is_refused_leaves_the_old_one(model):
    context = Context(model, n_ctx=8, shared_prefix="ab")
    with pytest.raises(LLMLabError, match=r"7 tokens.* context of 8"):
        context.shared_prefix = "abcdefg"
    assert context.shared_prefix == "ab"


def test_streams_that_are_read_in_turn_share_passes(model, passes):
    context = Context(model, slots=3)
    streams = [context.stream(prompt, **GREEDY) for prompt in (A, B, C)]
    assert len(list(zip(*streams, strict=True))) == 4
    assert [len(ids) for ids in passes] == [60, 3, 3, 3]


def test_a_waiting_request_joins_the_batch_when_a_slot_comes_free(model, passes):
    context = Context(model, slots=2)
    lengths = {2: A, 6: B, 3: C}
    streams = [context.stream(p, **GREEDY | {"max_tokens": n}).start() for n, p in lengths.items()]
    runs = [stream.result() for stream in streams]
    assert [len(ids) for ids in passes] == [40, 2, 21, 2, 2, 1]
    assert [len(run.ids) for run in runs] == [2, 6, 3]


def test_a_long_prompt_does_not_hold_up_a_reply(model, passes):
    context = Context(model, slots=2)
    talking = context.stream(A, **GREEDY).start()
    next(talking)
    context.complete(B * 60, max_tokens=0)
    assert [len(ids) for ids in passes] == [20, 512, 512, 179]


def test_a_stream_that_is_dropped_frees_its_slot(model):
    context = Context(model, slots=2)
    next(context.stream(A, **GREEDY).start())
    gc.collect()
    assert context.complete(A, **GREEDY).cache.cause == "repeated"


@pytest.mark.slow
def test_more_threads_than_slots_each_get_their_own_reply(model, passes):
    context, prompts = Context(model, slots=3), [[n, *A] for n in range(3, 15)]
    ready = threading.Barrier(len(prompts))

    def ask(prompt):
        ready.wait()
        return context.complete(prompt, **GREEDY | {"max_tokens": 20})

    with ThreadPoolExecutor(len(prompts)) as pool:
        runs = list(pool.map(ask, prompts))
    assert sum(map(len, passes)) == 12 * (21 + 19)  # nobody lost a slot and had to start again
    for prompt, run in zip(prompts, runs, strict=True):
        assert run.prompt.ids == prompt
        assert_as_in_a_new_context(model, run)


def test_one_requests_failure_does_not_end_the_others(model):
    context = Context(model, slots=2)
    bad = context.stream(A, samplers=[lambda candidates, history: 1 / 0]).start()
    assert len(context.complete(B, **GREEDY).ids) == 4
    with pytest.raises(ZeroDivisionError):
        bad.result()
    assert context.complete(A, **GREEDY).cache.cause == "repeated"


def test_a_sampler_that_calls_its_own_context_is_refused_and_does_not_hang(model):
    context = Context(model)
    with pytest.raises(LLMLabError, match="context that it runs in"):
        context.complete(A, samplers=[lambda candidates, history: context.complete(B)])


def interrupt_after(writes):
    write, calls = KVCache.append, count()

    def interrupted(*args):
        if next(calls) == writes:
            raise KeyboardInterrupt
        return write(*args)

    return patch.object(KVCache, "append", interrupted)


def test_ctrl_c_cancels_every_prompt_of_a_batch(model):
    context = Context(model, slots=2)
    with interrupt_after(5), pytest.raises(KeyboardInterrupt):
        context.complete_many([A, B, C], **GREEDY)
    assert [run.stop.kind for run in context.runs] == ["cancelled"] * 3


ACTIONS = [
    "repeat",
    "extend",
    "edit",
    "shorten",
    "interrupt",
    "pause",
    "save",
    "restore",
    "prefix",
    "shift",
]


@pytest.mark.slow
@settings(max_examples=120)
@given(
    st.integers(1, 3),
    st.lists(
        st.tuples(st.sampled_from(ACTIONS), st.integers(0, 30), st.integers(3, 6)), max_size=12
    ),
)
def test_any_series_of_requests_over_any_slots_agrees_with_a_new_context(
    model, tmp_path_factory, slots, actions
):
    context, saved = Context(model, 64, slots), tmp_path_factory.mktemp("slot") / "s.gguf"
    past, paused = [A[:6]], []
    for action, n, id in actions:
        ids, quick = past[n % len(past)], {"max_tokens": 3, "seed": id, "ignore_eos": True}
        edited = [*ids[: n % len(ids)], id, *ids[n % len(ids) + 1 :]]
        prompts = {"extend": [*ids, id], "edit": edited, "shorten": ids[: n + 1]}
        if action == "interrupt":
            with interrupt_after(n % 6), suppress(KeyboardInterrupt):
                context.complete_many([edited, ids], **quick)
        elif action == "pause":
            paused.append(context.stream(edited, **quick))
            list(islice(paused[-1], n % 3))
        elif action == "save" and context.slots[n % slots].ids:
            context.save_slot(saved, n % slots)
        elif action == "restore" and saved.exists():
            context.restore_slot(saved, n % slots)
        elif action == "prefix":
            context.shared_prefix = "abc"[: n % 4]
        elif action == "shift":
            long = [*ids, *A * 3][:58]
            context.complete(long, **quick | {"max_tokens": 9}, context_shift=True, n_keep=n)
            past.append(long[:20])
        else:
            run = context.complete(prompts.get(action, ids), **quick)
            assert run.cache.reused + run.cache.evaluated == len(run.prompt.ids)
            assert_as_in_a_new_context(model, run)
            past.append(run.prompt.ids[run.prompt.shared :] + run.ids)
    for stream in paused:
        assert_as_in_a_new_context(model, stream.result())
    for run in context.complete_many(past, max_tokens=2, seed=0):
        assert_as_in_a_new_context(model, run)


def test_llama_server_chooses_the_same_slots_and_reuses_as_much(smol):
    url = f"http://127.0.0.1:{(port := peers.free_port())}"
    command = [peers.program("llama-server"), "-m", smol.file.path, "--port", str(port)]
    command += ["--host", "127.0.0.1", "-np", "3", "-c", "768", "--cache-ram", "0"]
    a, b, c, d = ([1, *range(start, start + 20)] for start in (400, 500, 600, 700))
    context = Context(smol, 256, slots=3)
    with peers.serving(command, f"{url}/health"):
        for prompt in (a, b, [*a, 9, 9], c, b[:12], d, a, [*c[:9], 5, 5], [*d, *a]):
            request = {"temperature": 0, "max_tokens": 2, "ignore_eos": True}
            body = json.dumps(request | {"prompt": prompt}).encode()
            with urllib.request.urlopen(f"{url}/completion", body) as response:
                theirs = json.load(response)
            use = context.complete(prompt, **request).cache
            assert (use.slot, use.reused) == (theirs["id_slot"], theirs["timings"]["cache_n"])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: Context(model, slots=0), "slots"),
        (lambda model: Context(model, slots=257), "1 to 256, not 257"),
        (lambda model: Context(model, shared_prefix=[{"role": "system"}]), "shared_prefix"),
        (lambda model: Context(model, slots=2).complete("a", id_slot=2), "id_slot"),
        (lambda model: Context(model).complete_many("abc"), "list of prompts"),
        (lambda model: Context(model).complete_many(["a", ""]), "prompt is empty"),
    ],
)
def test_bad_input_is_named_before_any_work(model, passes, call, words):
    with pytest.raises(LLMLabError, match=words):
        call(model)
    assert passes == []


def interrupt_at(event_number):
    """A profiler that raises where a real Ctrl-C can: as a function starts, or a built-in returns."""
    events = count()

    def profile(frame, event, argument):
        is_ours = frame.f_globals["__name__"].startswith(
            ("llmlab.context", "llmlab.engine", "llmlab.cache", "llmlab.stop")
        )
        if event in ("call", "c_return") and is_ours and next(events) == event_number:
            raise KeyboardInterrupt

    return profile


@pytest.mark.slow
def test_wherever_ctrl_c_lands_the_context_and_its_other_requests_stay_right(model):
    quick, kept = {"max_tokens": 3, "seed": 1, "ignore_eos": True, "stop": "##"}, []
    expected = Context(model).complete(B[:4], **quick)
    for event_number in count(step=2):
        context = Context(model, 8, slots=2)
        other = context.stream(B[:4], **quick).start()
        sys.setprofile(interrupt_at(event_number))
        try:
            context.complete(A[:7], **quick, context_shift=True, n_keep=1)
            break
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)  # as IPython does, which keeps the stream alive
        finally:
            sys.setprofile(None)
        assert (other.result().ids, other.result().text) == (expected.ids, expected.text)
        assert_as_in_a_new_context(model, context.complete(A[:5], max_tokens=2))
    assert len(kept) > 100


def test_a_stream_that_lost_its_slot_counts_what_it_read_again(model, passes):
    context = Context(model)
    streams = [context.stream(prompt, **GREEDY) for prompt in (A, B)]
    list(zip(*streams, strict=True))
    uses = [stream.result().cache for stream in streams]
    assert sum(use.evaluated + use.reread + 3 for use in uses) == sum(map(len, passes))


def test_a_branch_keeps_its_runs_prefix(model):
    context = Context(model, shared_prefix="old ")
    run = context.complete("a", **GREEDY)
    context.shared_prefix = "new "
    assert_as_in_a_new_context(model, context.branch(run, 2, 9).result())


def test_a_sampler_that_raises_stop_iteration_is_not_taken_for_the_end(model):
    with pytest.raises(RuntimeError, match="StopIteration"):
        Context(model).complete(A, samplers=[lambda candidates, history: next(iter([]))])
