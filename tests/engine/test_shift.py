import json
import re
import urllib.request

import numpy as np
import pytest

import llmlab
from llmlab import Context, LLMLabError
from llmlab.kernels.numpy.activations import log_softmax
from tests import families, peers, tiny
from tests.engine.checking import assert_as_in_a_new_context

PROMPT = list(range(40, 60))
LONG = {"max_tokens": 50, "seed": 1, "ignore_eos": True, "context_shift": True}
# GPT-2 cannot shift, and the others start with a state, which keeps a trace of the discarded tokens.
INEXACT = ("gpt2", "qwen35", "qwen3next", "granitehybrid", "mamba2", "nemotron_h", "lfm2moe")


def one_layer(name, folder):
    file = llmlab.gguf.read(families.write(name, folder))
    architecture = file.metadata["general.architecture"]
    changes = {f"{architecture}.block_count": 1}
    pattern = f"{architecture}.attention.sliding_window_pattern"
    changes |= {pattern: [True]} if pattern in file.metadata else {}
    tensors = [
        t for n, t in file.tensors.items() if n.startswith("blk.0.") or not n.startswith("blk.")
    ]
    tensors = [
        t for t in tensors if not re.search(r"per_layer|\.(inp_gate|proj|post_norm)\.", t.name)
    ]
    unused = ["shared_kv_layers", "per_layer_input"]
    if not any("_exps" in tensor.name for tensor in tensors):
        unused += ["expert_gating_func", "expert_weights_scale"]
    kept = {key: value for key, value in file.stored.items() if not key.endswith(tuple(unused))}
    llmlab.gguf.write(folder / "one.gguf", kept | changes, tensors)
    return llmlab.load(folder / "one.gguf")


def gaps_from_a_fresh_read(model, run):
    """For each step, against a new context that is given only the tokens that were still there."""
    ids = run.prompt.ids
    for index, step in enumerate(run.steps):
        for shift in (shift for shift in run.shifts if shift.step == index):
            del ids[shift.kept : shift.kept + shift.discarded]
        [fresh] = Context(model, run.request.n_ctx).complete(ids, max_tokens=1).steps
        yield max(
            abs(a.logprob - b.logprob)
            for a, b in zip(step.alternatives, fresh.alternatives, strict=True)
        )
        ids.append(step.token.id)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in families.VARIANTS if not name.startswith(INEXACT)]
)
def test_with_one_layer_a_shift_is_exact(tmp_path, name):
    """A first layer's keys and values depend on their own token and position alone."""
    model = one_layer(name, tmp_path)
    run = Context(model, 32).complete(PROMPT, **LONG | {"max_tokens": 30}, n_keep=3)
    assert [(s.step, s.kept, s.discarded) for s in run.shifts] == [(12, 3, 14), (26, 3, 14)]
    assert max(gaps_from_a_fresh_read(model, run)) < 1e-4


def test_with_two_layers_it_is_not(model):
    gaps = list(gaps_from_a_fresh_read(model, Context(model, 32).complete(PROMPT, **LONG)))
    assert max(gaps[:12]) < 1e-4 < 0.01 < gaps[12]


def test_it_is_off_unless_asked_for(model):
    run = Context(model, 32).complete(PROMPT, ignore_eos=True)
    assert (run.stop.kind, len(run.steps), run.shifts) == ("context", 12, ())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bos", "prefix", "settings", "kept", "discarded"),
    [
        (False, None, {}, 0, 15),
        (True, None, {"n_keep": 4}, 5, 13),
        (True, None, {"n_keep": -1}, 20, 5),
        (False, None, {"n_keep": 99}, 28, 1),
        (False, None, {"n_discard": 99}, 0, 31),
        (True, "abc", {"n_keep": 1, "n_discard": 2}, 5, 2),
    ],
)
def test_what_is_kept(tiny_path, bos, prefix, settings, kept, discarded):
    model = llmlab.load(tiny_path, overrides={"tokenizer.ggml.add_bos_token": bos})
    context = Context(model, 32, shared_prefix=prefix)
    run = context.complete(PROMPT, **LONG, **settings)
    assert (run.shifts[0].kept, run.shifts[0].discarded, run.stop.kind) == (
        kept,
        discarded,
        "limit",
    )
    left = len(run.prompt.ids) + 49 - len(run.shifts) * discarded
    assert run.slot_lengths == (left,)


