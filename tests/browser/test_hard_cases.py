"""Markup, other scripts, very long lists and a reply without end."""

import pytest

import llmlab
from tests import tiny
from tests.browser import jupyterlab

MARKUP = "<img src=x onerror=document.title='ran'>"
CELLS = [
    "prompt = model.prompt([{'role': 'user', 'content': MARKUP + '\\nשלום עולם, 🍓\\t!'}])",
    "llmlab.explore(model)",
    "llmlab.explore(prompt)",
    "llmlab.explore(llmlab.Context(model).complete('a', temperature=0, max_tokens=2))",
    "llmlab.explore(model.prompt([{'role': 'user', 'content': 'abcde'}] * 800))",
    "llmlab.explore(llmlab.load('large.gguf'))",
    "llmlab.explore(stream.result())",
    "llmlab.save_html(prompt, 'prompt.html')",
]
SETUP = f"""import llmlab
MARKUP = {MARKUP!r}
model = llmlab.load('m.gguf', overrides={{'general.name': MARKUP}}, kernels='numpy')
stream = llmlab.Context(model, 64).stream('a', ignore_eos=True, context_shift=True)
next(stream), stream.cancel()"""


@pytest.fixture(scope="module")
def notebook(lab, folder):
    tiny.scripted(folder / "m.gguf", [MARKUP.encode()])
    large = tiny.vocabulary([(f"word{n}", 1) for n in range(249_733)])
    llmlab.gguf.write(folder / "large.gguf", large)
    jupyterlab.write(folder / "hard.ipynb", [SETUP, *CELLS])
    return lab.open(f"{folder.name}/hard.ipynb")


def test_markup_in_a_metadata_value_a_message_and_a_token_stays_text(notebook):
    expect = notebook.expect
    file, prompt, reply = map(
        notebook.output, ("explore(model)", "explore(prompt)", "max_tokens=2")
    )
    file.locator(".keys tr", has_text="general.name").click()
    expect(file.locator(".value")).to_have_text(MARKUP)
    expect(prompt.locator(".text")).to_contain_text(MARKUP.replace(" ", "·"))
    expect(reply.locator(".strip .tok").first).to_have_text(MARKUP.replace(" ", "·"))
    assert notebook.page.locator(".jp-OutputArea img").count() == 0
    assert notebook.page.title() != "ran"
    notebook.photograph(prompt, "scripts")


def test_a_long_prompt_and_its_many_messages_are_paged(notebook):
    widget, expect = notebook.output("* 800"), notebook.expect
    tokens = widget.locator(".pager", has_text="Tokens")
    expect(tokens).to_contain_text("1 to 500 of 10,411")
    tokens.get_by_text("Next").press("Enter")
    expect(tokens).to_contain_text("501 to 1,000")
    notebook.page.keyboard.press("Enter")  # the button has kept the focus
    expect(tokens).to_contain_text("1,001 to 1,500")
    tokens.get_by_text("Last").click()
    expect(widget.locator(".strip .tok")).to_have_count(411)
    widget.locator(".strip .tok").last.click()
    expect(widget.locator(".text")).to_contain_text("assistant")
    expect(widget.get_by_placeholder("Text")).to_have_count(2)
    notebook.photograph(widget, "long")


def test_a_large_vocabulary_is_paged(notebook):
    widget, expect = notebook.output("large.gguf"), notebook.expect
    widget.locator(".keys tr", has_text="ggml.tokens").click()
    expect(widget.locator(".pager")).to_contain_text("1 to 300 of 250,000")
    widget.get_by_text("Last", exact=True).click()
    expect(widget.locator(".value")).to_contain_text('249999  "word249732"')
    widget.locator("input[type=text]").fill("word24973")
    expect(widget.locator(".pager")).to_have_count(0)


def test_a_reply_streams_into_the_view_and_can_be_stopped(notebook):
    widget, expect = notebook.output("stream.result()"), notebook.expect
    widget.locator(".alternatives tbody tr").nth(9).click()
    expect(widget).to_contain_text("Generating…")
    expect(widget.locator(".strip .tok").nth(5)).to_be_visible()
    widget.get_by_role("button", name="Stop").click()
    expect(widget).to_contain_text("Cancelled after")


def test_the_keys_move_by_token_by_line_and_to_the_ends(notebook):
    widget, keys = notebook.output("explore(prompt)"), notebook.page.keyboard
    tokens, focused = widget.locator(".strip .tok"), widget.locator(".tok:focus")
    tokens.first.focus()
    for key, text in (("ArrowRight", "u"), ("End", "↵"), ("Home", "<|im_start|>")):
        keys.press(key)
        assert focused.inner_text().startswith(text)
    before = focused.bounding_box()
    keys.press("ArrowDown")
    assert focused.bounding_box()["y"] > before["y"] + 10
    assert focused.bounding_box()["x"] == pytest.approx(before["x"], abs=2)


def test_the_views_grow_in_presentation_mode(notebook):
    token = notebook.output("explore(prompt)").locator(".strip .tok").first
    size = "token => parseFloat(getComputedStyle(token).fontSize)"
    usual = token.evaluate(size)
    notebook.command("application:toggle-presentation-mode")
    large = token.evaluate(size)
    notebook.command("application:toggle-presentation-mode")
    assert (usual, large > 15) == (13, True)


def test_a_saved_view_needs_no_other_file(notebook, folder):
    page, asked = notebook.page.context.browser.new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url := (folder / "prompt.html").as_uri())
    notebook.expect(page.locator(".text")).to_contain_text("שלום·עולם,·🍓⇥!")
    notebook.expect(page.locator(".tok.special").first).to_have_css("font-weight", "700")
    page.close()
    assert asked == [url]
