import re
from dataclasses import replace
from html import unescape

import pytest
from IPython.core.interactiveshell import InteractiveShell

import llmlab
from llmlab import phrases
from llmlab.phrases import printable
from llmlab.views.page import Pages
from llmlab.views.prompt import prompt_view
from llmlab.views.static import register, static_html
from llmlab.views.words import visible
from tests import tiny

MARKUP = '"><script>alert(1)</script>\x1b[2J'


@pytest.mark.parametrize(
    ("piece", "html"),
    [
        (b" a\n\t", "<i>·</i>a<i>↵</i><i>⇥</i>"),
        ("é·😀".encode(), "é·😀"),
        (b"\xf0\x9f", r"<i>\xf0</i><i>\x9f</i>"),
        ("\u202e\u00a0\r".encode(), r"<i>\u202e</i><i>\u00a0</i><i>\r</i>"),
        (b"<b>&", "&lt;b&gt;&amp;"),
    ],
)
def test_what_cannot_be_seen_is_marked(piece, html):
    assert visible(piece) == html


def test_terminal_controls_become_text():
    assert printable("a\x1b[2J\x9b\r\n\t👨‍👩‍👧") == "a\\x1b[2J\\u009b\\r\n\t👨‍👩‍👧"


@pytest.mark.slow
def test_markup_stays_text_in_every_view(tmp_path):
    path = tiny.scripted(tmp_path / "m.gguf", [MARKUP.encode()]).file.path
    model = llmlab.load(path, overrides={"general.name": MARKUP})
    context = llmlab.Context(model)
    run = context.chat([{"role": "user", "content": MARKUP}], stop=MARKUP)
    inside = model.activations([*run.ids, *run.ids])
    context.shared_prefix = MARKUP
    context.complete(
        run.ids, max_tokens=2, samplers=[type(MARKUP, (), {"__call__": lambda _, c, h: c})()]
    )
    last = context.runs[-1]
    for thing in (last.steps[0], model.forecast(run.ids * 2, run.ids + run.prompt.ids)):
        assert "&lt;script" in static_html(thing)
        assert "<script" not in static_html(thing)
    records = (
        run.stopping,
        llmlab.diagnose(model.with_template(f"{MARKUP}{{{{ raise_exception({MARKUP!r}) }}}}")),
        llmlab.diagnose(
            model, prompt=f"a{MARKUP}<|im_start|>", stop=MARKUP + "<|im_start|>", n_ctx=2
        ),
        last.trace(0),
        inside,
        inside.logit_lens(),
        llmlab.compare(model, model, "ab"),
        llmlab.diff(inside.prompt, inside.prompt),
    )
    for thing in (model, model.file, run.prompt, run, context, *records):
        live = [] if thing is records[-1] else [llmlab.explore(thing).view()]
        for html in (static_html(thing), *live):
            assert "<script" not in html
            assert "\x1b" not in html
        assert "&lt;script&gt;" in static_html(thing)


@pytest.mark.slow
def test_a_long_prompt_is_cut_short(model):
    html = static_html(model.prompt([{"role": "user", "content": "ab " * 20_000}]))
    assert re.search(r"59,\d{3} tokens not shown", html)
    assert html.count('class="tok') < 1100


@pytest.mark.slow
def test_every_token_and_character_is_on_exactly_one_page(model):
    prompt = model.prompt([{"role": "user", "content": "ab " * 4000}])
    pages, turned = [], Pages()
    for number in range(-(-len(prompt.tokens) // 500)):
        turned.turn("tokens", number)
        turned.turn("text", number)
        with turned.open():
            pages.append(str(prompt_view(prompt)))
    assert [int(id) for page in pages for id in re.findall(r"<small>(\d+)", page)] == prompt.ids
    texts = [re.search(r'<div class="text">(.*?)</div>', page, re.DOTALL)[1] for page in pages[:3]]
    shown = unescape(re.sub(r"<.*?>|↵", "", "".join(texts)))
    assert shown.replace("·", " ") == prompt.text


def test_a_record_or_a_widget_is_saved_as_a_page(model, tmp_path):
    widget = llmlab.explore(model.tokenizer)
    widget.text.value = "é<"
    assert "3 tokens for 2 characters" in llmlab.save_html(widget, tmp_path / "a.html").read_text()
    assert llmlab.save_html(model, tmp_path / "a.html").read_text().startswith("<!doctype html>")
    for thing, name, said in ((model, "m.gguf", "ends in .html"), (5, "b.html", "no view")):
        with pytest.raises(llmlab.LLMLabError, match=said):
            llmlab.save_html(thing, tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["a.html"]


def test_a_cell_shows_its_last_value_as_html(model):
    shell = InteractiveShell()
    register(shell)
    run = llmlab.Context(model).complete("hello", max_tokens=3, temperature=0)
    assert "at the token limit" in shell.display_formatter.format(run)[0]["text/html"]


def test_only_certainty_reads_as_100_percent():
    shares = [0, 1e-9, 0.5, 0.99999, 1]
    assert [phrases.percent(s) for s in shares] == ["0.0%", "<0.1%", "50.0%", ">99.9%", "100.0%"]


def test_a_saved_widget_has_what_was_chosen_in_it(model, tmp_path):
    file = llmlab.explore(model)
    file.n_ctx.value, file.search.value = 77, "attn_q"
    saved = llmlab.save_html(file, tmp_path / "a.html").read_text()
    assert ("for 77 positions" in saved, "blk.0.attn_q" in saved) == (True, True)
    assert "<td>blk.0.attn_k" not in saved


@pytest.mark.slow
def test_a_long_reply_shows_its_end_and_a_widget_with_no_controls_turns_pages(model):
    settings = {"ignore_eos": True, "context_shift": True, "seed": 0}
    run = llmlab.Context(model, 64).complete("a", max_tokens=520, **settings)
    steps = re.findall(r'data-pick="step:(\d+)"', static_html(run))
    assert (steps[0], steps[-1], len(steps)) == ("0", "519", 500)
    raw = [llmlab.Context(model).complete(a * 20, max_tokens=0).prompt for a in "ab"]
    long = [replace(prompt, tokens=prompt.tokens * 40) for prompt in raw]
    assert 'data-pick="page-' in llmlab.explore(llmlab.diff(*long)).pane.html


def test_a_reply_in_another_script_is_also_shown_whole(tmp_path):
    model = tiny.scripted(tmp_path / "m.gguf", [b"\xd7", b"\xa9"])
    run = llmlab.Context(model).complete("a", temperature=0)
    assert 'dir="auto">ש</div>' in static_html(run)
