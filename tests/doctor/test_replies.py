"""The doctor reads a reply: raw text, a server's response, or a run."""

import json
import re

import pytest

import llmlab
from llmlab import LLMLabError, Template
from llmlab.doctor.answer import Answer
from llmlab.doctor.checks.replies import reply_findings
from llmlab.parsing.format import schemas_of
from llmlab.parsing.reported import reported_reply
from tests import peers
from tests.agents import CALL, REQUEST, SCRIPT, TEMPLATE, TOOLS, recited, reciting
from tests.conversations import user
from tests.parsing.writing import ASKS, a_message, tool, written
from tests.parsing.writing import TOOLS as MANY_TOOLS
from tests.server.talk import Client

OPENS_THOUGHT = TEMPLATE.replace(
    "assistant\n' }}\n{%- if enable", "assistant\n<think>' }}\n{%- if enable"
)
BARE = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'


@pytest.fixture(scope="module")
def model():
    return reciting()


def response(content="", reason="stop", **message):
    message = {"role": "assistant", "content": content, **message}
    return {"choices": [{"index": 0, "message": message, "finish_reason": reason}]}


def calling(name, arguments):
    call = {"id": "a", "type": "function", "function": {"name": name, "arguments": arguments}}
    return response(None, "tool_calls", tool_calls=[call])


def found(subject, reply, request=REQUEST, **options):
    """The findings that the reply adds."""
    before = {str(f) for f in llmlab.diagnose(subject, request=request, **options).findings}
    after = llmlab.diagnose(subject, request=request, reply=reply, **options).findings
    return [finding for finding in after if str(finding) not in before]


FAULTS = [
    (
        '<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>',
        "tool-call-malformed",
        "character 46",
    ),
    (response(CALL[:-20], "length"), "tool-call-malformed", '"max_tokens"'),
    (calling("get_weather", '{"city": "Os'), "tool-call-malformed", "tool_calls[0]"),
    ('{"name": "f", "arguments": {}}', "tool-call-as-text", "JSON"),
    (f"Sure:\n```json\n{BARE}\n```", "tool-call-as-text", "code fence"),
    ('{"arguments": {"city": "Oslo"}, "name": "get_weather"}', "tool-call-as-text", "JSON"),
    (
        "<function=get_weather>\n<parameter=city>Oslo</parameter></function>",
        "tool-call-as-text",
        "family",
    ),
    ('[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}', "tool-call-as-text", "family"),
    ('<invoke name="get_weather"></invoke>', "tool-call-as-text", "family"),
    ("call:get_weather{city:Oslo}", "tool-call-as-text", "special tokens"),
    ("<think>It is mild.</think>", "stopped-early", "closed its thought"),
    ('[get_weather(city="Oslo")]', "tool-call-as-text", "Python"),
    (f"<think>I need {CALL % 'Oslo'}</think>", "tool-call-as-text", "inside the thought"),
    (response(CALL % "Oslo"), "tool-call-as-text", "server did not parse"),
    (
        CALL.replace("get_weather", "get_wether") % "Oslo",
        "tool-call-invalid",
        "Did you mean get_weather",
    ),
    (
        calling("get_weather", '{"city": "Oslo", "days": "3"}'),
        "tool-call-invalid",
        "arguments.days",
    ),
    (calling("get_weather", "{}"), "tool-call-invalid", "'city' is a required"),
    ("<think>Let me see", "thought-unclosed", "answer is empty"),
    (response("", "length", reasoning_content="Let me"), "thought-unclosed", "reached its limit"),
    (
        {"content": "<think>A", "stop_type": "word", "stopping_word": "\n"},
        "thought-unclosed",
        "'\\n'",
    ),
    ("<think>A</think>B<think>C</think>D", "thought-leaked", "second thought"),
    ("A</think>B", "thought-leaked", "neither the prompt nor the reply"),
    (response("<think>A</think>B"), "thought-leaked", "reasoning_format"),
    ("[THINK]A[/THINK]B", "thought-leaked", "no such tag"),
    ("Hi<|im_end|>\n<|im_start|>user\nMore", "marker-leaked", "<|im_end|>"),
    (response("Hi<|im_end|>"), "marker-leaked", "<|im_end|>"),
    ("Hi<|eot_id|> there", "marker-leaked", "<|eot_id|>"),
    (response(""), "stopped-early", "empty"),
    (response("It is", "length"), "stopped-early", "token limit"),
    ({"content": "Two:", "stop_type": "word", "stopping_word": "\n"}, "stopped-early", "'\\n'"),
    (
        {"message": {"role": "assistant", "content": "", "thinking": "A"}, "done": True},
        "thought-unclosed",
        "inside",
    ),
]


@pytest.mark.parametrize(("reply", "code", "words"), FAULTS)
def test_each_fault_gets_its_code_alone(model, reply, code, words):
    for subject in (model, Template(TEMPLATE)):
        [finding] = found(subject, reply)
        assert (finding.code, words in str(finding)) == (code, True), str(finding)


