"""The workbench's editors, views at 600 px, and every widget on models of other kinds."""

import re

import pytest

from tests import families, tiny
from tests.browser import jupyterlab
from tests.tokenizer.test_every_kind import character_vocabulary

TEMPLATE = """{% for tool in tools or [] %}TOOL {{ tool.function.name }}
{% endfor %}
{% for m in messages %}
{{ m.role }}: {{ m.reasoning_content }} {{ m.content }}
{% for call in m.tool_calls or [] %}CALL {{ call.function.name }} {{ call.function.arguments | tojson }}
{% endfor %}
{% endfor %}
{% if enable_thinking is defined and not enable_thinking %}NO-THOUGHT{% endif %}{{ greeting }}"""
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
CHAT = [
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
]
PARTS = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("one", "two")]}]
CELLS = [
    "import llmlab\nmodel = llmlab.load('m.gguf', kernels='numpy')",
    f"bench = llmlab.explore(model.with_template({TEMPLATE!r}).prompt({CHAT!r}))\nbench",
    f"parts = llmlab.explore(model.prompt({PARTS!r}))\nparts",
    "long = [{'role': 'user', 'content': 'a\\n' * 150}]\n"
    "other = model.with_template(model.template.source + 'X')\n"
    "sides = llmlab.explore(llmlab.diff(model.prompt(long), other.prompt(long)))\nsides",
    "axes = {'formats': [None, 'alpaca'], 'settings': {'top_k': [1, 9]}}\n"
    "rows = llmlab.sweep(model, 'a', **axes, max_tokens=40)\n"
    "grid = llmlab.explore([row for row in rows if row['top_k'] == 9])\ngrid",
    "still = llmlab.Context(model).complete('a', max_tokens=1).steps[0]\nstill",
    "model.prompt([{'role': 'user', 'content': '$a$ and $b$'}])",
]
KINDS = {"SentencePiece": "llama", "window": "gemma2", "experts": "mixtral"}
EVERY_WIDGET = """import llmlab
model = llmlab.load('{kind}.gguf', template='chatml', kernels='numpy')
prompt = model.prompt([{{'role': 'user', 'content': 'a b é'}}])
context, inside = llmlab.Context(model), model.activations(prompt)
run = context.complete(prompt, max_tokens=12, seed=0, ignore_eos=True)
for thing in (
    model, model.tokenizer, model.file.tensors['token_embd.weight'], prompt, run, run.trace(1),
    run.stopping, context, inside, inside.logit_lens(), model.geometry, llmlab.diagnose(run),
    llmlab.compare(model, model, 'a b c'),
):
    display(llmlab.explore(thing))"""


@pytest.fixture(scope="module")
def notebook(lab, folder):
    tiny.write_llama(folder / "m.gguf")
    jupyterlab.write(folder / "bench.ipynb", CELLS)
    for kind, family in KINDS.items():
        metadata, arrays = families.build(family)
        if kind == "SentencePiece":
            metadata = {k: v for k, v in metadata.items() if not k.startswith("tokenizer.")}
            metadata |= character_vocabulary("llama")
            shape = (len(metadata["tokenizer.ggml.tokens"]), families.WIDTH)
            arrays |= tiny.random_arrays({"token_embd.weight": shape, "output.weight": shape})
        tiny.write(folder / f"{kind}.gguf", metadata, arrays)
        jupyterlab.write(folder / f"{kind}.ipynb", [EVERY_WIDGET.format(kind=kind)])
    return lab.open(f"{folder.name}/bench.ipynb")


def test_the_editor_has_line_numbers_and_colours(notebook):
    widget, expect = notebook.output("bench ="), notebook.expect
    expect(widget.locator(".cm-lineNumbers .cm-gutterElement").last).to_have_text("8")
    expect(widget.locator(".tok-keyword").first).to_have_text("for")
    expect(widget.locator(".tok-keyword").first).to_have_css("font-weight", "700")


def test_calls_reasoning_tools_variables_and_switches_are_edited(notebook):
    widget, expect = notebook.output("bench ="), notebook.expect
    text = widget.locator(".text")
    widget.get_by_placeholder("Arguments, as JSON").fill('{"n": 2}')
    expect(text).to_contain_text('CALL·f·{"n":·2}')
    widget.get_by_placeholder("Reasoning, if any").last.fill("hmm")
    expect(text).to_contain_text("assistant:·hmm")
    widget.get_by_role("button", name="Add a tool").click()
    expect(text).to_contain_text("TOOL·get_weather")
    widget.get_by_role("button", name="false").click()
    expect(text).to_contain_text("NO-THOUGHT")
    notebook.photograph(widget, "editors")
    widget.get_by_label("Variables").fill('{"greeting": "Ahoy", "enable_thinking": true}')
    expect(text).to_contain_text("Ahoy")
    expect(widget.locator(".llmlab-switch .mod-active")).to_have_text("true")
    widget.get_by_label("Variables").fill('{\n"greeting": }')
    expect(widget.get_by_role("alert")).to_contain_text("Variables: line 2 is not valid JSON")
    widget.get_by_label("Variables").fill("")
    expect(widget.get_by_role("alert")).to_have_count(0)


