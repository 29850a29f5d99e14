"""An image through the cache, saved files, the server, the doctor and the commands."""

import json

import numpy as np
import pytest

import llmlab
from llmlab import Context, LLMLabError, Run
from llmlab.engine import prefill
from llmlab.views.static import static_html
from tests import families, pictures
from tests.doctor.patients import finding
from tests.pictures import asking, noise
from tests.records.test_saved import SAMPLES
from tests.server.talk import served

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def mmproj(model, tmp_path_factory):
    width = model.decoder.embedding.tokens.inputs
    return pictures.write_projector(tmp_path_factory.mktemp("images") / "mmproj.gguf", n_embd=width)


@pytest.fixture(scope="module")
def seeing(tiny_path, mmproj):
    return llmlab.load(tiny_path, mmproj=mmproj, kernels="numpy")


def logprobs(run):
    return pytest.approx([step.logprob for step in run.steps], abs=1e-4)


def test_the_same_image_is_reused_and_another_never_is(seeing):
    context, first = Context(seeing), seeing.prompt(asking(noise()))
    places = [n for n, token in enumerate(first.tokens) if token.path == "messages[0].content[0]"]
    assert len(places) == 5 * 4
    run = context.complete(first, **GREEDY)
    assert context.chat(asking(noise(), text="Why?"), **GREEDY).cache.reused > places[-1]
    other = context.chat(asking(noise(1)), **GREEDY)
    assert (other.cache.reused, other.cache.cause) == (places[0], "edited")
    assert (
        logprobs(other)
        == logprobs(Context(seeing).chat(asking(noise(1)), **GREEDY)).expected
        != logprobs(run).expected
    )
    # Nor is the bare placeholder, which a client could send.
    assert context.complete(list(map(int, other.prompt.ids)), **GREEDY).cache.reused == places[0]
    assert context.complete(other.prompt, **GREEDY).cache.reused == places[0]
    assert seeing.forecast(first, asking(noise(1))).reused == places[0]


