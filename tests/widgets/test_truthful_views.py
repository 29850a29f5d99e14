"""Cases in which a view could easily say something false, or lose the user's place."""

import json
import re

import numpy as np
import pytest

import llmlab
from llmlab.errors import gathering_warnings
from llmlab.quant.anatomy import Block
from llmlab.quant.table import BLOCK_FORMATS, find_format
from llmlab.views.static import static_html
from tests import tiny
from tests.conversations import TOOLS, assistant, calling
from tests.widgets.using import click, text_of

HELLO = [{"role": "user", "content": "hello"}]


def test_an_error_stands_and_marks_the_output_as_old_until_it_is_mended(tiny_path):
    strict = "{{ raise_exception('No tools') if messages[0].role == 'tool' }}" + tiny.CHATML
    widget = llmlab.explore(llmlab.load(tiny_path, template=strict).prompt(HELLO))
    widget.messages.rows[0].role.value = "tool"
    click(widget, "token:3")
    widget.shows_ids.value = False
    assert ("line 1: No tools" in widget.problem.html, "Old output" in widget.pane.html) == (
        True,
        True,
    )
    with pytest.raises(llmlab.LLMLabError, match=r"no value until.*No tools"):
        _ = widget.value
    widget.messages.rows[0].role.value = "system"
    assert (widget.problem.html, "Old output" in widget.pane.html) == ("", False)
    assert widget.value.messages[0]["role"] == "system"


def test_a_text_that_was_cut_short_is_edited_and_one_that_grew_is_retokenized(smol):
    short, long = "The sea is salt", "The sea is salty"
    assert (smol.forecast(long, short).cause, smol.forecast(short, long).cause) == (
        "edited",
        "retokenized",
    )


def test_a_request_that_was_stopped_in_its_prompt_says_how_much_was_left(model, monkeypatch):
    context = llmlab.Context(model)
    stream, forward = context.stream([5] * 1500), type(model.decoder).forward
    monkeypatch.setattr(
        type(model.decoder), "forward", lambda *a, **k: (stream.cancel(), forward(*a, **k))[1]
    )
    use = stream.result().cache
    assert (0 < use.evaluated < 1500, use.evaluated + use.unread) == (True, 1500)
    assert f"evaluated {use.evaluated} of the other 1,500" in text_of(static_html(context))


def test_a_token_that_a_penalty_pushed_down_says_so(model):
    context = llmlab.Context(model)
    best = context.complete("hello", max_tokens=1, temperature=0).ids[0]
    ids = [*model.tokenizer.encode("hello"), best] * 2
    run = context.complete(ids[:-1], max_tokens=1, presence_penalty=20, top_k=3, seed=0)
    rows = [text_of(row) for row in llmlab.explore(run).pane.html.split("<tr")[2:]]
    blamed = ["pushed down by penalties, then removed by top_k" in row for row in rows]
    seen = [choice.token.id in ids[:-1] for choice in run.steps[0].alternatives]
    assert (blamed[: len(seen)], any(seen)) == (seen, True)


def test_the_search_finds_what_a_token_prints(tmp_path):
    model = tiny.scripted(tmp_path / "m.gguf", [" café".encode(), "\u00a0".encode()])
    widget = llmlab.explore(model)
    widget.click("key", list(model.file.metadata).index("tokenizer.ggml.tokens"))
    found = {}
    for search in ("é", "\u00a0", "ĠcafÃ©"):
        widget.search.value = search
        found[search] = re.findall(r'(\d+)  "', text_of(widget.contents.html))
    assert found == {"é": ["267"], "\u00a0": ["268"], "ĠcafÃ©": ["267"]}


def test_the_lens_offers_more_only_at_an_edge_that_has_more(model):
    widget = llmlab.explore(model.activations("a" * 16).logit_lens())
    assert "near the left edge" in widget.pane.html
    for position in (9, 6, 3, 0):
        widget.click("cell", position)
    assert "near the right edge" in widget.pane.html


@pytest.mark.slow
def test_a_click_keeps_the_page_and_one_control_leaves_another_alone(model):
    workbench = llmlab.explore(model.prompt([{"role": "user", "content": "a" * 1200}]))
    click(workbench, "page-tokens-3:1")
    workbench.shows_ids.value = False
    click(workbench, "token:700")
    assert "501 to 1,000" in workbench.pane.html
    geometry = llmlab.explore(model.geometry)
    geometry.window.value, geometry.layer.value = 3, 1
    assert geometry.value["window"] == 3


