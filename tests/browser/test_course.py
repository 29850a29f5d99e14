"""Each lesson is run once in JupyterLab. Its text, its widgets and its exercises are tested on that run."""

import re
from pathlib import Path

import pytest

from tests.server.talk import Client

ROOT = str(Path(__file__).parents[2])


def check(lab, function, name):
    """Call one of `tests/lessons/checks.py` in the lesson's own kernel."""
    printed = "".join(o.get("text", "") for cell in lab.cells() for o in cell.get("outputs", ()))
    lab.python(f"__import__('sys').path.append({ROOT!r})")
    checks = "__import__('importlib').import_module('tests.lessons.checks')"
    assert lab.python(f"{checks}.in_kernel({function!r}, {int(name[:2])}, {printed!r})") == "None"


@pytest.fixture
def lesson(lab, smol):
    """Opens a lesson and checks its text. The exercises change its variables, so they come last."""
    opened = []

    def open(name):
        check(lab.open(name), "check_text", name)
        opened.append(name)
        return lab

    yield open
    for name in opened:
        check(lab, "check_exercises", name)


@pytest.fixture(scope="module")
def tour(lab, smol):
    """Its tests come first, since the next lesson closes it."""
    assert lab.opened_first == "00-tour.ipynb"
    check(lab.open("00-tour.ipynb"), "check_text", "00")
    return lab


def test_typing_a_message_changes_the_text_and_tokens(tour):
    widget = tour.output("llmlab.explore(prompt)")
    widget.get_by_placeholder("Text").fill("Is <b>2024</b>  bold? 🙂")
    tour.expect(widget.locator(".text")).to_contain_text("Is·<b>2024</b>··bold?")
    widget.get_by_role("button", name="Add a message").click()
    tour.expect(widget.locator(".strip .special")).to_have_count(5)
    tour.expect(widget.get_by_placeholder("Text")).to_have_count(2)
    tour.photograph(widget, "template")


def test_clicking_an_alternative_continues_from_it(tour):
    widget = tour.output("llmlab.explore(run)")
    widget.locator(".strip .tok", has_text="appears").click()
    tour.expect(widget).to_contain_text("Token 3 ")
    widget.locator(".alternatives tr", has_text="·is").first.click()
    tour.expect(widget).to_contain_text("◀ your choice")
    tour.expect(widget.locator(".strip")).to_contain_text("The·sky·is·blue")
    tour.photograph(widget, "reply")
    widget.get_by_role("button", name="Back").click()
    tour.expect(widget.locator(".strip")).to_contain_text("The·sky·appears")


def test_tokens_can_be_reached_by_keyboard(tour):
    widget = tour.output("llmlab.explore(run)")
    widget.locator(".strip .tok").first.focus()
    for key in ("ArrowRight", "Enter"):
        tour.page.keyboard.press(key)
    tour.expect(widget).to_contain_text("Token 2 ")


def test_sending_a_prompt_again_evaluates_one_token(tour):
    widget = tour.output("llmlab.explore(context)")
    widget.get_by_role("button", name="Send this prompt").click()
    tour.expect(widget).to_contain_text("and evaluated 1: all of it was cached")
    widget.locator(".requests tr", has_text="edited").click()
    tour.expect(widget).to_contain_text("Request 3.")
    tour.photograph(widget, "cache")


def test_the_tours_exercises(tour):
    check(tour, "check_exercises", "00")


def test_the_tour_takes_a_question_of_ones_own(tour):
    tour.cell("question = ").locator(".jp-InputArea .cm-line").first.click(click_count=3)
    tour.page.keyboard.insert_text('question = "Why is the sea salty?"\n')
    tour.cell("stop = ...").locator(".jp-InputArea .cm-line").first.click(click_count=3)
    tour.page.keyboard.insert_text("stop = {}\n")
    tour.run_all()
    tour.expect(tour.output("llmlab.explore(prompt)").locator(".text")).to_contain_text("salty")
    tour.expect(tour.output("stop = {}")).to_contain_text(
        "Not yet. The answer must be a stop string"
    )