def test_shifted_entries_are_never_reused_or_saved(model, tmp_path):
    context = Context(model, 32)
    first = context.complete(PROMPT, **LONG, n_keep=5)
    assert Context(model).restore_slot(context.save_slot(tmp_path / "s")).ids == PROMPT[:5]
    assert model.forecast(first, PROMPT).reused == 5
    run = context.complete(PROMPT, max_tokens=3, seed=1)
    assert (run.cache.reused, run.cache.cause, run.cache.evicted) == (5, "evicted", 14)
    assert_as_in_a_new_context(model, run)


@pytest.mark.slow
def test_a_shifted_run_can_be_traced_branched_and_resumed(model):
    context = Context(model, 32)
    run = context.complete(PROMPT, **LONG, n_keep=2)
    logprob = log_softmax(run.trace(40).logits)[run.ids[40]]
    assert logprob == pytest.approx(run.steps[40].logprob, abs=1e-3)
    assert context.branch(run, 40, run.ids[40]).result().ids == run.ids
    stream = context.stream(PROMPT, **LONG, n_keep=2)
    for _ in zip(range(30), stream, strict=False):
        context.complete([7, 7], max_tokens=1)  # takes the slot away
    assert stream.result().ids == run.ids


def test_ctrl_c_in_the_middle_of_a_shift_leaves_the_cache_right(model):
    context = Context(model, 32)
    context.complete(PROMPT, max_tokens=0)

    def turn_back(layer, keys):
        if layer:
            raise KeyboardInterrupt
        return np.zeros_like(keys)

    with pytest.raises(KeyboardInterrupt):
        context.slots[0].cache.shift(2, 5, turn_back)
    assert_as_in_a_new_context(model, context.complete(PROMPT, max_tokens=2))


@pytest.mark.slow
def test_llama_server_shifts_at_the_same_places(tmp_path):
    path = tiny.write_llama(tmp_path / "m.gguf")
    url = f"http://127.0.0.1:{(port := peers.free_port())}"
    command = [peers.program("llama-server"), "-m", path, "--port", str(port), "--context-shift"]
    command += [
        "--host",
        "127.0.0.1",
        "-np",
        "1",
        "-c",
        "256",
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
    ]
    request = {"temperature": 0, "max_tokens": 150, "ignore_eos": True, "n_keep": 10}
    request["logit_bias"] = [[3 + byte, False] for byte in range(128, 256)]  # it insists on UTF-8
    body = request | {"prompt": PROMPT * 12, "return_tokens": True}
    with (
        peers.serving(command, f"{url}/health"),
        urllib.request.urlopen(f"{url}/completion", json.dumps(body).encode()) as response,
    ):
        theirs = json.load(response)
    run = Context(llmlab.load(path), 256).complete(PROMPT * 12, **request, context_shift=True)
    assert (len(run.shifts), run.slot_lengths[0]) == (2, theirs["tokens_cached"])
    assert run.ids == theirs["tokens"]


def test_what_cannot_shift_is_refused(model, tmp_path):
    with pytest.raises(LLMLabError, match="needs RoPE"):
        Context(llmlab.load(families.write("gpt2", tmp_path))).complete(PROMPT, **LONG)
    with pytest.raises(LLMLabError, match="need context_shift"):
        Context(model).complete(PROMPT, n_keep=4)
    with pytest.raises(LLMLabError, match=r"20 tokens.* context of 20"):
        Context(model, 20).complete(PROMPT, **LONG)


def test_an_edit_after_a_shift_is_still_an_edit(model):
    context = Context(model, 32)
    run, edited = context.complete(PROMPT, **LONG, n_keep=5), [*PROMPT[:9], 7, 7]
    assert model.forecast(run, PROMPT).cause == "evicted"
    for use in (model.forecast(run, edited), context.forecast(edited)):
        assert (use.cause, use.reused, use.difference.position) == ("edited", 5, 9)
