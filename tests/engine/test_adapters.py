"""GGUF adapters: against llama.cpp, on each kind of kernels, and never sharing a cache."""

import numpy as np
import pytest

import llmlab
from llmlab import Context, LLMLabError, Run
from llmlab.views.static import static_html
from tests import adapters, families, ollama, peers, tiny
from tests.doctor.patients import finding
from tests.server.talk import Client, served

IDS = list(range(30, 70))
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def pair(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [adapters.write_gguf(folder / f"{n}.gguf", model, seed=n) for n in range(2)]


@pytest.fixture(scope="module")
def tuned(tiny_path, pair):
    return llmlab.load(tiny_path, lora=[pair[0], (pair[1], -0.5)], kernels="numpy")


def test_several_adapters_are_their_products_added_to_the_weights(tuned, pair, tmp_path):
    metadata, arrays = tiny.llama()
    for path, scale in zip(pair, (1, -0.5), strict=True):
        own = {name: tensor.dequantize() for name, tensor in llmlab.gguf.read(path).tensors.items()}
        for name in (name for name in arrays if f"{name}.lora_a" in own):
            arrays[name] += scale * 8 / 4 * own[f"{name}.lora_b"] @ own[f"{name}.lora_a"]
    merged = llmlab.load(tiny.write(tmp_path / "merged.gguf", metadata, arrays))
    assert np.allclose(tuned.logits(IDS), merged.logits(IDS), atol=1e-4)
    assert "with LoRA of rank 4, with LoRA" in repr(tuned.layers[0].attention.q)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "qwen3moe", "gemma3"])
def test_stacked_matrices_and_experts_as_in_llama_cpp(tmp_path, family):
    base = llmlab.load(path := families.write(family, tmp_path))
    targets = ("attn_qkv", "attn_output", "ffn_up", "ffn_up_exps", "ffn_down_exps")
    lora = adapters.write_gguf(tmp_path / "lora.gguf", base, targets)
    theirs = peers.llama_logits(path, IDS, lora_path=str(lora), lora_scale=0.7)
    assert peers.normalised_error(theirs, llmlab.load(path, lora=(lora, 0.7)).logits(IDS)) < 1e-6
    assert peers.normalised_error(theirs, base.logits(IDS)) > 1e-3


@pytest.mark.slow
def test_both_kinds_of_kernels_over_a_quantized_base(tmp_path, pair):
    path = tiny.write_llama(tmp_path / "q.gguf", "Q4_0")
    plain, fast = (llmlab.load(path, lora=pair, kernels=k).logits(IDS) for k in ("numpy", "numba"))
    assert (
        peers.mean_kl(plain, fast)
        < 1e-6
        < 1e-2
        < peers.mean_kl(plain, llmlab.load(path).logits(IDS))
    )


@pytest.mark.parametrize("prefix", [None, "Be brief. "])
def test_a_cache_is_never_reused_under_other_scales(tuned, prefix):
    context = Context(tuned, slots=2, shared_prefix=prefix)
    scales = [None, [0, 0], [1, 1], None, [1, 1]]
    streams = [context.stream(IDS, lora=each, **GREEDY).start() for each in scales]
    for each, stream in zip(scales, streams, strict=True):
        alone = Context(
            tuned if each is None else tuned.with_lora_scales(each), shared_prefix=prefix
        )
        ours, theirs = (run.steps for run in (stream.result(), alone.complete(IDS, **GREEDY)))
        assert np.allclose([s.logprob for s in ours], [s.logprob for s in theirs], atol=1e-4)
    run = context.complete(IDS, lora=[2, 0], **GREEDY)
    assert (run.cache.reused, "other scales" in run.cache.notes[0]) == (0, True)
    assert context.complete(IDS, lora=[2, 0], **GREEDY).cache.evaluated == 1
    assert context.branch(run, 3, run.ids[3]).result().ids == run.ids