def test_the_file_widget(lesson):
    notebook = lesson("01-gguf.ipynb")
    widget, expect = notebook.output("llmlab.explore(model)"), notebook.expect
    widget.locator(".map [title^='blk.3:']").click()
    widget.locator(".map [title^='blk.3.ffn_up']").click()
    expect(widget).to_contain_text("blk.3.ffn_up.weight (F16): 1.7 MiB")
    widget.locator("input[type=number]").fill("4096")
    widget.locator("input[type=text]").fill("attn_k")
    expect(widget).to_contain_text("90 MiB for 4,096 positions")
    expect(widget.locator(".tensors tr")).to_have_count(30)
    widget.locator("input[type=text]").fill("chat_")
    widget.locator(".keys tr", has_text="chat_template").click()
    expect(widget.locator(".value")).to_contain_text("<|im_start|>assistant")
    notebook.photograph(widget, "file")
    widget.locator("input[type=text]").fill("1e-05")
    expect(widget.locator(".keys tr")).to_contain_text(["layer_norm_rms_epsilon"])
    widget.locator("input[type=text]").fill("café")
    widget.locator(".keys tr", has_text="ggml.tokens").click()
    for word, id in (("café", 37366), ("José", 29933), ("的", 11567)):
        widget.locator("input[type=text]").fill(word)
        expect(widget.locator(".value")).to_contain_text(re.compile(f"{id} .*{word}"))


def test_the_tokenizer_widget(lesson):
    notebook = lesson("02-tokenizers.ipynb")
    widget, expect = notebook.output("llmlab.explore(tokenizer)"), notebook.expect
    widget.locator("textarea").fill("<img src=x> a strawberry, שלום 🍓<|im_end|>")
    expect(widget.locator(".strip .special")).to_have_count(1)
    expect(widget.locator("img")).to_have_count(0)
    widget.locator(".strip .tok", has_text="img").click()
    expect(widget.locator(".merges tbody tr")).to_have_count(3)
    widget.locator(".strip .tok", has_text="strawberry").click()
    expect(widget).to_contain_text("text[13:24]")
    notebook.photograph(widget, "tokenizer")


def test_the_quantization_widgets(lesson):
    notebook = lesson("04-quantization.ipynb")
    widget, expect = notebook.output("llmlab.explore(tensor)"), notebook.expect
    expect(widget).to_contain_text("Q4_0 stores 32 weights in 18 bytes")
    widget.locator("select").select_option("Q4_K")
    expect(widget.locator(".groups tbody tr")).to_have_count(8)
    expect(widget.locator("circle")).to_have_count(512)
    widget.locator(".level").nth(7).click()
    worked = notebook.python("f'{k_decoded[0, 7]:.4g}'").strip("'")
    expect(widget.locator(".sum b")).to_have_text(worked)
    notebook.photograph(widget, "block")
    notebook.photograph(notebook.output("quant.compare_formats"), "formats")
    widget = notebook.output("llmlab.explore(comparison)")
    widget.locator(".strip .tok", has_text="fog").click()
    expect(widget).to_contain_text("At ·fog")
    notebook.photograph(widget, "comparison")


def test_the_attention_widgets(lesson):
    notebook = lesson("05-attention.ipynb")
    widget, expect = notebook.output("llmlab.explore(inside)"), notebook.expect
    widget.locator(".noUi-handle").press("End")
    expect(widget).to_contain_text("Layer 29 every head")
    widget.locator(".widget-readout").fill("18")
    notebook.page.keyboard.press("Enter")
    expect(widget).to_contain_text("Layer 18 every head")
    widget.get_by_alt_text("Head 4").click()
    expect(widget).to_contain_text("Head 4 what")
    widget.locator(".strip .tok").first.click()
    expect(widget.locator(".top")).to_have_text("Most: The 100.0% (at 0)")
    widget.locator(".grid tbody tr").nth(9).click()
    expect(widget.locator(".strip .picked")).not_to_have_text("The")
    notebook.photograph(widget, "attention")

    widget = notebook.output("llmlab.explore(model.geometry)")
    widget.locator("select").select_option("4")
    expect(widget.locator(".mask td", has_text="•")).to_have_count(58)
    widget.locator(".noUi-handle").last.press("ArrowRight")
    expect(widget).to_contain_text("343.8°")
    notebook.photograph(widget, "geometry")


def test_the_logit_lens(lesson):
    notebook = lesson("06-forward-pass.ipynb")
    widget = notebook.output("llmlab.explore(lens)")
    widget.locator(".lens tbody tr").nth(27).locator("td").last.click()
    notebook.expect(widget.locator(".top")).to_contain_text("Layer 27 after ·of")
    notebook.photograph(widget, "lens")


