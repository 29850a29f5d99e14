import json

import pytest

import llmlab
from llmlab import LLMLabError, Template
from llmlab.parsing import parser as parsing
from llmlab.parsing.declared import RESPONSE_TEMPLATE_KEY
from tests import peers
from tests.agents import CALL, REQUEST, SCRIPT, TEMPLATE, TOOLS, calls_of, reciting
from tests.conversations import user
from tests.parsing.writing import TOOLS as MANY_TOOLS
from tests.parsing.writing import a_message, pieces, read, written

OSLO = ("get_weather", {"city": "Oslo"})


@pytest.fixture(scope="module")
def prompt():
    return Template(TEMPLATE).render(REQUEST["messages"], True, tools=TOOLS)


def test_each_part_has_its_span(prompt):
    reply = prompt.parse(f"<think>Hm.</think>\nOne moment.\n{CALL % 'Oslo'}<|im_end|>\n")
    parts = [(span.kind, reply.text[span.start : span.end]) for span in reply.spans]
    assert [part for part in parts if part[0] != "marker"] == [
        ("reasoning", "Hm."),
        ("content", "One moment."),
        ("tool_call", '{"name": "get_weather", "arguments": {"city": "Oslo"}}'),
        ("end", "<|im_end|>\n"),
    ]
    function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    assert reply.message == {
        "role": "assistant",
        "content": "One moment.",
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": reply.tool_calls[0].id, "type": "function", "function": function}],
    }


def test_a_fault_is_placed_at_its_character(prompt):
    text = CALL % "Oslo" + '<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>'
    reply = prompt.parse(text)
    [problem] = reply.problems
    assert (problem.code, text[problem.at :]) == ("tool-call-malformed", "</tool_call>")
    assert (calls_of(reply), reply.content) == ([OSLO], text[len(CALL % "Oslo") :])


def test_a_reply_cut_off_anywhere_keeps_what_was_read(corpus):
    formats = {}
    for path in sorted((corpus / "templates").glob("*.jinja")):
        template = Template(path.read_text())
        formats[template.reply_format().calls] = template
    message = next(
        m for m in map(a_message, range(99)) if len(m) == 4 and len(m["tool_calls"]) == 1
    )
    for template in (template for calls, template in formats.items() if calls):
        prompt, text = written(template, message | {"content": ""}, MANY_TOOLS)
        whole = prompt.parse(text)
        for end in range(len(text)):
            reply = prompt.parse(text[:end])
            assert [span.end for span in reply.spans[-1:]] == [end] * bool(end)
            assert calls_of(reply) in ([], calls_of(whole)), text[:end]
            for call in whole.tool_calls if prompt.parser().format.calls.is_marked else ():
                is_inside = call.start + 40 < end < call.end
                assert reply.problems or not is_inside, text[:end]


@pytest.mark.parametrize(("depth", "is_read"), [(64, True), (65, False), (100_000, False)])
def test_arguments_may_be_nested_64_deep(prompt, depth, is_read):
    nested = "[" * depth + "]" * depth
    reply = prompt.parse(f'<tool_call>{{"name": "f", "arguments": {{"a": {nested}}}}}</tool_call>')
    assert bool(reply.tool_calls) == is_read != any("64 deep" in p.message for p in reply.problems)


@pytest.mark.parametrize("unit", ["word ", " ", "<thin", "</think>", "<tool_call>{", CALL % "Oslo"])
def test_a_stream_searches_each_character_a_bounded_number_of_times(prompt, unit, monkeypatch):
    def searched(times):
        lengths, search = [], parsing.search

        def spy(pattern, text, at, partial=False):
            found = search(pattern, text, at, partial)
            lengths.append((found.end() if found else len(text)) - at + 1)
            return found

        with monkeypatch.context() as patch:
            patch.setattr(parsing, "search", spy)
            parser = prompt.parser()
            [*map(parser.feed, pieces(unit * times, 0)), parser.finish()]
        return sum(lengths)

    assert searched(2000) < 11 * searched(200)


def test_a_tag_in_backticks_is_text(prompt):
    text = "Write `<tool_call>` and `</think>` and `<|im_end|>` so."
    parser = prompt.parser()
    assert "".join(delta.content for delta in [*map(parser.feed, text), parser.finish()]) == text
    assert (prompt.parse(text).content, prompt.parse(text).problems) == (text, [])


def test_a_prefill_is_the_start_of_the_reply():
    begun = {"role": "assistant", "content": "", "reasoning_content": "First,"}
    prompt = reciting().request({"messages": [user("Hi"), begun]})
    assert read(prompt.parse(" greet.</think>Hello")) == ("Hello", " greet.", [])


