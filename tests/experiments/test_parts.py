"""Hooks, steering and parts of one's own, against transformers and llama.cpp."""

import json
import subprocess
import urllib.request

import numpy as np
import pytest

import llmlab
from llmlab import Context, ControlVector, LLMLabError, Run
from llmlab.interpret.parts import hook_names
from llmlab.kernels.numpy.activations import log_softmax
from llmlab.kernels.numpy.attention import attend
from llmlab.quant import CustomFormat, compare_formats, dequantize, quantize
from llmlab.views.static import static_html
from tests import checkpoints, families, peers

IDS = list(range(30, 50))
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
HOOKS = {"blk.0.ffn_out": lambda x: -2 * x, **llmlab.heads_off([(1, 2)])}


def greedy(model, hooks=None):
    ids = list(IDS)
    for _ in range(8):
        logits = model.logits(ids, hooks)[-1]
        logits[list(model.stop_ids)] = -np.inf
        ids.append(int(logits.argmax()))
    return ids[len(IDS) :]


@pytest.mark.slow
def test_hooks_are_transformers_forward_hooks(tmp_path):
    torch, transformers = peers.module("torch"), peers.module("transformers")
    model = llmlab.load(folder := checkpoints.write_llama(tmp_path / "a"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    first, second = theirs.model.layers[:2]
    width = first.self_attn.head_dim
    keeps = (torch.arange(first.self_attn.o_proj.in_features) // width != 2).float()
    theirs.model.embed_tokens.register_forward_hook(lambda _, x, out: out.flip(-1))
    first.mlp.register_forward_hook(lambda _, x, out: -2 * out)
    first.self_attn.v_proj.register_forward_hook(lambda _, x, out: out.abs())
    first.register_forward_hook(lambda _, x, out: out + 0.1)
    second.self_attn.o_proj.register_forward_pre_hook(lambda _, x: x[0] * keeps)
    second.self_attn.o_proj.register_forward_hook(lambda _, x, out: 3 * out)
    hooks = HOOKS | {"embedding": lambda x: x[:, ::-1], "blk.0.v": np.abs}
    hooks |= {"blk.0.residual": lambda x: x + 0.1, "blk.1.attn_out": lambda x: 3 * x}
    with torch.no_grad():
        wanted = theirs(torch.tensor([IDS])).logits[0].numpy()
    assert peers.mean_kl(wanted, model.logits(IDS, hooks)) < 1e-9
    assert peers.mean_kl(wanted, model.logits(IDS)) > 1e-2


@pytest.mark.parametrize("family", ["gemma3", "qwen3moe", "lfm2", "qwen35"])
def test_every_named_hook_is_called_and_attribution_adds_up(tmp_path, family):
    model, seen = llmlab.load(families.write(family, tmp_path)), set()
    names = list(hook_names(model.decoder))
    hooks = {name: lambda x, name=name: (seen.add(name), x)[1] for name in names}
    assert model.logits(IDS, hooks) == pytest.approx(model.logits(IDS), abs=1e-4)
    assert seen == set(names) == set(model.activations(IDS))
    # What is left once the parts are taken away is the embedding's own share.
    parts, inside = llmlab.attribute_logit(model, IDS, 40), model.activations(IDS)
    last, norm = inside[f"blk.{len(model.layers) - 1}.residual"][-1], model.decoder.output_norm
    embedded = inside["embedding"][-1] * norm.weight / np.sqrt(np.mean(last**2) + norm.epsilon)
    assert parts.baseline == pytest.approx(model.decoder.output(embedded[None])[0, 40], abs=2e-3)


@pytest.mark.parametrize("kernels", ["numpy", pytest.param("numba", marks=pytest.mark.slow)])
def test_a_context_runs_its_hooks_and_the_run_says_so(tiny_path, tmp_path, kernels):
    model = llmlab.load(tiny_path, kernels=kernels)
    context = Context(model, hooks=HOOKS, cache_type="F32")
    run = context.complete(IDS, **GREEDY)
    assert run.ids == greedy(model, HOOKS) != greedy(model)
    assert "blk.0.ffn_out" in static_html(Run.load(run.save(tmp_path / "a.json")))
    assert run.trace(3).removed_by(run.ids[3]) is None
    with pytest.raises(LLMLabError, match="no file can hold"):
        context.save_slot(tmp_path / "a.slot")
    with pytest.raises(LLMLabError, match="was made with"):
        Context(model).branch(run, 2, 40)


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ({"blk.9.residual": abs}, "blk.0 to blk.1"),
        ({"blk.0.resid": abs}, "blk.0.residual"),
        ({"blk.0.heads": lambda x: x[0]}, r"blk.0.heads.*shape"),
        ({"blk.0.q": lambda x: None}, "blk.0.q"),
        ({"blk.0.q": lambda x, hook: x}, r"must take \(x\)"),
        ({"blk.0.q": 3}, "a function"),
    ],
)
def test_a_slip_in_a_hook_is_named(model, hooks, words):
    with pytest.raises(LLMLabError, match=words):
        model.logits(IDS, hooks)
    with pytest.raises(LLMLabError, match=words):
        Context(model, hooks=hooks).complete(IDS, max_tokens=1)


def test_a_recurrent_state_is_changed_at_every_token(tmp_path):
    model, hooks = llmlab.load(families.write("qwen35", tmp_path)), {"blk.0.state": np.zeros_like}
    hooked = log_softmax(model.logits(IDS, hooks))
    assert hooked[-2, IDS[-1]] == pytest.approx(
        model.score(IDS[:-1], [IDS[-1:]], hooks)[0], abs=1e-4
    )
    assert peers.mean_kl(model.logits(IDS), hooked) > 1e-4
    assert np.isfinite(llmlab.ablate_heads(model, IDS[:4], 40).values).any()


def test_ablation_and_patching_are_one_run_for_each_cell(model):
    def logprob(ids, hooks=None):
        return log_softmax(model.logits(ids, hooks))[-1, 40]

    ablated = llmlab.ablate_heads(model, IDS, 40)
    change = logprob(IDS, llmlab.heads_off([(1, 2)])) - logprob(IDS)
    assert ablated.values[1, 2] == pytest.approx(change, abs=1e-4)
    other = [*IDS[:16], 99, *IDS[17:]]
    patched, clean = (
        llmlab.patch_activations(model, IDS, other, 40),
        model.activations(IDS)["blk.0.residual"],
    )
    hook = {"blk.0.residual": lambda x, positions: np.where(positions[:, None] == 16, clean, x)}
    share = (logprob(other, hook) - logprob(other)) / (logprob(IDS) - logprob(other))
    assert patched.values[0, 16] == pytest.approx(share, abs=1e-2)
    assert patched.values[1, 15:] == pytest.approx([0, 0, 0, 0, 1], abs=1e-2)
    assert "Activation patching" in static_html(patched)


@pytest.mark.slow
def test_a_control_vector_gives_llama_cpps_probabilities(model, tiny_path, tmp_path):
    vector = llmlab.control_vector(model, [IDS], [IDS[:7]])
    path = vector.save(tmp_path / "v.gguf")
    steered = llmlab.load(tiny_path, control_vector=(path, 0.5)).logits(IDS)
    assert steered == pytest.approx(
        model.logits(IDS, ControlVector.load(path).hooks(0.5)), abs=1e-4
    )
    flags = ("--control-vector-scaled", f"{path}:0.5", "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    with peers.llama_server(tiny_path, *flags) as url:
        body = json.dumps(
            {"prompt": IDS, "n_predict": 1, "n_probs": 50, "logit_bias": [[70, 100]]}
        ).encode()
        reply = json.load(urllib.request.urlopen(f"{url}/completion", body))
    theirs = {
        each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]
    }
    ours, plain = (log_softmax(rows)[-1, list(theirs)] for rows in (steered, model.logits(IDS)))
    assert ours == pytest.approx(list(theirs.values()), abs=1e-3)
    assert plain != pytest.approx(ours, abs=0.05)


def test_a_format_of_ones_own_is_like_the_one_that_it_copies(model):
    mine = CustomFormat("mine", 4.5, lambda w: dequantize(quantize(w, "Q4_0"), "Q4_0"))
    costs = compare_formats(model.file.tensors["blk.0.attn_q.weight"], [mine, "Q4_0"])
    assert costs["mine"] == costs["Q4_0"]
    both = llmlab.compare(model, mine, "the cat is on the mat")
    assert (both.mean_kl > 0, "weights in mine" in both.names[1]) == (True, True)
    with pytest.raises(LLMLabError, match=r"The format bad.*shape"):
        model.with_weights(CustomFormat("bad", 1, lambda w: w[0]))


def test_changed_weights_leave_the_model_and_its_caches_alone(model, tmp_path):
    before = model.logits(IDS)
    other = model.with_weights(lambda name, w: 0 * w if name == "blk.0.ffn_down.weight" else w)
    assert other.logits(IDS) == pytest.approx(
        model.logits(IDS, {"blk.0.ffn_out": np.zeros_like}), abs=1e-4
    )
    assert (model.logits(IDS) == before).all()
    (context := Context(other)).complete(IDS, max_tokens=1)
    with pytest.raises(LLMLabError, match="another model"):
        Context(model).restore_slot(context.save_slot(tmp_path / "a.slot"))


def test_an_attention_of_ones_own_runs_and_is_drawn(model):
    def even(q, k, v, scoring):
        return attend(0 * q, k, v, scoring)

    other = model.with_attention(even)
    same = {f"blk.{n}.q": np.zeros_like for n in range(2)}
    run = Context(other, cache_type="F32").complete(IDS, **GREEDY)
    assert (run.ids, run.request.parts) == (greedy(model, same), ("the attention even",))
    weights = other.activations(IDS)["blk.1.attention"]
    assert weights[0, 3, :5] == pytest.approx([0.25] * 4 + [0])
    assert llmlab.explore(weights, model.tokenizer.tokens(IDS)).shown is not None
    with pytest.raises(LLMLabError, match=r"The attention.*shape"):
        model.with_attention(lambda q, k, v: k).logits(IDS)


def test_a_rule_for_eviction(model, tmp_path):
    def run(**options):
        settings = GREEDY | {"max_tokens": 30} | options.pop("settings", {})
        return Context(model, 32, **options).complete(IDS, **settings)

    sinks = run(evict=lambda positions: np.r_[positions[:4], positions[12:]])
    built_in = run(
        settings={
            "context_shift": True,
            "n_keep": 4 - len(model.tokenizer.added_bos),
            "n_discard": 8,
        }
    )
    assert (sinks.ids, sinks.shifts) == (built_in.ids, built_in.shifts)
    assert Run.load(sinks.save(tmp_path / "a.json")).shifts == sinks.shifts
    with pytest.raises(LLMLabError, match="evict"):
        run(evict=lambda positions: positions)


@pytest.mark.slow
def test_a_type_for_each_tensor_is_llama_quantizes(tiny_path, tmp_path, command):
    flags = ("--tensor-type", "attn_v=q8_0", "--tensor-type", r"blk\.1\.ffn_.*=q5_1")
    theirs, ours = tmp_path / "theirs.gguf", tmp_path / "ours.gguf"
    subprocess.run(
        [peers.program("llama-quantize"), *flags, tiny_path, theirs, "Q4_0"],
        check=True,
        capture_output=True,
    )
    assert command("quantize", *flags, tiny_path, ours, "Q4_0")[0] == 0
    a, b = (
        {n: t.type for n, t in llmlab.gguf.read(path).tensors.items()} for path in (theirs, ours)
    )
    assert (a, b["blk.1.ffn_up.weight"]) == (b, "Q5_1")