def test_the_template_widgets(lesson):
    notebook = lesson("03-templates.ipynb")
    widget, expect = notebook.output("llmlab.explore(prompt)"), notebook.expect
    widget.get_by_placeholder("Text").first.fill("Be helpful.")
    widget.get_by_role("button", name="Remove", exact=True).first.click()
    for word, line in (("user", "message['role']"), ("helpful", "You are a helpful")):
        widget.locator(".strip .tok", has_text=word).click()
        expect(widget.locator(".llmlab-picked-line")).to_contain_text(line)
    widget.locator("select").first.select_option("chatml")
    expect(widget.locator(".cm-line")).to_have_count(8)
    widget.get_by_placeholder("Text").fill("Hi<|im_end|>")
    expect(widget).to_contain_text("It stays text")
    widget.locator(".strip .tok").last.click()
    expect(widget.locator(".llmlab-picked-line")).to_contain_text("<|im_start|>assistant")
    notebook.photograph(widget, "workbench")

    widget = notebook.output("llmlab.diff(left, right)")
    notebook.photograph(widget, "diff")
    widget.locator("select").last.select_option("chatml")
    expect(widget.locator(".strip .differs")).to_have_count(0)

    widget = notebook.output("llmlab.explore(scores)")
    widget.locator(".scores tr", has_text="llama3").click()
    expect(widget).to_contain_text("The format is llama3.")
    notebook.photograph(widget, "scores")


def test_the_cache_widget_with_slots(lesson):
    notebook = lesson("07-kv-cache.ipynb")
    widget, expect = notebook.output("llmlab.explore(server)"), notebook.expect
    widget.locator("textarea").fill("A bee finds flowers <b>by</b> smell")
    widget.get_by_role("button", name="Send this prompt").click()
    expect(widget).to_contain_text("Request 6, in slot 0.")
    widget.locator(".requests tr", has_text="evicted").click()
    expect(widget).to_contain_text("pushed out")
    notebook.photograph(widget, "slots")


def test_the_sampler_widget(lesson):
    notebook = lesson("08-samplers.ipynb")
    widget, expect = notebook.output("llmlab.explore(run.trace(0))"), notebook.expect
    stages, keys = widget.locator(".falls tbody tr"), notebook.page.keyboard
    names, grip = widget.locator(".stage:has(.grip)"), widget.get_by_label("Move temperature")
    widget.get_by_role("slider", name="temperature").press("End")
    expect(stages.last).to_contain_text("temperature 3")
    grip.press("ArrowUp")
    keys.press("ArrowUp")  # the grip has kept the focus
    expect(stages.last).to_contain_text("min_p")
    grip.hover()
    notebook.page.mouse.down()
    top = names.first.bounding_box()
    notebook.page.mouse.move(top["x"] + 10, top["y"] + 1, steps=12)
    notebook.page.mouse.up()
    expect(stages.nth(1)).to_contain_text("temperature 3")
    assert notebook.python("mixer.value.sampling.samplers[:2]") == "('temperature', 'penalties')"
    widget.get_by_role("spinbutton", name="dynatemp_range").press("Tab")
    expect(widget.get_by_label("Move penalties")).to_be_focused()
    widget.get_by_role("checkbox", name="top_p").uncheck()
    expect(stages).to_have_count(4)
    widget.get_by_role("button", name="Reset").click()
    expect(stages.last).to_contain_text("temperature 0.8")
    widget.get_by_role("spinbutton", name="min_p").fill("0.1")
    expect(widget).to_contain_text("min_p 0.1")
    notebook.photograph(widget, "samplers")


def test_the_stopping_widget(lesson):
    notebook = lesson("09-stopping.ipynb")
    widget, expect = notebook.output("llmlab.explore(penalised.stopping)"), notebook.expect
    widget.locator("rect").nth(7).click()
    expect(widget.locator(".ranks")).to_contain_text("37.3%")
    notebook.photograph(widget, "stopping")
    widget = notebook.output("llmlab.explore(dinner.stopping)")
    expect(widget.locator(".text .cut")).to_contain_text("Menu")
    widget.get_by_role("button", name="Previous").click()
    expect(widget.locator(".text .held")).to_contain_text("↵")
    notebook.photograph(widget, "held")


