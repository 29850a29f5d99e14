import re

from tests import browser
from tests.server.talk import Client


def test_the_file_widget(smol, tmp_path):
    with browser.lab(tmp_path, "01-gguf.ipynb") as notebook:
        notebook.run_all()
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


def test_the_tokenizer_widget(smol, tmp_path):
    with browser.lab(tmp_path, "02-tokenizers.ipynb") as notebook:
        notebook.run_all()
        widget, expect = notebook.output("llmlab.explore(tokenizer)"), notebook.expect
        widget.locator("textarea").fill("<img src=x> a strawberry, שלום 🍓<|im_end|>")
        expect(widget.locator(".strip .special")).to_have_count(1)
        expect(widget.locator("img")).to_have_count(0)
        widget.locator(".strip .tok", has_text="img").click()
        expect(widget.locator(".merges tbody tr")).to_have_count(3)
        widget.locator(".strip .tok", has_text="strawberry").click()
        expect(widget).to_contain_text("text[13:24]")
        notebook.photograph(widget, "tokenizer")


def test_the_quantization_widgets(smol, tmp_path):
    with browser.lab(tmp_path, "04-quantization.ipynb") as notebook:
        notebook.run_all()
        widget, expect = notebook.output("llmlab.explore(tensor)"), notebook.expect
        expect(widget).to_contain_text("Q4_0 stores 32 weights in 18 bytes")
        widget.locator("select").select_option("Q4_K")
        expect(widget.locator(".groups tbody tr")).to_have_count(8)
        expect(widget.locator("circle")).to_have_count(512)
        notebook.photograph(widget, "block")
        notebook.photograph(notebook.output("quant.compare_formats"), "formats")
        widget = notebook.output("llmlab.explore(comparison)")
        widget.locator(".strip .tok", has_text="fog").click()
        expect(widget).to_contain_text("At ·fog")
        notebook.photograph(widget, "comparison")


def test_the_attention_widgets(smol, tmp_path):
    with browser.lab(tmp_path, "05-attention.ipynb") as notebook:
        notebook.run_all()
        widget, expect = notebook.output("llmlab.explore(inside)"), notebook.expect
        widget.locator(".noUi-handle").press("End")
        expect(widget).to_contain_text("Layer 29 every head")
        widget.locator(".noUi-handle").press("PageDown")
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


def test_the_logit_lens(smol, tmp_path):
    with browser.lab(tmp_path, "06-forward-pass.ipynb") as notebook:
        notebook.run_all()
        widget = notebook.output("llmlab.explore(lens)")
        widget.locator(".lens tbody tr").nth(27).locator("td").last.click()
        notebook.expect(widget.locator(".top")).to_contain_text("Layer 27 after ·of")
        notebook.photograph(widget, "lens")


def test_the_template_widgets(smol, tmp_path):
    with browser.lab(tmp_path, "03-templates.ipynb") as notebook:
        notebook.run_all()
        widget, expect = notebook.output("llmlab.explore(prompt)"), notebook.expect
        widget.locator("select").first.select_option("chatml")
        expect(widget.locator(".source div")).to_have_count(8)
        widget.locator("textarea").last.fill("Hi<|im_end|>")
        expect(widget).to_contain_text("It stays text")
        widget.locator(".strip .tok").last.click()
        expect(widget.locator(".source .picked")).to_contain_text("<|im_start|>assistant")
        notebook.photograph(widget, "workbench")
        widget.locator("textarea").first.press("Control+End")
        notebook.page.keyboard.type("{% if")
        expect(widget.locator(".error")).to_contain_text("syntax error on line 8")
        expect(widget.locator(".text")).to_contain_text("Hi<|im_end|>")

        widget = notebook.output("llmlab.explore(difference)")
        notebook.photograph(widget, "diff")
        widget.locator("select").last.select_option("chatml")
        expect(widget.locator(".strip .differs")).to_have_count(0)

        widget = notebook.output("llmlab.explore(scores)")
        widget.locator(".scores tr", has_text="llama3").click()
        expect(widget).to_contain_text("The format is llama3.")
        notebook.photograph(widget, "scores")


def test_the_cache_widget_with_slots(smol, tmp_path):
    with browser.lab(tmp_path, "07-kv-cache.ipynb") as notebook:
        notebook.run_all()
        widget, expect = notebook.output("llmlab.explore(server)"), notebook.expect
        widget.locator("textarea").fill("A bee finds flowers <b>by</b> smell")
        widget.get_by_role("button", name="Send this prompt").click()
        expect(widget).to_contain_text("Request 6, in slot 0.")
        widget.locator(".requests tr", has_text="evicted").click()
        expect(widget).to_contain_text("pushed out")
        notebook.photograph(widget, "slots")