def test_what_is_saved_needs_the_same_adapters(model, tuned, pair, tiny_path, tmp_path):
    run = (context := Context(tuned)).complete(IDS, lora=[1, 0], **GREEDY)
    slot, saved = context.save_slot(tmp_path / "slot"), run.save(tmp_path / "run")
    assert (Run.load(saved).changes, "0.gguf" in static_html(run)) == (
        ("the adapter 0.gguf",),
        True,
    )
    assert Run.load(saved, tuned).trace(2).probabilities.any()
    assert Context(llmlab.load(tiny_path, lora=pair[0])).restore_slot(slot).ids
    for other in (model, tuned, llmlab.load(tiny_path, lora=pair[1])):
        with pytest.raises(LLMLabError, match="adapters"):
            Context(other).restore_slot(slot)
    with pytest.raises(LLMLabError, match="adapters"):
        Run.load(saved, model)
    with pytest.raises(LLMLabError, match="also the input"):
        run.save(pair[0], overwrite=True)


@pytest.mark.slow
def test_the_server_answers_as_llama_server_does(tiny_path, tuned, pair):
    def talk(client):
        said = [client.get("/lora-adapters").json()]
        body = {
            "prompt": IDS,
            "temperature": 0,
            "n_predict": 8,
            "ignore_eos": True,
            "return_tokens": True,
        }
        body["logit_bias"] = [[id, 20] for id in range(100, 125)]  # letters, as it needs UTF-8
        said += [
            client.ask(**body)["tokens"],
            client.ask(**body, lora=[{"id": 1, "scale": 2}])["tokens"],
        ]
        said += [client.post("/lora-adapters", json=[{"id": 0, "scale": -1}]).json()]
        # llama-server would reuse what the old scales left in its cache.
        return [
            *said,
            client.get("/lora-adapters").json(),
            client.ask(**body, cache_prompt=False)["tokens"],
        ]

    flags = ("--lora", pair[0], "--lora-scaled", f"{pair[1]}:-0.5", "-ctk", "f32", "-ctv", "f32")
    with peers.llama_server(tiny_path, *flags) as url, Client(url) as client:
        theirs = talk(client)
        letters = dict.fromkeys(range(100, 125), 20)
        run = llmlab.connect(url).complete(IDS, lora=[0, 2], logit_bias=letters, **GREEDY)
        assert run.ids == theirs[2]
    with served(tuned) as (_, client):
        assert talk(client) == theirs
        assert "no adapter 2" in client.refusal(prompt="a", lora=[{"id": 2}])["message"]
        assert client.post("/lora-adapters", json={"id": 0}).status_code == 400
    assert theirs[1] != theirs[2] != theirs[5]


def test_the_flags(command, tiny_path, tuned, pair):
    flags = ("-p", "hello", "-n", 8, "--temp", 0, "--kernels", "numpy")
    text = command("run", tiny_path, "--lora", pair[0], "--lora-scaled", f"{pair[1]}:-0.5", *flags)[
        1
    ]
    assert text != command("run", tiny_path, *flags)[1]
    assert (
        text == command("run", tiny_path, "--lora-scaled", f"{pair[0]}:1,{pair[1]}:-0.5", *flags)[1]
    )
    assert "--lora" in command("run", pair[0], *flags)[2]


@pytest.mark.slow
def test_ollamas_adapter_is_applied(tiny_path, pair, tmp_path, monkeypatch):
    with ollama.running(tmp_path) as server:
        modelfile = server.create("tuned", f"FROM {tiny_path}\nADAPTER {pair[0]}\n")
    monkeypatch.setenv("OLLAMA_MODELS", str(server.store))
    wanted = llmlab.load(tiny_path, lora=pair[0]).logits(IDS)
    for source in (modelfile, "ollama:tuned"):
        assert np.array_equal(llmlab.load(source).logits(IDS), wanted)
    with pytest.raises(LLMLabError, match="has an adapter"):
        llmlab.quantize_model(modelfile, tmp_path / "copy.gguf", "COPY")