@pytest.mark.parametrize(
    ("name", "weight", "bits"),
    [("Q4_0", 0, range(16, 20)), ("Q4_0", 17, range(28, 32)), ("Q4_K", 33, range(140, 144))],
)
def test_a_weights_bits_are_where_the_format_puts_them(name, weight, bits):
    format = find_format(name)
    weights = np.random.default_rng(0).normal(size=format.block_size).astype(np.float32)
    block = Block(format, llmlab.quant.quantize(weights, name).tobytes(), weights)
    assert block.level_bits(weight) == list(bits)
    assert block.stored_number(weight) == block.data[bits[0] // 8] >> bits[0] % 8 & 15


@pytest.mark.slow
@pytest.mark.parametrize("name", [format.name for format in BLOCK_FORMATS])
def test_the_sum_on_show_comes_to_the_weight(name):
    tensor = llmlab.gguf.Tensor.from_array("w", tiny.random_arrays({"w": (1, 256)})["w"])
    widget = llmlab.explore(tensor)
    widget.type.value = name
    for weight in (0, 21, widget.value.format.block_size - 1):
        widget.click("weight", weight)
        sum, total = re.search(
            r"Weight\s*([-\d(][^=\n]*) = ([-\d.e]+)", text_of(widget.pane.html)
        ).groups()
        worked = eval(sum.replace("×", "*").replace("−", "-"))
        assert worked == pytest.approx(widget.value.after[weight], abs=1e-3)
        assert float(total) == pytest.approx(worked, abs=1e-3)


@pytest.mark.slow
def test_a_saved_page_names_its_model_questions_and_settings_and_has_whole_replies(model, tmp_path):
    def page(thing):
        return text_of(llmlab.save_html(thing, tmp_path / "a.html").read_text())

    options = {"max_tokens": 90, "ignore_eos": True, "top_k": 7, "progress": False}
    options["logit_bias"] = dict.fromkeys(model.tokenizer.encode("abcdefgh"), 50)
    rows = llmlab.sweep(model, ["Why?", "How?"], settings={"min_p": [0.25, 0.5]}, **options)
    joined = [rows[0], *llmlab.sweep(model, ["Who?"], settings={"top_p": [0.75]}, **options)]
    for thing in (joined, llmlab.explore(joined)):
        wanted = ["tiny", "Why?", "Who?", "top_k=7", "0.75", *(row["text"] for row in joined)]
        assert [each for each in wanted if each not in page(thing)] == []
    run = llmlab.Context(model).chat(HELLO, max_tokens=3, presence_penalty=0.5)
    for thing in (run, run.stopping, llmlab.explore(run), llmlab.diagnose(run)):
        assert all(each in page(thing) for each in ("tiny", "hello", "presence_penalty=0.5"))


def test_a_plot_is_a_picture_in_a_notebook_that_never_imported_pyplot(model):
    rows = llmlab.sweep(model, "a", seeds=range(2), max_tokens=1, progress=False)
    assert llmlab.plot(rows, "tokens")._repr_png_().startswith(b"\x89PNG")


def test_a_call_is_added_answered_and_removed(model):
    source = "{% for m in messages %}{{ m | tojson }}\n{% endfor %}"
    widget = llmlab.explore(model.with_template(source).prompt(HELLO))
    widget.messages.add()
    widget.messages.rows[1].add_call()
    widget.messages.add()
    _, asking, answer = map(json.loads, widget.value.text.splitlines())
    assert (answer["role"], answer["tool_call_id"]) == ("tool", asking["tool_calls"][0]["id"])
    widget.messages.rows[1].calls.children[0].children[0].children[-1].click()
    assert "tool_calls" not in widget.value.messages[1]
    assert HELLO == [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize(
    ("name", "last", "said"),
    [
        ("LFM2-8B-A1B", calling({}, "")[1], "tool calls out of the prompt, in messages[1]"),
        ("ibm-granite-granite-3.3-2B-Instruct", calling({}, "")[1], "tool calls out"),
        ("microsoft-Phi-3.5-mini-instruct", calling({}, "")[2], "content of messages[1] out"),
        ("Qwen-Qwen2.5-7B-Instruct", assistant("a", reasoning_content="b"), "reads no reasoning"),
    ],
)
def test_an_input_that_a_real_template_drops_is_named(model, corpus, name, last, said):
    with gathering_warnings():
        chosen = model.with_template(corpus / f"templates/{name}.jinja")
        assert said in " ".join(chosen.prompt([*HELLO, last], False, TOOLS).notes)