def test_the_doctors_cards_open_and_its_button_repairs(lesson):
    notebook = lesson("10-will-not-stop.ipynb")
    widget, expect = notebook.output("llmlab.explore(file_report)"), notebook.expect
    card = widget.locator(".card").first
    expect(card.locator(".marked")).to_contain_text("<|turn_end|>")
    card.locator("summary").click()
    expect(card.locator(".marked")).to_be_hidden()
    card.locator("summary").press("Enter")
    expect(card.locator(".marked")).to_be_visible()
    notebook.photograph(widget, "doctor")
    widget.get_by_role("button", name="Repair").dblclick()
    expect(widget.get_by_role("status")).to_be_visible()
    expect(widget).to_contain_text(f"Wrote {notebook.folder / 'fixed.gguf'}")
    expect(widget).to_contain_text("no errors or warnings")
    expect(widget.locator(".error")).to_have_count(0)
    assert (notebook.folder / "fixed.gguf").exists()


def test_the_gallery(lesson):
    assert len(lesson("11-gallery.ipynb").cells()) > 10


def the_request_list_is_live_and_opens_a_request_in_the_doctor(notebook):
    widget, expect = notebook.output("llmlab.explore(server)"), notebook.expect
    url = re.search(r"http://[\d.:]+\d", widget.locator(".head").first.text_content())[0]
    with Client(url) as client:
        client.refusal(prompt="a", top_k="<img src=x>")
        client.ask(prompt="<img src=x>", n_predict=2)
    expect(widget.locator(".traffic tbody tr").first).to_contain_text("<img src=x>")
    widget.locator(".traffic tr", has_text="✖ 400").click()
    expect(widget.locator(".body")).to_contain_text("<img src=x>")
    expect(widget.locator("img")).to_have_count(0)
    widget.locator(".traffic tbody tr").nth(2).click()
    expect(widget.locator(".opened")).to_contain_text("Request 7 to /v1/chat/completions")
    widget.get_by_role("button", name="Doctor").click()
    expect(widget).to_contain_text("stop-suppressed")
    notebook.photograph(widget, "requests")
    notebook.photograph(notebook.output("diff(messages)"), "server-diff")


def the_sweep_widget(notebook):
    widget, expect = notebook.output("llmlab.explore(rows)"), notebook.expect
    widget.locator("select").first.select_option("mean_logprob")
    expect(widget.get_by_alt_text("A plot of mean_logprob")).to_be_visible()
    widget.locator(".sweep tbody tr").nth(1).click()
    expect(widget.locator(".text")).to_contain_text("Tokyo")
    notebook.photograph(widget, "sweep")
    expect(notebook.output("llmlab.plot(own").locator("img")).to_be_visible()


def test_the_round_trip_widget(lesson):
    notebook = lesson("14-tool-calls.ipynb")
    widget, expect = notebook.output("llmlab.explore(reply)"), notebook.expect
    box, keys = widget.get_by_label("Raw reply"), notebook.page.keyboard
    expect(widget).to_contain_text("so the cache keeps them")
    box.fill(box.input_value().replace('"city": ', '"city":'))
    expect(widget).to_contain_text("spells the call in its own way")
    notebook.photograph(widget, "round-trip")
    box.fill('<img src=x><tool_call>{"name": "weather", "arguments": {}</tool_call>')
    expect(widget.locator(".card")).to_contain_text("tool-call-malformed")
    expect(widget.locator("img")).to_have_count(0)
    notebook.photograph(widget, "malformed")
    for key in ("Tab", "Enter"):  # the button Generate
        keys.press(key)
    expect(widget.locator(".text .as-reasoning")).to_have_text("I·should·look·it·up.")
    expect(box).to_have_value(re.compile("Oslo"))


def test_the_sampler_widget_shows_a_grammar(lesson):
    notebook = lesson("15-grammars.ipynb")
    widget = notebook.output("llmlab.explore(run.trace(0))")
    widget.get_by_role("slider", name="temperature").press("End")
    stages = widget.locator(".falls tbody tr")
    notebook.expect(stages.last).to_contain_text("temperature 3")
    notebook.expect(stages.nth(1)).to_contain_text(re.compile(r"grammar GBNF[\s\S]*The"))
    notebook.photograph(widget, "grammar")


def test_the_views_of_a_hybrid_model(lesson):
    notebook = lesson("16-beyond-attention.ipynb")
    widget, expect = notebook.output("llmlab.explore(inside)"), notebook.expect
    expect(widget).to_contain_text("is recurrent")
    quick = widget.locator(".top").inner_text()
    widget.get_by_alt_text("The state of head 3").click()
    expect(widget.locator(".top")).not_to_have_text(quick)
    notebook.photograph(widget, "state")
    widget.get_by_role("slider").press("End")
    expect(widget).to_contain_text("what the outlined token attends to")

    widget = notebook.output("llmlab.explore(context)")
    expect(widget.locator(".memory")).to_contain_text("3 recurrent layers")
    expect(widget.locator(".checkpoint").first).to_be_visible()
    expect(widget).to_contain_text("cannot rewind")
    notebook.photograph(widget, "memory")


