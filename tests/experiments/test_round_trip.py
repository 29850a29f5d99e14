import pytest

import llmlab
from llmlab import LLMLabError, Template
from llmlab.views.static import static_view
from tests.agents import CALL, REQUEST, SCRIPT, TEMPLATE, recited, reciting
from tests.conversations import user

FORGETS = TEMPLATE.replace("if m.reasoning_content", "if m.reasoning_content and loop.last")


@pytest.mark.parametrize(
    ("template", "text", "first", "why"),
    [
        (TEMPLATE, SCRIPT, None, ""),
        (TEMPLATE, (CALL % "Oslo").replace(": ", ":"), ('"', " "), "spells the call"),
        (TEMPLATE, "<think>A</think>\nB", ("\n", "B"), "white space"),
        (FORGETS, "<think>A</think>B", ("<think>", "B"), "leaves the thought out"),
    ],
)
def test_the_first_difference_is_where_the_real_cache_misses(template, text, first, why):
    model = reciting(text, template=template)
    context = llmlab.Context(model)
    run = context.complete(model.request(REQUEST), temperature=0)
    for trip in map(llmlab.round_trip, (run, run.prompt.parse(text + "<|im_end|>"))):
        assert (trip.first and tuple(token.text for token in trip.first)) == first
        assert why in trip.why
        assert context.forecast(trip.next_prompt).reused == trip.shared
    assert context.complete(trip.next_prompt, max_tokens=0).cache.dropped == trip.lost


def test_a_generation_prompt_that_the_history_lacks():
    request = {"messages": [user("a")], "chat_template_kwargs": {"enable_thinking": False}}
    trip = llmlab.round_trip(recited("Hi", request))
    assert (trip.first[0].text, trip.lost, "last prompt" in trip.why) == ("<think>", 4, True)


def test_a_prefill_comes_back_as_one_message():
    request = {"messages": [user("a"), {"role": "assistant", "content": "It is"}]}
    assert (
        llmlab.round_trip(recited(" mild.", request)).next_prompt.messages[1]["content"]
        == "It is mild."
    )


def test_a_reply_with_no_chat_shows_what_it_can():
    reply = Template(TEMPLATE).render([user("a")], True).parse("<script>")
    with pytest.raises(LLMLabError, match="needs messages and a tokenizer"):
        llmlab.round_trip(reply)
    view = static_view(reply)
    assert ("next prompt is not shown" in view, "<script>" in view) == (True, False)


def test_the_widget_parses_what_is_pasted_and_generates():
    model = reciting()
    widget = llmlab.explore(model.request(REQUEST).parse(""))
    widget.text.value = '{"name": "get_weather", "arguments": {}}'
    assert "tool-call-as-text" in widget.pane.html
    widget.generate_reply()
    widget.wait()
    assert (widget.text.value, len(widget.value.tool_calls)) == (SCRIPT, 2)
    assert "so the cache keeps them" in widget.pane.html
