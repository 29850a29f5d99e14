import re
from dataclasses import replace

import numpy as np
import pytest

import llmlab
from tests import families, tiny
from tests.doctor import patients
from tests.widgets.using import click, slide

HELLO = [{"role": "user", "content": "hello"}]


def test_clicking_an_alternative_continues_from_it_and_back_undoes_that(model):
    context = llmlab.Context(model)
    run = context.complete("hello", max_tokens=6, temperature=0)
    widget, other = llmlab.explore(run), run.steps[2].alternatives[4].token.id
    click(widget, "step:2")
    click(widget, f"token:{other}")
    widget.wait()
    assert widget.value.ids[:3] == [*run.ids[:2], other]
    assert "your choice" in widget.pane.html
    assert len(context.runs) == 1
    widget.back()
    assert widget.value is run


def test_generation_can_be_stopped(tmp_path):
    endless = tiny.scripted(tmp_path / "m.gguf", [b"on", b" and"], end=False)
    context = llmlab.Context(endless)
    widget = llmlab.explore(context)
    widget.pane.observe(
        lambda change: (
            change.new.count("</i>and")
            and change.new.count(">on<") == 2
            and widget.stop_button.click()
        ),
        "html",
    )
    widget.prompt.value = "hello"
    widget.submit()
    widget.wait()
    assert (widget.value.stop.kind, widget.value.text) == ("cancelled", "on andon")


def test_editing_messages_changes_the_prompt(model):
    widget = llmlab.explore(model.prompt(HELLO))
    widget.messages.add()
    widget.messages.rows[1].texts[0].value = "a b"
    widget.messages.rows[0].remove.click()
    widget.opens_reply.value = False
    assert widget.value.text == "<|im_start|>assistant\na b<|im_end|>\n"
    assert "a<i>·</i>b" in widget.pane.html


def test_the_cache_widget_follows_its_context_and_sends_prompts(model):
    context = llmlab.Context(model)
    widget = llmlab.explore(context)
    widget.submit()
    assert "prompt is empty" in widget.problem.html
    first = context.complete("one two", max_tokens=2, temperature=0)
    click(widget, "request:1")
    assert (widget.value, widget.prompt.value) == (first, "one two")
    widget.prompt.value = "one 2"
    widget.submit()
    widget.wait()
    assert "Reused 4 tokens of the prompt and evaluated 1" in widget.pane.html


def test_sending_a_prompt_of_ids_again_does_not_double_its_bos(tiny_path):
    model = llmlab.load(tiny_path, overrides={"tokenizer.ggml.add_bos_token": True})
    context = llmlab.Context(model)
    context.complete(model.tokenizer.encode("abc"), max_tokens=1)
    widget = llmlab.explore(context)
    widget.prompt.value += "d"
    widget.submit()
    widget.wait()
    assert widget.value.prompt.ids == model.tokenizer.encode("abcd")


def test_something_with_no_widget_is_named():
    with pytest.raises(llmlab.LLMLabError, match="no widget for int"):
        llmlab.explore(3)


def test_the_file_widget_searches_opens_values_and_sizes_the_cache(model):
    widget = llmlab.explore(model)
    widget.search.value = "template"
    assert "block_count" not in widget.contents.html
    widget.click("key", list(model.file.metadata).index("tokenizer.chat_template"))
    assert "add_generation_prompt" in widget.contents.html
    click(widget, "region:4")
    click(widget, "inner:1")
    assert "blk.0.attn_q.weight</b> (F32): 16.0 KiB" in widget.map.html
    widget.n_ctx.value, widget.cache_type.value = 8192, "F32"
    assert widget.value.kv_size.total == 4 * 2**20
    widget.n_ctx.value = 0
    assert "n_ctx must be" in widget.problem.html