def test_the_proxys_requests_open_by_mouse_and_by_keyboard(lesson):
    notebook = lesson("12-agents.ipynb")
    widget, expect = notebook.output("llmlab.explore(proxy)"), notebook.expect
    expect(widget).to_contain_text("6 requests in 2 conversations")  # it followed the later ones
    expect(widget.locator(".opened")).to_contain_text("Request 3")
    notebook.photograph(widget, "traffic")
    widget.locator("[data-pick='request:1']").click()
    expect(widget).to_contain_text("No fault was found in this request")
    notebook.page.keyboard.press("ArrowDown")
    notebook.page.keyboard.press("Enter")
    expect(widget.locator(".opened")).to_contain_text("Request 2")
    for tab, words in (
        ("Cache", "where the cache had"),
        ("Round trip", "next prompt"),
        ("Prompt", "Rule"),
    ):
        widget.get_by_role("button", name=tab).press("Enter")
        expect(widget).to_contain_text(words)
    the_request_list_is_live_and_opens_a_request_in_the_doctor(notebook)


def test_a_data_set_by_mouse_and_by_keyboard(lesson):
    notebook = lesson("17-fine-tuning.ipynb")
    widget, expect = notebook.output("llmlab.explore(report.examples)"), notebook.expect
    expect(widget.locator(".trained .tok").last).to_have_attribute("title", "id 0, masked")
    widget.locator("[data-pick='row:1']").click()
    expect(widget.locator(".trained")).to_contain_text("spider")
    for key in ("ArrowDown", "Enter"):
        notebook.page.keyboard.press(key)
    expect(widget.locator(".trained")).to_contain_text("grass")
    widget.get_by_role("checkbox").press("Space")
    expect(widget).to_contain_text("and its mean is")
    notebook.photograph(widget, "examples")
    widget.get_by_role("combobox").select_option(index=0)
    expect(widget.locator(".trained")).to_contain_text("Japan")

    widget = notebook.output("llmlab.explore(comparison)")
    widget.locator("tr", has_text="spider").click()
    expect(widget.locator("tr.picked")).to_contain_text("spider")
    notebook.photograph(widget, "tuned")


def test_formats(lesson):
    notebook = lesson("13-formats.ipynb")
    widget, expect = notebook.output("llmlab.explore(result)"), notebook.expect
    expect(widget).to_contain_text("more than noise")
    widget.locator("[data-pick^='item:']").first.click()
    for key in ("ArrowDown", "Enter"):
        notebook.page.keyboard.press(key)
    expect(widget.locator("[data-pick^='item:']").nth(1)).to_have_class("picked")
    notebook.photograph(widget, "evaluation")
    widget.locator("[data-pick='row:5']").click()
    expect(widget).to_contain_text("could well be noise")
    the_sweep_widget(notebook)


def test_heads(lesson):
    notebook = lesson("18-heads.ipynb")
    widget, expect = notebook.output("llmlab.explore(effects)"), notebook.expect
    widget.locator("[data-pick='cell:203']").click()
    expect(widget.locator(".top")).to_contain_text("Layer 22, head")
    notebook.photograph(widget, "ablation")
    for key in ("ArrowRight", "Enter"):
        notebook.page.keyboard.press(key)
    expect(widget.locator("[data-pick='cell:204']")).to_have_class(re.compile("picked"))


def test_images(lesson):
    notebook = lesson("19-images.ipynb")
    shown, expect = notebook.output("prompt = model.prompt("), notebook.expect
    expect(shown.locator(".tiles img")).to_have_count(3)
    notebook.photograph(shown, "tiles")
    widget = notebook.output("llmlab.explore(run)")
    widget.locator("[data-pick='step:0']").click()
    expect(widget.locator("[data-pick='step:0']")).to_have_class(re.compile("picked"))
    before = widget.locator(".tiles img").first.get_attribute("src")
    for key in ("ArrowRight", "Enter"):
        notebook.page.keyboard.press(key)
    expect(widget.locator(".tiles img").first).not_to_have_attribute("src", before)
    notebook.photograph(widget, "looking")