def test_gpt_oss_is_read_as_the_model_writes_and_not_only_as_its_template_does(corpus):
    template = Template((corpus / "templates/openai-gpt-oss-120b.jinja").read_text())
    reply = template.render(REQUEST["messages"], True, tools=TOOLS).parse(
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.get_weather <|constrain|>json<|message|>{"city":"Oslo"}<|call|>'
    )
    assert (read(reply), reply.problems) == (("", "Hm.", [OSLO]), [])
    chat = [*REQUEST["messages"], reply.message, {"role": "tool", "content": "Rain."}]
    assert "analysis<|message|>Hm." in llmlab.reciter(template, []).prompt(chat, tools=TOOLS).text


def test_a_format_that_cannot_be_derived_says_so():
    backwards = TEMPLATE.replace("call.function.name", "'x'")
    reply = Template(backwards).render(REQUEST["messages"], True, tools=TOOLS).parse(SCRIPT)
    assert (reply.tool_calls, "could not be derived" in reply.notes[0]) == ([], True)


def declaring(response_template):
    file = reciting().file.with_metadata({RESPONSE_TEMPLATE_KEY: json.dumps(response_template)})
    return llmlab.Model(file, "numpy").request(REQUEST)


AS_FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
DECLARED = [
    (
        {"open": "<call>", "close": "</call>", "content": "json"}
        | {"transform": {"type": "function", "function": "{content}"}},
        '<call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</call>',
    ),
    (
        {"open_pattern": r"<use (?P<name>\w+)>", "close": "</use>", "content": "xml-inline"}
        | {
            "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>"},
            "transform": AS_FUNCTION,
        },
        "<use get_weather><city>Oslo</></use>",
    ),
    (
        {
            "open_pattern": r"@(?P<name>\w+)\n",
            "close": "@@",
            "content": "kv-lines",
            "transform": AS_FUNCTION,
        },
        "@get_weather\ncity: Oslo\n@@",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("calls", "text"), DECLARED)
def test_a_response_template_is_read_as_transformers_reads_it(calls, text):
    fields = {"thinking": {"open": "[hm]", "close": "[/hm]"}, "content": {"close": "<|im_end|>"}}
    declared = {"defaults": {"role": "assistant"}, "start_anchor": "<|im_start|>assistant\n"}
    declared["fields"] = fields | {"tool_calls": calls | {"repeats": True}}
    prompt, text = declaring(declared), f"[hm]Why not.[/hm]Wait.{text}{text}<|im_end|>"
    theirs = peers.module("transformers.utils.chat_parsing").parse_response(
        text, declared, prefix=prompt.text
    )
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in theirs["tool_calls"]
    ]
    assert read(prompt.parse(text)) == (theirs["content"], theirs["thinking"], calls)
    assert calls == [OSLO, OSLO]


def test_a_response_template_that_cannot_be_used_is_named():
    reply = declaring({"fields": {"tool_calls": {"open_pattern": "("}}}).parse(SCRIPT)
    assert len(reply.tool_calls) == 2
    assert "response_template cannot be used" in reply.notes[0]


def test_only_text_can_be_parsed(prompt):
    with pytest.raises(LLMLabError, match="text"):
        prompt.parse({"content": "Hi"})


def test_a_call_after_a_quoted_tag_is_read(prompt):
    reply = prompt.parse(f"I use `<tool_call>` and `x`{CALL % 'Oslo'}")
    assert (reply.content, calls_of(reply)) == ("I use `<tool_call>` and `x`", [OSLO])


def test_a_value_without_its_closing_tag_does_not_swallow_the_next(corpus):
    template = Template((corpus / "templates/Qwen3-Coder.jinja").read_text())
    pairs = "<parameter=city>\nOslo\n<parameter=days>\n3\n</parameter>\n"
    reply = template.render(REQUEST["messages"], True, tools=TOOLS).parse(
        f"<tool_call>\n<function=get_weather>\n{pairs}</function>\n</tool_call>"
    )
    assert (reply.tool_calls, reply.problems[0].code) == ([], "tool-call-malformed")


def test_llama_3_may_open_a_call_with_its_python_tag(corpus):
    template = Template((corpus / "templates/meta-llama-Llama-3.1-8B-Instruct.jinja").read_text())
    reply = template.render(REQUEST["messages"], True, tools=TOOLS).parse(
        '<|python_tag|>{"name": "get_weather", "parameters": {"city": "Oslo"}}<|eom_id|>'
    )
    assert (reply.content, calls_of(reply), reply.problems) == ("", [OSLO], [])
