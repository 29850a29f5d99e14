from datetime import datetime

import pytest

import llmlab
from llmlab import Context
from llmlab.views.words import cache_story
from tests import tiny

MONDAY, TUESDAY = datetime(2025, 3, 3), datetime(2025, 3, 4)
DATED = "Today is\n{{ strftime_now('%A') }}\n" + tiny.CHATML
EMPTY_THINK = tiny.CHATML.replace("assistant\n", "assistant\n<think></think>")
DROPS_THINK = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]")
ASK = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}]


def then(reply, **more):
    return [
        *ASK,
        {"role": "assistant", "content": reply, **more},
        {"role": "user", "content": "So?"},
    ]


@pytest.fixture
def second(tmp_path):
    """The cache use of the second of two requests, once a header's forecast is seen to agree."""

    def ask(first, later, pieces=(b"Yes",), template="chatml", now=MONDAY, **settings):
        model = tiny.scripted(tmp_path / "m.gguf", pieces).with_template(template)
        llmlab.gguf.write(tmp_path / "header.gguf", model.file.stored, overwrite=True)
        header, context = llmlab.load(tmp_path / "header.gguf"), Context(model)
        if isinstance(first, list):
            first, later = model.prompt(first, now=MONDAY), model.prompt(later, now=now)
        run = context.complete(first, **settings)
        forecasts = [header.with_template(template).forecast(run, later), context.forecast(later)]
        use = context.complete(later, max_tokens=0).cache
        for forecast in forecasts:
            assert vars(forecast) | {"slot": 0} == vars(use)
        return use

    return ask


def test_a_chat_that_goes_on_is_extended(second):
    use = second(ASK, then("Yes"), [b"Y", b"e", b"s"])
    assert (use.cause, use.difference, use.lost) == ("extended", None, ())


def test_losing_a_stop_string_or_ignoring_a_reply_is_still_extended(second):
    assert second(ASK, then("Y"), [b"Y", b"!", b"?"], stop="!?").cause == "extended"
    use = second("abc", "abc and more")
    assert (use.cause, use.reused, use.dropped) == ("extended", 3, 1)


def test_an_edit_names_the_message_the_token_and_what_was_lost(second):
    use = second(ASK, [ASK[0], {"role": "user", "content": "Who?"}])
    first = use.difference
    assert (use.cause, first.token.path, first.position) == (
        "edited",
        "messages[1].content",
        use.reused,
    )
    assert (first.token.text, first.cached.text) == ("o", "y")
    assert "".join(t.text for t in use.lost) == "y?<|im_end|>\n<|im_start|>assistant\nYes"
    assert "“o” (messages[1].content, printed on line" in cache_story(use)


def test_an_edited_reply_is_an_edit(second):
    use = second(ASK, then("No"))
    assert (use.cause, use.difference.token.path) == ("edited", "messages[2].content")


@pytest.mark.parametrize(
    ("template", "reply", "later"),
    [
        (EMPTY_THINK, [b"Y"], then("Y")),
        (DROPS_THINK, [b"x", b"</think>", b"Y"], then("x</think>Y")),
        ("chatml", [b"x", b"</think>", b"Y"], then("Y", reasoning_content="x")),
        (tiny.CHATML.replace("m.content", "m.content | trim"), [b" ", b"Y"], then(" Y")),
        ("{{ messages | length }}" + tiny.CHATML, [b"Y"], then("Y")),
    ],
)
@pytest.mark.filterwarnings("ignore:The template reads no reasoning")
def test_a_template_that_writes_an_old_turn_anew_rewrites_history(second, template, reply, later):
    use = second(ASK, later, reply, template)
    assert (use.cause, use.difference.token.line is not None) == ("history-rewritten", True)


@pytest.mark.parametrize(
    ("first", "later", "reply"),
    [
        (ASK, then("hello"), [b"he", b"ll", b"o"]),  # the model spelled it out
        ("say hel", "say hello there", [b"!"]),  # the old prompt ended inside a token
    ],
)
def test_the_same_text_in_other_tokens_is_retokenized(second, first, later, reply):
    assert second(first, later, reply).cause == "retokenized"


