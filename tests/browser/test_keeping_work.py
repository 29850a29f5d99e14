"""Saving, typing and changing one's mind, in a notebook of one's own."""

import re

import nbformat
import pytest

from tests import tiny
from tests.browser import jupyterlab
from tests.server.talk import until

SETUP = """import httpx, llmlab
model = llmlab.load('m.gguf', kernels='numpy')
prompt = model.prompt([{'role': 'user', 'content': 'hello'}, {'role': 'user', 'content': 'again'}])
context = llmlab.Context(model, 64)
stream = context.stream('a', ignore_eos=True, context_shift=True)
next(stream), stream.cancel()
context.complete('first', max_tokens=2)
server = llmlab.serve(model, port=0)
rows = llmlab.sweep(model, 'a', max_tokens=1)"""
CELLS = [
    "bench = llmlab.explore(prompt)\nbench",
    "cache = llmlab.explore(context)\ncache",
    "llmlab.explore(stream.result())",
    "llmlab.explore(server)",
]


@pytest.fixture(scope="module")
def path(folder):
    tiny.write_llama(folder / "m.gguf")
    jupyterlab.write(folder / "mine.ipynb", [SETUP, *CELLS])
    return folder / "mine.ipynb"


@pytest.fixture(scope="module")
def notebook(lab, path):
    return lab.open(f"{path.parent.name}/{path.name}")


@pytest.fixture(autouse=True)
def no_cell_is_cut_added_or_changed(notebook):
    yield
    cells = [(cell["cell_type"], cell["source"]) for cell in notebook.cells()]
    assert cells == [("code", source) for source in (SETUP, *CELLS)]


def press_command_keys(notebook):
    """In command mode these would cut a cell, add two, delete one and turn one into Markdown."""
    notebook.page.keyboard.type("xabddm")


def save(notebook, path):
    before = path.stat().st_mtime_ns
    for turn in range(300):
        if turn % 100 == 0:  # JupyterLab drops a save that comes while another is under way
            notebook.page.keyboard.press("Control+s")
        if path.stat().st_mtime_ns != before and path.read_text().endswith("}\n"):
            return nbformat.read(path, as_version=4)
        notebook.page.wait_for_timeout(100)
    pytest.fail("Ctrl+S did not save")


@pytest.mark.parametrize("box", ["textarea[placeholder=Text]", ".cm-content"])
def test_typing_code_into_a_box_stays_in_that_box(notebook, box):
    widget, keys = notebook.output("bench ="), notebook.page.keyboard
    widget.locator(box).first.press("Control+End")
    keys.type("def f(x):")
    keys.press("Enter")
    keys.press("Tab")
    keys.type("return x")
    notebook.expect(widget.locator(".text")).to_contain_text(re.compile(r"f\(x\):↵\s⇥return·x"))
    keys.press("Tab")  # anywhere else, Tab moves on
    notebook.expect(widget.locator(box).first).not_to_be_focused()
    keys.press("Shift+Tab")
    widget.locator(box).first.fill("hello" if "textarea" in box else tiny.CHATML)


def test_no_plain_key_reaches_the_notebook_from_any_control(notebook):
    widget = notebook.output("bench =")
    widget.locator(".head").last.click()
    press_command_keys(notebook)
    for control in (".strip .tok", "button:visible", "input[type=checkbox]"):
        widget.locator(control).last.focus()
        press_command_keys(notebook)


def test_nor_after_a_button_has_gone_or_been_disabled(notebook):
    expect = notebook.expect
    bench, cache, reply = map(notebook.output, ("bench =", "cache =", "explore(stream"))
    bench.get_by_role("button", name="Remove", exact=True).last.click()
    expect(bench.get_by_placeholder("Text")).to_have_count(1)
    press_command_keys(notebook)
    bench.get_by_role("button", name="Undo Remove").press("Enter")
    expect(bench.get_by_placeholder("Text").last).to_have_value("again")
    press_command_keys(notebook)
    cache.get_by_role("button", name="Send this prompt").click()
    expect(cache).to_contain_text("Request 3")
    press_command_keys(notebook)
    reply.locator(".alternatives tbody tr").nth(9).click()
    expect(reply).to_contain_text("Generating…")
    press_command_keys(notebook)
    for name in ("Stop", "Back"):
        reply.get_by_role("button", name=name).click()
        expect(reply.get_by_role("button", name=name)).to_be_disabled()
        press_command_keys(notebook)


@pytest.mark.parametrize("place", [".strip .tok", "textarea[placeholder=Text]", ".cm-content"])
def test_save_escape_and_run_always_reach_the_notebook(notebook, path, place):
    cell, keys = notebook.cell("bench ="), notebook.page.keyboard
    target = notebook.output("bench =").locator(place).first
    target.click()
    save(notebook, path)
    notebook.expect(target).to_be_focused()
    keys.press("Escape")
    notebook.expect(cell).to_be_focused()
    target.click()
    before = cell.locator(".jp-InputPrompt").inner_text()
    keys.press("Shift+Enter")
    notebook.expect(cell.locator(".jp-InputPrompt")).not_to_have_text(
        re.compile(re.escape(before) + r"|\*")
    )