def test_the_tokenizer_widget_follows_the_text(model):
    widget = llmlab.explore(model.tokenizer)
    widget.text.value = "hello<|im_end|>"
    assert [token.id for token in widget.value] == [262, 2]
    assert "Merges" in widget.pane.html
    click(widget, "token:1")
    assert "text[5:15]" in widget.pane.html
    widget.text.value = ""
    assert widget.value == []


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["F32", "Q4_0", "Q6_K"])
def test_the_block_widget_shows_any_block_in_any_format(stored):
    tensor = llmlab.gguf.Tensor.from_array("w", tiny.random_arrays({"w": (4, 256)})["w"], stored)
    weights, widget = tensor.dequantize().ravel(), llmlab.explore(tensor)
    widget.index.value = 3
    for name in widget.type.options:
        widget.type.value = name
        size, block = widget.value.format.block_size, widget.value
        shown = block.after if name == "as stored" else block.before
        assert shown.tolist() == weights[3 * size : 4 * size].tolist()
        digits = re.findall(r'title="byte \d+">(.*?)(?:<small|</span)', widget.pane.html)
        assert bytes.fromhex(re.sub("</?mark>", "", "".join(digits))) == block.data
    widget.index.value = 99
    assert "blocks 0 to 31" in widget.problem.html


def test_the_attention_widget_follows_layer_head_and_token(tmp_path):
    model = llmlab.load(families.write("mixtral", tmp_path))
    activations = model.activations("<b>" * 20)
    widget = llmlab.explore(activations)
    widget.layer.value = 1
    click(widget, "head:2")
    click(widget, "query:0")
    assert widget.value.tolist() == activations["blk.1.attention"][2].tolist()
    assert re.search(r"Most: .*100.0% .*</p>\s*<p>This layer sends it to expert", widget.pane.html)
    widget.without_first.value = True
    assert "nan" not in widget.pane.html


@pytest.mark.slow
def test_the_lens_and_the_comparison_show_what_was_clicked(model):
    lens = model.activations("one two").logit_lens()
    widget = llmlab.explore(lens)
    click(widget, "cell:2")
    assert widget.value == lens[0, 2]
    both = llmlab.compare(model, model, "ab " * 300)
    widget = llmlab.explore(both)
    widget.page.value = 2
    click(widget, "place:700")
    assert widget.value is both.places[700]


@pytest.mark.parametrize(
    ("name", "words", "dots"),
    [
        ("gemma2", "has a window of 7", 7 * 16 - 21),
        ("gpt2", "No RoPE", 136),
        ("phi2", "8 of a head's 16", 136),
    ],
)
def test_the_geometry_widget_draws_the_models_own_layout(tmp_path, name, words, dots):
    widget = llmlab.explore(llmlab.load(families.write(name, tmp_path)).geometry)
    assert words in widget.pane.html
    assert widget.pane.html.count("•") == dots
    widget.layer.value = 1
    assert widget.pane.html.count("•") == 136


def test_the_workbench_lights_a_tokens_line_and_survives_a_broken_template(model):
    widget = llmlab.explore(model.prompt([{"role": "user", "content": "<|im_end|>"}]))
    widget.templates.choice.value = "chatml"
    click(widget, f"token:{len(widget.value.ids) - 1}")
    assert widget.templates.source.mark == (6, "picked")
    assert "It stays text" in widget.pane.html
    widget.parse_special.value = True
    assert "reads it as control token 2" in widget.pane.html
    widget.templates.source.value += "\n{% if %}"
    assert "syntax error on line 9" in widget.problem.html
    assert widget.templates.source.mark == (9, "error")


def test_the_diff_and_the_scores_follow_their_controls(model):
    widget = llmlab.explore(
        llmlab.diff(model.prompt(HELLO), model.with_template("phi4").prompt(HELLO))
    )
    widget.right.choice.value = "chatml"
    assert all(stretch.same for stretch in widget.value.stretches)
    scores = llmlab.compare_templates(model, templates=["chatml", "vicuna"])
    widget = llmlab.explore(scores)
    click(widget, "row:1")
    assert f"The format is {scores[1].name}." in widget.pane.html