def test_a_word_that_grows_in_the_middle_is_an_edit_and_not_retokenized(second):
    assert second("say hell now", "say hello now").cause == "edited"


def test_the_clock_is_blamed_only_when_it_is_the_cause(second):
    use = second(ASK, then("Y"), [b"Y"], DATED, now=TUESDAY)
    assert (use.cause, use.difference.token.line) == ("clock", 2)
    assert second(ASK, ASK, [b"Y"], DATED, now=TUESDAY).cause == "clock"
    assert second(ASK, ASK[1:], [b"Y"], DATED, now=MONDAY.replace(hour=9)).cause == "edited"
    late = tiny.CHATML + "{{ strftime_now('%A') }}"
    assert second(ASK, ASK[1:], [b"Y"], late, now=TUESDAY).cause == "edited"


def test_a_changed_variable_is_an_edit(model):
    toggled = model.with_template("{{ 'Think' if think else 'Answer' }}" + tiny.CHATML)
    use = toggled.forecast(toggled.prompt(ASK, think=True), toggled.prompt(then("Y"), think=False))
    assert (use.cause, use.reused, use.difference.token.line) == ("edited", 0, 1)


def test_a_conversation_that_another_pushed_out_is_evicted(model):
    context = Context(model)
    first = context.chat(ASK, max_tokens=0)
    context.chat([ASK[0], {"role": "user", "content": "Something else"}], max_tokens=0)
    use = context.chat(then("Y"), max_tokens=0).cache
    assert (use.cause, use.reused + use.evicted) == ("evicted", len(first.prompt.ids))
    assert use.difference.token.path == "messages[1].content"


def test_a_second_edit_is_not_blamed_on_eviction(model):
    context = Context(model)
    runs = [context.complete(text, max_tokens=0) for text in ("abcdef", "aXcdef", "abcdXf")]
    assert [run.cache.cause for run in runs] == ["cold", "edited", "edited"]


def test_a_forecast_takes_the_quoted_reply_as_the_models(model):
    prompt = len(model.prompt(ASK).ids)
    assert model.forecast(ASK, then("hello!")).reused == prompt + 2
    assert model.forecast(ASK, then("hello!"), reply="").reused == prompt
    spelled = model.tokenizer.encode("h") + model.tokenizer.encode("ello!")
    assert model.forecast(ASK, then("hello!"), reply=spelled).cause == "retokenized"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "extended"),
        ("Qwen-Qwen3-0.6B", "history-rewritten"),
        ("meta-llama-Llama-3.2-3B-Instruct", "clock"),
        ("meta-llama-Llama-3.1-8B-Instruct", "extended"),  # its date is a constant
    ],
)
def test_public_templates_on_a_vocabulary_with_no_weights(corpus, name, cause):
    template = corpus / f"templates/{name}.jinja"
    model = llmlab.load(corpus / "vocab/ggml-vocab-llama-spm.gguf", template=template)
    later = model.prompt(then("<think>\nHm\n</think>\n\nYes"), now=TUESDAY)
    assert model.forecast(model.prompt(ASK, now=MONDAY), later).cause == cause


def test_a_chat_that_leaves_out_the_reply_is_extended(second):
    assert second(ASK, [*ASK, ASK[1]]).cause == "extended"


def test_an_edit_inside_a_raw_reply_is_an_edit(second):
    assert second("x", "xaBcd", [b"a", b"b", b"c", b"d"]).cause == "edited"


def test_a_forecast_writes_the_reply_as_the_template_shows_a_last_turn(model):
    assert (
        model.with_template("vicuna").forecast(ASK, {"messages": then("Yes")}).cause == "extended"
    )
    shown = "(m.reasoning_content if loop.last and m.reasoning_content else '') + m.content"
    thinker = model.with_template(tiny.CHATML.replace("m.content", shown))
    assert thinker.forecast(ASK, then("Yes")).cause == "extended"
    assert thinker.forecast(ASK, then("Yes", reasoning_content="Hm")).cause == "history-rewritten"