@pytest.mark.parametrize(
    "reply",
    [
        *(SCRIPT, SCRIPT + "<|im_end|>\n", "It is mild.<|endoftext|>", response("It is mild.")),
        calling("get_weather", '{"city": "Oslo"}'),
        *(
            "Qwen writes `<think>` and `<|im_end|>`.",
            "```\n<think>a</think>\n```",
            "<s>old</s> new",
        ),
        *(
            '{"name": "Ann", "age": 3}',
            '{"choices": ["a", "b"]}',
            '{"name": "Ada", "input": "x"}',
            "I can use get_weather(city) for that.",
        ),
        f"<think>Perhaps {BARE}, but no.</think>It is mild.",
        json.dumps(TOOLS[0]["function"]),
    ],
)
def test_a_good_reply_raises_nothing(model, reply):
    assert found(model, reply) == []


@pytest.mark.filterwarnings("ignore::llmlab.LLMLabWarning")
@pytest.mark.thorough
def test_what_the_public_templates_write_raises_nothing(corpus):
    tools = json.loads(json.dumps(MANY_TOOLS).replace('"items": {"type": "string"}', '"items": {}'))
    messages = [m for m in map(a_message, range(12)) if "</tool_call>" not in str(m)]
    tried = 0
    for path in sorted((corpus / "templates").glob("*.jinja")):
        template = Template(path.read_text())
        prompt = llmlab.reciter(template, []).request({"messages": [ASKS], "tools": MANY_TOOLS})
        for message in messages:
            message = message | {"content": ""} if "tool_calls" in message else message
            if (pair := written(template, message)) and pair[0].text[-30:] == prompt.text[-30:]:
                reply = prompt.parse(pair[1].partition("\n\nAssistant:")[0])
                end = min((s.start for s in reply.spans if s.kind == "end"), default=None)
                answer = Answer(prompt.parse(reply.text[:end]), prompt, schemas_of(tools))
                assert list(reply_findings(answer, [])) == [], (path.name, pair[1])
                tried += 1
    assert tried > 200


def test_a_thought_that_the_prompt_opened_leaks_only_if_the_server_missed_it():
    template = Template(OPENS_THOUGHT)
    assert found(template, "Hm.</think>Answer") == []
    [finding] = found(template, response("Hm.</think>Answer"))
    assert (finding.code, "The prompt opened" in finding.message) == ("thought-leaked", True)


@pytest.mark.parametrize(
    ("name", "stripped"),
    [
        ("openai-gpt-oss-120b", "analysisThe user greets.assistantfinalHi!"),
        ("google-gemma-4-31B-it", "thought\nHm.Hi!"),
    ],
)
def test_a_thought_whose_special_tokens_were_stripped(corpus, name, stripped):
    template = Template((corpus / f"templates/{name}.jinja").read_text())
    [finding] = found(template, response(stripped))
    assert (finding.code, "special tokens" in finding.message) == ("thought-leaked", True)
    assert found(template, response("analysis is a thought")) == []


def test_a_run_that_ends_in_its_thought_is_not_blamed_on_the_stop_token():
    assert llmlab.diagnose(recited(max_tokens=5)).codes == ["thought-unclosed"]
    assert llmlab.diagnose(recited(stop="it")).codes == ["thought-unclosed"]
    assert llmlab.diagnose(recited()).codes == []
    assert llmlab.diagnose(recited(BARE)).codes == ["tool-call-as-text"]


def test_a_reply_must_be_what_the_request_asked_for(model):
    [finding] = found(model, "No.", REQUEST | {"tool_choice": "required"})
    assert finding.code == "setting-ignored"
    [finding] = found(model, SCRIPT, REQUEST | {"parallel_tool_calls": False})
    assert (finding.code, "2 calls" in finding.message) == ("setting-ignored", True)
    leaked = response("<think>A</think>B")
    assert found(model, leaked, REQUEST | {"reasoning_format": "none"}) == []
    request = {"messages": [user("a")], "json_schema": {"type": "array"}}
    assert [[f.code for f in found(model, text, request)] for text in ("[]", "{}")] == [
        [],
        ["schema-unsupported"],
    ]


def test_what_was_not_checked_is_named(model):
    report = llmlab.diagnose(model, reply=SCRIPT)
    assert (report.codes, report.is_partial, "no tools were given" in report.notes[-1]) == (
        [],
        True,
        True,
    )
    request = {"messages": [user("a")], "grammar": 'root ::= "yes"'}
    assert "grammar" in llmlab.diagnose(model, request=request, reply="no").notes[-1]
    two = {"choices": [*response("A")["choices"], {"index": 1, "message": {"content": ""}}]}
    assert "other choices" in llmlab.diagnose(model, request=REQUEST, reply=two).notes[-1]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ({"error": {"message": "Too long.", "type": "x"}}, "Too long"),
        ({"answer": "Hi"}, "must be raw text"),
        (json.dumps(REQUEST), "request"),
        (7, "must be raw text"),
        ({"choices": [{"message": "Hi"}]}, "not whole"),
        (json.dumps(response("Hi"))[:-9], "not valid JSON"),
    ],
)
def test_what_is_no_reply_is_refused(model, reply, words):
    with pytest.raises(LLMLabError, match=words):
        llmlab.diagnose(model, reply=reply)