@pytest.mark.parametrize(
    ("options", "metadata", "words"),
    [
        ({"width": 32}, {}, "of shape"),
        ({"layers": 3}, {}, "blk.2.*lacks"),
        ({}, {"general.architecture": "qwen2"}, "is for 'qwen2'"),
    ],
)
def test_an_adapter_for_another_base(tiny_path, tmp_path, options, metadata, words):
    other = llmlab.load(tiny.write_llama(tmp_path / "other.gguf", **options))
    model = llmlab.load(tiny_path, lora=adapters.write_gguf(tmp_path / "a.gguf", other, **metadata))
    with pytest.raises(LLMLabError, match=words):
        Context(model)
    assert finding("adapter-mismatch", model, generate=True).severity == "error"


def test_a_fitting_adapter_is_no_fault_and_other_input_is_refused(tuned, tiny_path, pair, tmp_path):
    report = llmlab.diagnose(tuned)
    assert report.codes == []
    with pytest.raises(LLMLabError, match="does not hold adapters"):
        report.repair(tmp_path / "copy.gguf")
    for lora, words in ((tiny_path, "not a LoRA"), ((pair[0], np.nan), "finite"), (3, "a path")):
        with pytest.raises(LLMLabError, match=words):
            llmlab.load(tiny_path, lora=lora)
    with pytest.raises(LLMLabError, match="2 adapters"):
        Context(tuned).complete("a", lora=[1])


def test_comparing_a_base_and_its_tune_on_chats(model, tuned):
    said = ["Hi", "hello world", "Bye", "###"]
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]
    both = llmlab.compare(model, tuned, [chat, chat[:2]])
    texts = [b"".join(both.places[i].token.piece for i in reply.places) for reply in both.replies]
    assert texts == [b"hello world<|im_end|>", b"###<|im_end|>", b"hello world<|im_end|>"]
    for side, each in enumerate((model, tuned)):
        before = each.prompt(chat, False).ids[:-2]
        step = Context(each).complete(before, max_tokens=1).steps[0]
        assert both.replies[1].stop_probabilities[side] == pytest.approx(
            step.stop_probability, rel=1e-3
        )
    assert not both.places[both.replies[0].parts_at].agree
    assert [reply.parts_at for reply in llmlab.compare(model, model, chat).replies] == [None, None]
    assert "Other stops" in llmlab.explore(both).view()
    with pytest.raises(LLMLabError, match="a reply from the assistant"):
        llmlab.compare(model, tuned, chat[:1])


@pytest.mark.parametrize(("weight", "words"), [(0.0, "all zeros"), (np.nan, "diverged")])
def test_an_adapter_that_was_never_trained_or_diverged(model, tiny_path, tmp_path, weight, words):
    path = adapters.write_gguf(tmp_path / "a.gguf", model, ["blk.0.attn_q"])
    data = path.read_bytes()
    size = llmlab.gguf.read(path).tensors["blk.0.attn_q.weight.lora_b"].size  # which comes last
    path.write_bytes(data[: -4 * size] + np.full(size, weight, np.float32).tobytes())
    assert words in finding("adapter-mismatch", llmlab.load(tiny_path, lora=path)).message


def test_no_repair_replaces_an_adapter_or_forgets_it(command, tiny_path, pair, tmp_path):
    (rows := tmp_path / "rows.json").write_text(
        '[[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]]'
    )
    before, doctor = pair[0].read_bytes(), ("doctor", tiny_path, "--lora", pair[0])
    assert command(*doctor, "--examples", rows, "--fix-template", pair[0], "--force")[0] == 1
    assert "ADAPTER" in command(*doctor, "--engine", "ollama", "--fix", tmp_path / "Modelfile")[2]
    assert pair[0].read_bytes() == before
    assert llmlab.load(tiny_path, lora={pair[0]: 0.5}).lora_scales == (0.5,)