def test_an_error_stands_through_a_click_and_a_wrong_name_is_named(notebook):
    widget, expect = notebook.output("bench ="), notebook.expect
    editor = widget.get_by_role("textbox", name="Template")
    editor.fill(TEMPLATE.replace("{{ m.role }}", "{{ m.role }"))
    expect(widget.locator(".llmlab-error-line")).to_contain_text("m.role")
    widget.locator(".strip .tok").nth(2).click()
    expect(widget.locator(".strip .tok").nth(2)).to_have_class(re.compile("picked"))
    expect(widget.get_by_role("alert")).to_contain_text("syntax error on line 4")
    expect(widget.locator(".is-old")).to_be_visible()
    assert "no value until its error is mended" in notebook.python("bench.value")
    notebook.photograph(widget)
    editor.fill(TEMPLATE.replace("in messages", "in mesages"))
    expect(widget.get_by_role("alert").first).to_contain_text(
        "Line 3 of the template reads mesages"
    )
    expect(widget.locator(".is-old")).to_have_count(0)


def test_each_part_of_a_message_has_a_box(notebook):
    widget = notebook.output("parts =")
    widget.get_by_placeholder("Part 2").fill("2!")
    notebook.expect(widget.locator(".text")).to_contain_text("2!")
    assert (
        notebook.python("[p['text'] for p in parts.value.messages[0]['content']]")
        == "['one', '2!']"
    )


def test_a_diff_scrolls_to_its_first_difference_and_names_the_side_that_fails(notebook):
    widget, expect = notebook.output("sides ="), notebook.expect
    widget.locator(".strip").last.scroll_into_view_if_needed()
    expect(widget.locator(".strip .differs")).to_be_in_viewport()
    widget.get_by_role("textbox", name="Right").fill("{% if")
    expect(widget.get_by_role("alert")).to_contain_text("Right: ")


def test_a_static_view_is_aligned_left_and_leaves_dollars_alone(notebook):
    cell = notebook.output("still =").locator("td:not(.num, .share)").first
    notebook.expect(cell).to_have_css("text-align", "left")
    prompt = notebook.output("model.prompt([{'role': 'user', 'content': '$a")
    notebook.expect(prompt.locator(".text")).to_contain_text("$a$·and·$b$")
    assert notebook.page.locator(".jp-OutputArea mjx-container").count() == 0


def test_a_table_keeps_its_text_column_at_600_px(notebook):
    notebook.command("application:toggle-left-area")
    notebook.page.set_viewport_size({"width": 600, "height": 1500})
    try:
        for source in ("grid =", "bench =", "sides ="):
            notebook.photograph(notebook.output(source))
        widget = notebook.output("grid =")
        notebook.expect(widget.locator(".sweep tbody tr")).to_have_count(2)
        assert widget.locator(".sweep td.mono").first.bounding_box()["width"] > 150
    finally:
        notebook.page.set_viewport_size({"width": 1200, "height": 1500})
        notebook.command("application:toggle-left-area")


@pytest.mark.parametrize(
    ("kind", "seen"),
    [
        ("SentencePiece", "score"),
        ("window", "has a window of 7"),
        ("experts", "sends it to expert"),
    ],
)
@pytest.mark.thorough(keep_every=3)
def test_every_widget_works_on_other_kinds_of_model(notebook, folder, kind, seen):
    expect, cell = (
        notebook.expect,
        notebook.open(f"{folder.name}/{kind}.ipynb").cell("for thing in"),
    )
    expect(widgets := cell.locator(".llmlab-widget")).to_have_count(13)
    for widget in widgets.all():
        expect(widget.locator(".live").filter(has_text=re.compile(r"\w")).first).to_be_visible()
        if (items := widget.locator("[data-pick]:not(.picked, tr, summary)")).count():
            pick = items.first.get_attribute("data-pick")
            items.first.click()
            expect(widget.locator(f"[data-pick='{pick}'].picked").first).to_be_attached()
        expect(widget.get_by_role("alert")).to_have_count(0)
        notebook.photograph(widget)
    expect(widgets.filter(has_text=seen).first).to_be_visible()