def test_the_command_reads_text_a_response_or_a_stream(command, tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    (tmp_path / "request.json").write_text(json.dumps(REQUEST))
    chunks = [
        {"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in (BARE[:9], BARE[9:])
    ]
    stream = "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + "data: [DONE]"
    with_headers = "HTTP/1.1 200 OK\r\nServer: a\r\n\r\n" + json.dumps(response(BARE))
    for text in (BARE + "\n", json.dumps(response(BARE), indent=2), stream, with_headers):
        (tmp_path / "reply").write_text("\ufeff" + text)
        flags = ["--messages", tmp_path / "request.json", "--reply", tmp_path / "reply", "--json"]
        code, out, _ = command("doctor", tmp_path / "t.jinja", *flags)
        assert (code, json.loads(out)["findings"][0]["code"]) == (1, "tool-call-as-text")


def test_a_tag_on_which_the_template_cuts(corpus):
    template = Template((corpus / "templates/Qwen-Qwen3-0.6B.jinja").read_text())
    quotes = "The tag </think> ends a thought."
    for role, codes in (("assistant", ["marker-in-content"]), ("user", [])):
        chat = [
            user(quotes),
            {"role": "assistant", "content": quotes * (role == "assistant") or "Yes."},
            user("Why?"),
        ]
        report = llmlab.diagnose(template, request={"messages": chat})
        assert report.codes == codes
        assert all("messages[1]" in f.message for f in report.findings if f.code in codes)


def test_a_stop_list_that_lacks_the_formats_own_string(model):
    def codes(model, stop):
        return llmlab.diagnose(model, request={"messages": [user("a")], "stop": stop}).codes

    plain = model.with_template(
        "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}### assistant:\n"
    )
    assert "stop-list-replaced" in codes(plain, ["END"])
    assert "stop-list-replaced" not in codes(plain, ["END", "### user:"]) + codes(model, ["END"])


# A property's schema, a value that breaks it, and what llama-server does with that.
SCHEMAS = [
    ({"type": "string", "pattern": "[a-z]+"}, "1", "refuses"),
    ({"type": "string", "pattern": "^\\d{4}$"}, "x", "drops"),
    ({"type": "string", "pattern": "^[0-9]{4}$"}, "x", "enforces"),
    ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 2}, "abc", "ignores"),
    ({"type": "string", "format": "email"}, "x", "ignores"),
    ({"type": "string", "format": "date"}, "x", "enforces"),
    ({"type": "number", "minimum": 5}, 1, "ignores"),
    ({"type": "integer", "minimum": 5}, 1, "enforces"),
    ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 1], "ignores"),
    ({"type": "array", "items": {"type": "integer"}, "maxItems": 1}, [1, 1], "enforces"),
    ({"type": "str"}, 1, "refuses"),
    ({"$ref": "#/$defs/none"}, 1, "refuses"),
]


@pytest.mark.slow
def test_the_verdict_on_a_schema_is_llama_servers(tmp_path):
    def request(number):
        offered = tool("f", {})
        offered["function"]["parameters"]["properties"] = {"a": SCHEMAS[number][0]}
        return {"messages": [user("x" * 200 * number)], "tools": [offered]}

    calls = [json.dumps({"name": "f", "arguments": {"a": value}}) for _, value, _ in SCHEMAS]
    script = [(request(n), f"<tool_call>\n{call}\n</tool_call>") for n, call in enumerate(calls)]
    model = llmlab.reciter(TEMPLATE, script)
    with (
        peers.llama_server(model.file.save(tmp_path / "m.gguf"), "-np", 1) as url,
        Client(url) as client,
    ):
        for number, (schema, value, does) in enumerate(SCHEMAS):
            body = request(number) | {"temperature": 0, "max_tokens": 70}
            answer = client.post("/v1/chat/completions", json=body)
            if does == "refuses":
                assert answer.status_code >= 400, schema
            else:
                reply = reported_reply(answer.json()["choices"][0]["message"])
                is_kept = [call.arguments for call in reply.tool_calls] == [{"a": value}]
                assert is_kept == (does != "enforces"), schema
            findings = [
                f
                for f in llmlab.diagnose(model, request=body).findings
                if f.code == "schema-unsupported"
            ]
            assert len(findings) == (does != "enforces"), schema
            words = {"refuses": "refuses", "drops": "answers 200", "ignores": "does not enforce"}
            for finding in findings:
                assert words[does] in finding.message
                assert "tools[0].function.parameters.properties.a." in finding.message


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('root ::= a_b\na_b ::= "x"', "line 2.*underscore"),
        ('root ::= root "x" | "y"', "start with itself"),
        ("root ::= (", "line 1"),
    ],
)
def test_a_grammar_that_llama_cpp_refuses(model, grammar, words):
    [finding] = llmlab.diagnose(
        model, request={"messages": [user("a")], "grammar": grammar}
    ).findings[:1]
    assert (finding.code, bool(re.search(words, str(finding)))) == ("schema-unsupported", True)
