import pytest

from tests import browser


@pytest.fixture(scope="module")
def tour(smol, tmp_path_factory):
    with browser.lab(tmp_path_factory.mktemp("lab")) as notebook:
        notebook.run_all()
        yield notebook


def test_typing_a_message_changes_the_text_and_tokens(tour):
    widget = tour.output("llmlab.explore(prompt)")
    widget.locator("textarea").last.fill("Is <b>2024</b>  bold? 🙂")
    tour.expect(widget.locator(".text")).to_contain_text("Is·<b>2024</b>··bold?")
    widget.get_by_role("button", name="Add a message").click()
    tour.expect(widget.locator(".strip .special")).to_have_count(5)
    tour.expect(widget.locator("textarea")).to_have_count(3)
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