def test_an_edited_template_becomes_an_entry_and_undo_crosses_a_change_of_entry(notebook):
    widget, expect, keys = notebook.output("bench ="), notebook.expect, notebook.page.keyboard
    editor, choice = widget.locator(".cm-content"), widget.locator("select").first
    editor.press("Control+End")
    keys.type("MINE")
    expect(widget.locator(".text")).to_contain_text("MINE")
    expect(choice).to_have_value("the file's default, edited")
    choice.select_option("alpaca")
    expect(widget.locator(".text")).to_contain_text("Instruction")
    editor.press("Control+z")
    expect(widget.locator(".text")).to_contain_text("MINE")
    for name, has_edit in (("the file's default", False), ("the file's default, edited", True)):
        choice.select_option(name)
        expect(widget.locator(".text", has_text="MINE")).to_have_count(int(has_edit))
    assert notebook.python("bench.value.template.source[-4:]") == "'MINE'"


def test_keys_that_a_busy_kernel_gets_late_go_to_the_entry_that_they_were_typed_in(notebook):
    widget, expect, keys = notebook.output("bench ="), notebook.expect, notebook.page.keyboard
    editor, choice = widget.locator(".cm-content"), widget.locator("select").first
    for name, mark in (("chatml", "ONE"), ("alpaca", "TWO")):
        choice.select_option(name)
        expect(editor).to_contain_text(name, ignore_case=True)
        editor.press("Control+End")
        keys.type(mark)
        expect(widget.locator(".text")).to_contain_text(mark)
    notebook.page.evaluate(
        f"void {jupyterlab.CURRENT}.sessionContext.session.kernel"
        ".requestExecute({code: 'import time; time.sleep(2)'})"
    )
    keys.type("-LATE")
    choice.select_option("chatml, edited")
    expect(widget.locator(".text")).to_contain_text("ONE")
    expect(editor).to_contain_text("ONE")
    choice.select_option("alpaca, edited")
    expect(widget.locator(".text")).to_contain_text("TWO-LATE")


def test_running_the_cell_again_loses_no_edit_and_a_double_click_removes_one_message(notebook):
    widget, expect = notebook.output("bench ="), notebook.expect
    widget.locator(".cm-content").fill(tiny.CHATML + "KEPT")
    widget.get_by_role("button", name="Remove", exact=True).first.dblclick(delay=200)
    widget.get_by_placeholder("Text").fill("only this")
    expect(widget.locator(".text")).to_contain_text("only·this")
    notebook.page.keyboard.press("Shift+Enter")
    expect(widget.get_by_placeholder("Text")).to_have_count(2)
    widget.get_by_role("button", name="Bring back my last edits").click()
    expect(widget.locator(".text")).to_contain_text(re.compile("only·this.*KEPT", re.DOTALL))
    widget.locator(".cm-content").press("Control+f")
    notebook.page.keyboard.press("Escape")
    expect(widget.locator(".cm-search")).to_have_count(0)


def test_a_save_straight_after_typing_has_the_last_key(notebook, path):
    notebook.output("bench =").get_by_placeholder("Text").first.press_sequentially(
        "to-the-very-end"
    )
    notebook.page.keyboard.press("Control+s")
    until(lambda: notebook.page.wait_for_timeout(50) or "to-the-very-end" in path.read_text())


def test_a_click_on_a_request_keeps_an_unsent_prompt(notebook):
    widget, expect = notebook.output("cache ="), notebook.expect
    widget.locator("textarea").fill("not sent yet")
    widget.locator(".requests tbody tr", has_text="cold").first.click()
    expect(widget).to_contain_text("The box keeps your unsent prompt")
    expect(widget.locator("textarea")).to_have_value("not sent yet")


def test_after_a_restart_and_a_reload_each_widget_shows_its_last_view(notebook, path):
    expect, page = notebook.expect, notebook.page
    notebook.python(
        "httpx.post(server.url + '/completion', json={'prompt': 'late', 'n_predict': 1})"
    )
    expect(notebook.output("explore(server)").locator(".traffic")).to_contain_text("late")
    notebook.output("cache =").locator("textarea").fill("a draft")
    bench = notebook.output("bench =")
    bench.locator(".cm-content").fill(tiny.CHATML + "MINE")
    bench.get_by_placeholder("Text").first.fill("typed <b>$1 and $2</b>")
    expect(bench.locator(".text")).to_contain_text("typed")
    expect(page.locator(".saved", has_text="typed·")).to_have_count(1)
    expect(page.locator(".saved:visible")).to_have_count(0)
    assert "widgets" not in save(notebook, path).metadata
    page.evaluate(f"async () => {{ await {jupyterlab.CURRENT}.sessionContext.restartKernel() }}")
    expect(notebook.cell("bench =").locator(".saved")).to_be_visible()
    expect(bench).to_be_hidden()
    page.reload()
    notebook.wait_until_idle()
    seen = {
        "bench =": "typed·<b>$1·and·$2</b>",
        "cache =": "a draft",
        "explore(server)": "late",
    }
    for source, text in (seen | {"explore(stream": "Cancelled"}).items():
        notebook.cell(source).scroll_into_view_if_needed()
        expect(notebook.cell(source).locator(".saved")).to_be_visible()
        expect(notebook.cell(source).locator(".saved")).to_contain_text(text)
    expect(notebook.cell("bench =").locator(".typed").first).to_contain_text("MINE")
    expect(
        page.get_by_text(re.compile("Error displaying|Loading widget")).locator("visible=true")
    ).to_have_count(0)
    notebook.photograph(notebook.cell("bench =").locator(".saved"), "saved")