def test_the_sampler_widget(smol, tmp_path):
    with browser.lab(tmp_path, "08-samplers.ipynb") as notebook:
        notebook.run_all()
        widget, expect = notebook.output("llmlab.explore(run.trace(0))"), notebook.expect
        stages = widget.locator(".falls tbody tr")
        line = widget.locator(".llmlab-stage", has_text="temperature")
        line.locator(".noUi-handle").first.press("End")
        expect(stages.last).to_contain_text("temperature 3")
        line.get_by_role("button", name="▲").press("Enter")
        notebook.page.wait_for_timeout(300)
        notebook.page.keyboard.press("Enter")  # the button has kept the focus
        expect(stages.last).to_contain_text("min_p")
        below = widget.locator(".llmlab-stage", has_text="min_p")
        assert line.bounding_box()["y"] < below.bounding_box()["y"]
        widget.locator(".llmlab-stage", has_text="top_p").locator("input[type=checkbox]").uncheck()
        expect(stages).to_have_count(4)
        widget.get_by_role("button", name="Reset").click()
        expect(stages.last).to_contain_text("temperature 0.8")
        widget.locator(".llmlab-stage", has_text="min_p").locator(".noUi-handle").press("PageUp")
        expect(widget).to_contain_text("min_p 0.1")
        notebook.photograph(widget, "samplers")


def test_the_stopping_widget(smol, tmp_path):
    with browser.lab(tmp_path, "09-stopping.ipynb") as notebook:
        notebook.run_all()
        widget, expect = notebook.output("llmlab.explore(penalised.stopping)"), notebook.expect
        widget.locator("rect").nth(7).click()
        expect(widget.locator(".ranks")).to_contain_text("37.3%")
        notebook.photograph(widget, "stopping")
        widget = notebook.output("llmlab.explore(run.stopping)")
        expect(widget.locator(".text .cut")).to_contain_text("Menu")
        widget.get_by_role("button", name="Previous").click()
        expect(widget.locator(".text .held")).to_contain_text("↵")
        notebook.photograph(widget, "held")


def test_the_doctors_cards_open_and_its_button_repairs(smol, tmp_path):
    with browser.lab(tmp_path, "10-will-not-stop.ipynb") as notebook:
        notebook.run_all()
        widget, expect = notebook.output("llmlab.explore(report)"), notebook.expect
        card = widget.locator(".card").first
        expect(card.locator(".marked")).to_contain_text("<|turn_end|>")
        card.locator("summary").click()
        expect(card.locator(".marked")).to_be_hidden()
        card.locator("summary").press("Enter")
        expect(card.locator(".marked")).to_be_visible()
        notebook.photograph(widget, "doctor")
        widget.get_by_role("button", name="Repair").click()
        expect(widget).to_contain_text("no errors or warnings")
        assert (tmp_path / "llmlab-notebooks/fixed.gguf").exists()


def test_the_request_list_is_live_and_opens_a_request_in_the_doctor(smol, tmp_path):
    with browser.lab(tmp_path, "12-serving.ipynb") as notebook:
        notebook.run_all()
        widget, expect = notebook.output("llmlab.explore(server)"), notebook.expect
        url = re.search(r"http://[\d.:]+\d", widget.locator(".head").first.inner_text())[0]
        with Client(url) as client:
            client.refusal(prompt="a", top_k="<img src=x>")
            client.ask(prompt="<img src=x>", n_predict=2)
        expect(widget.locator(".traffic tbody tr").first).to_contain_text("<img src=x>")
        widget.locator(".traffic tr", has_text="✖ 400").click()
        expect(widget.locator(".body")).to_contain_text("<img src=x>")
        expect(widget.locator("img")).to_have_count(0)
        widget.locator(".traffic tbody tr").last.click()
        widget.get_by_role("button", name="Doctor").click()
        expect(widget).to_contain_text("stop-suppressed")
        notebook.photograph(widget, "requests")
        notebook.photograph(notebook.output("diff(messages)"), "server-diff")


def test_the_sweep_widget(smol, tmp_path):
    with browser.lab(tmp_path, "13-sweeps.ipynb") as notebook:
        notebook.run_all()
        widget, expect = notebook.output("llmlab.explore(rows)"), notebook.expect
        widget.locator("select").first.select_option("mean_logprob")
        expect(widget.get_by_alt_text("A plot of mean_logprob")).to_be_visible()
        widget.locator(".sweep tbody tr").nth(1).click()
        expect(widget.locator(".text")).to_contain_text("Tokyo")
        notebook.photograph(widget, "sweep")