def test_counting_needs_no_weights(seeing, tiny_path, mmproj, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(mmproj.read_bytes()[:-3000])
    assert (
        llmlab.load(tiny_path, mmproj=cut).prompt(asking(noise())).ids
        == seeing.prompt(asking(noise())).ids
    )


def test_saved_runs_and_slots_keep_their_pictures(seeing, model, tmp_path):
    context = Context(seeing, shared_prefix="Hi. ")
    run = context.chat(asking(noise(), noise(1, (9, 30))), **GREEDY)
    back = Run.load(run.save(tmp_path / "run.json"), seeing)
    assert back.prompt.images == run.prompt.images
    assert back.trace(1).logits == pytest.approx(run.trace(1).logits)
    assert context.branch(back, 2, run.ids[2]).result().ids == run.ids
    assert static_html(Run.load(tmp_path / "run.json").prompt).count("<img") == 5 + 3
    (later := Context(seeing, shared_prefix="Hi. ")).restore_slot(
        context.save_slot(tmp_path / "slot")
    )
    assert later.forecast(run.prompt).evaluated == 1
    assert later.forecast(asking(noise(2), noise(1, (9, 30)))).evaluated > 32
    with pytest.raises(LLMLabError, match="another projector"):
        Context(model).complete(run.prompt, max_tokens=1)


def test_the_sample_slot_of_version_4_knows_its_picture():
    model = llmlab.load(SAMPLES / "model.gguf", mmproj=SAMPLES / "mmproj.gguf")
    [picture] = (
        slot := (context := Context(model)).restore_slot(SAMPLES / "slot-v4.gguf")
    ).prompt.images
    assert (picture.size, context.forecast(slot.prompt).evaluated) == ((4, 4), 1)


def test_gemmas_tiles_are_never_cut_by_a_batch(tmp_path, monkeypatch):
    path = families.write("gemma3", tmp_path)
    width = llmlab.load(path).decoder.embedding.tokens.inputs
    model = llmlab.load(
        path,
        template="chatml",
        mmproj=pictures.write_projector(tmp_path / "p.gguf", "gemma3", width),
    )
    prompt = model.prompt(asking(noise(), noise(1)))
    whole = model.logits(prompt)
    monkeypatch.setattr(prefill, "BATCH_TOKENS", 3)
    assert model.logits(prompt) == pytest.approx(whole, abs=1e-4)


def test_where_it_looked_is_the_mean_of_the_attention(seeing):
    run = Context(seeing).chat(asking(noise()), **GREEDY)
    inside = seeing.activations(run.prompt.ids + run.ids[:-1], kinds="attention")
    mean = np.mean([inside[f"blk.{n}.attention"] for n in range(2)], axis=(0, 1))
    places = [token.path == "messages[0].content[0]" for token in run.prompt.tokens]
    assert seeing.image_attention(run) == pytest.approx(mean[-4:, np.flatnonzero(places)], abs=1e-5)


def test_a_path_or_pillows_image_works_here_and_never_on_the_server(
    seeing, tiny_path, mmproj, tmp_path, command
):
    noise().save(path := tmp_path / "a.png")
    run = Context(seeing).chat(asking(noise()), **GREEDY)
    for given in (noise(), path, str(path)):
        parts = [{"type": "image", "image": given}, {"type": "text", "text": "What is it?"}]
        assert Context(seeing).chat([{"role": "user", "content": parts}], **GREEDY).ids == run.ids
    flags = ("--mmproj", mmproj, "--image", path, "-p", "What is it?")
    assert command("render", tiny_path, *flags, "--ids")[1].strip() == str(run.prompt.ids)
    assert (
        command("run", tiny_path, *flags, "-n", 4, "--temp", 0, "--ignore-eos")[1].strip()
        == run.text.strip()
    )
    sent = Context(seeing).complete(seeing.request({"messages": asking(noise())}), **GREEDY)
    with served(seeing) as (_, client):
        assert (
            client.chat(asking(noise()), **GREEDY)["choices"][0]["message"]["content"].strip()
            == sent.text.strip()
        )
        for url in (str(path), path.as_uri(), f"{client.base_url}/health"):
            assert (
                "data URL"
                in client.refusal("/v1/chat/completions", messages=asking(url))["message"]
            )
    with pytest.raises(LLMLabError, match="data URL"):
        llmlab.diagnose(seeing, request={"messages": asking(str(path))})
    with pytest.raises(LLMLabError, match="limit is 64"):
        seeing.prompt(asking(*[noise()] * 65))


def test_a_log_of_requests_tells_two_pictures_apart(seeing, tmp_path):
    bodies = [
        {"messages": asking(noise(seed), text=text)}
        for seed, text in [(0, "a"), (0, "b"), (1, "b")]
    ]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    _, same, other = llmlab.replay(log, seeing).requests
    assert same.cache.reused > other.cache.reused + 20


def test_the_doctor_on_images(model, seeing, tiny_path, tmp_path):
    chat = asking(noise())
    assert "image-misplaced" not in llmlab.diagnose(seeing, messages=chat).codes
    assert "--mmproj" in finding("image-misplaced", model, messages=chat).fix
    assert (
        "spells <image>"
        in finding("image-misplaced", seeing, messages=asking(text="<image> Hm?")).message
    )
    twice = seeing.with_template(seeing.template.source.replace("m.content", "m.content * 2"))
    assert "2 places" in finding("image-misplaced", twice, messages=chat).message
    wide = llmlab.load(tiny_path, mmproj=pictures.write_projector(tmp_path / "a.gguf", n_embd=99))
    assert "99 numbers" in finding("image-misplaced", wide).message
    with pytest.raises(LLMLabError, match="pixtral"):
        llmlab.load(tiny_path, mmproj=pictures.write_projector(tmp_path / "b.gguf", "pixtral"))
    with pytest.raises(LLMLabError, match="--mmproj"):
        Context(llmlab.load(tmp_path / "a.gguf"))


def test_a_llava_that_ends_on_hashes_is_cured_by_a_stop_string(tmp_path):
    template = (
        "{% for m in messages %}### {{ 'Human' if m.role == 'user' else 'Assistant' }}: {{ "
        "m.content }}\n{% endfor %}{{ '### Assistant:' if add_generation_prompt }}"
    )
    # The reciter goes by position, so its script has a character for each of the picture's.
    script = [
        (
            [{"role": "user", "content": "x" * 16 + "What is it?"}],
            " Noise.\n### Human: And this?\n" * 3,
        )
    ]
    path = llmlab.reciter(template, script).file.save(tmp_path / "llava.gguf")
    width = llmlab.load(path).decoder.embedding.tokens.inputs
    model = llmlab.load(
        path, mmproj=pictures.write_projector(tmp_path / "p.gguf", "mlp", width, scale=0)
    )
    as_llama_cpp = {"temperature": 0, "max_tokens": 60, "template_stops": False}
    runs_on = Context(model).chat(asking(noise()), **as_llama_cpp)
    [cure] = [each.fix for each in llmlab.diagnose(runs_on).findings if each.code == "role-overrun"]
    assert (runs_on.stop.kind, "stop='\\n### Human:'" in cure) == ("limit", True)
    assert (
        Context(model).chat(asking(noise()), **as_llama_cpp, stop="\n### Human:").text == " Noise."
    )


def test_a_picture_is_never_lost_counted_or_leaked_in_silence(seeing, tmp_path):
    first, second = (seeing.prompt(asking(noise(seed))) for seed in (0, 1))
    assert llmlab.diff(first, second).first
    context = Context(seeing)
    run = context.complete(first, max_tokens=1, frequency_penalty=1, repeat_last_n=-1)
    assert (
        run.trace(0).stages[0].after.logits[0] == run.trace(0).logits[0]
    )  # the placeholder is id 0
    assert (
        "data:image"
        not in context.complete("Hi", max_tokens=1).save(tmp_path / "a.json").read_text()
    )
    with served(seeing) as (server, _), pytest.raises(LLMLabError, match="image as ids"):
        llmlab.connect(server.url, seeing).complete(first)
    with pytest.raises(LLMLabError, match="An image is a part"):
        seeing.prompt([{"role": "user", "content": [noise()]}])
    with pytest.warns(llmlab.LLMLabWarning, match="image_url part"):
        seeing.prompt([{"role": "user", "content": "Hi", "images": ["a.png"]}])
    assert (
        static_html(
            context.complete(seeing.prompt(asking(noise(), noise(1))).ids, max_tokens=0).prompt
        ).count("<img")
        == 10
    )


def test_the_doctor_sees_a_projector_that_is_cut_short(tiny_path, mmproj, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(mmproj.read_bytes()[:-500])
    assert "cut.gguf" in finding("file-damaged", llmlab.load(tiny_path, mmproj=cut)).message