def test_the_sampler_widget_slides_reorders_and_resets(model):
    run = llmlab.Context(model).complete("hello", max_tokens=2, top_k=500, samplers="kmt", seed=1)
    first = run.trace(1)
    widget = llmlab.explore(first)
    slide(widget, temperature=3)
    widget.stages.state = widget.stages.state | {"order": [0, 2, 1]}
    changed = replace(run.sampling, temperature=3, samplers="ktm")
    assert widget.value.sampling == changed
    assert np.array_equal(widget.value.probabilities, changed.apply(first.logits).probabilities)
    slide(widget, mirostat=2)
    assert "mu 10.00" in widget.pane.html
    assert 0 in widget.stages.idle
    widget.reset()
    assert widget.value.sampling == run.sampling


def test_the_waterfall_counts_what_each_stage_removed_with_no_tokenizer():
    trace = llmlab.Sampling(top_k=4, top_p=0.8, min_p=0.5).apply(
        np.log([0.1, 0.4, 0.05, 0.3, 0.15])
    )
    rows = [
        re.sub(r"(<.*?>|\s)+", " ", row).strip()
        for row in llmlab.explore(trace).pane.html.split("<tr")
    ]
    assert rows[3:6] == [
        "> top_k 4 1 4 95.0% 2",
        "> top_p 0.8 1 3 85.0% 0",
        "> min_p 0.5 1 2 70.0% 4",
    ]
    assert "> 4 15.0% 15.8% 17.6% ✕ removed" in rows


def test_the_replay_shows_what_was_sent_held_and_cut(tmp_path):
    model = tiny.scripted(tmp_path / "m.gguf", [b"a#", b"b#", b"#c"])
    widget, seen = llmlab.explore(llmlab.Context(model).complete("x", stop="##").stopping), []
    for step in range(3):
        click(widget, f"step:{step}")
        text = widget.pane.html.partition('class="text">')[2].partition("</div>")[0]
        seen.append(re.split('<span class=".*?">', text.replace("</span>", "")))
    assert seen == [["", "a", "#", ""], ["a", "#b", "#", ""], ["a#b", "", "", "##c"]]
    assert widget.value.token.text == "#c"


@pytest.mark.slow
def test_a_long_reply_is_paged_and_an_empty_one_is_shown(model):
    context = llmlab.Context(model)
    widget = llmlab.explore(context.complete("x", max_tokens=450, ignore_eos=True).stopping)
    assert (widget.pane.html.count("<rect"), "tokens 401 to 450" in widget.pane.html) == (50, True)
    assert (
        "after 0 tokens" in llmlab.explore(context.complete("x", max_tokens=0).stopping).pane.html
    )


def test_the_cache_widget_does_not_double_a_shared_prefix(model):
    context = llmlab.Context(model, slots=2, shared_prefix="Hi. ")
    context.complete("hello", max_tokens=1)
    widget = llmlab.explore(context)
    widget.prompt.value += "!"
    widget.submit()
    widget.wait()
    assert (widget.value.prompt.text, widget.value.cache.shared) == ("Hi. hello!", 4)


def test_the_doctors_widget_repairs_but_replaces_no_file(tmp_path):
    widget = llmlab.explore(llmlab.diagnose(patients.header("gemma")))
    assert '<details class="card is-error" open' in widget.pane.html
    click(widget, "card:0")
    assert " open>" not in widget.pane.html
    (tmp_path / "mine").write_text("notes")
    widget.path.value = str(tmp_path / "mine")
    widget.write_copy()
    widget.wait()
    assert ("no file has yet" in widget.problem.html, (tmp_path / "mine").read_text()) == (
        True,
        "notes",
    )
    widget.path.value = str(tmp_path / "new.gguf")
    widget.write_copy()
    widget.wait()
    assert (widget.value.codes, "gemma → chatml" in widget.pane.html) == ([], True)
