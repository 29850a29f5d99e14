import json
import re

import jsonschema
import pytest

import llmlab
from llmlab import Context, LLMLabError, LLMLabWarning, Run
from llmlab.errors import gathering_warnings
from tests import peers
from tests.agents import CALL, REQUEST, SCRIPT, TOOLS, calls_of, recited, reciting
from tests.conversations import user
from tests.parsing.writing import tool
from tests.server.talk import Client

SHORT = {"type": "string", "maxLength": 8}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"name": SHORT, "age": {"type": "integer", "minimum": 0, "maximum": 120}},
        "required": ["name", "age"],
    },
    {"type": "array", "items": {"enum": ["red", "grün", 7, None]}, "minItems": 1, "maxItems": 3},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    {
        "$defs": {
            "p": {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
        },
        "anyOf": [{"$ref": "#/$defs/p"}, {"type": "string", "format": "date"}],
    },
    {"type": "array", "prefixItems": [SHORT, {"const": True}], "items": False, "minItems": 2},
]


@pytest.mark.thorough
def test_200_hot_replies_fit_their_schemas(smol):
    context = Context(smol, 256, slots=8)
    prompts = [smol.prompt([user(f"Thing {number}?")]) for number in range(40)]
    hot = {"temperature": 1.5, "top_k": 0, "top_p": 1, "min_p": 0}
    for seed, schema in enumerate(SCHEMAS):
        runs = context.complete_many(prompts, json_schema=schema, seed=seed, **hot)
        assert {run.stop.kind for run in runs} == {"eos"}
        assert len({run.text for run in runs}) > 5
        for run in runs:
            jsonschema.validate(
                json.loads(run.text), schema, format_checker=jsonschema.FormatChecker()
            )


def test_the_trace_shows_what_the_grammar_forbade(model):
    run = Context(model).complete("a", grammar='root ::= "yes" | "no"', seed=0)
    trace, [stage, *_] = run.trace(0), run.steps[0].samplers
    allowed = {token.text for token in model.tokenizer.tokens(trace.stages[0].kept.tolist())}
    assert {"y", "n"} <= allowed <= {"y", "ye", "yes", "n", "no"}
    assert (stage.name, stage.count) == ("grammar", len(trace.stages[0].kept))
    assert stage.mass == pytest.approx(trace.start.probabilities[trace.stages[0].kept].sum(), 1e-4)
    assert run.steps[0].alternatives[0].removed_by == "grammar"


def test_a_branch_and_a_saved_run_keep_the_grammar(model, tmp_path):
    context = Context(model)
    run = context.complete("a", grammar='root ::= "yes" | "no"', seed=0)
    opened = Run.load(run.save(tmp_path / "run.json"), model)
    assert (opened, opened.trace(1).stages[0].name) == (run, "grammar")
    for word in ("yes", "no"):
        id = model.tokenizer.vocabulary.ids[word[0]]
        assert context.branch(opened, 0, id).result().text == word
    with pytest.raises(LLMLabError, match="grammar does not allow 'z'"):
        context.branch(run, 0, model.tokenizer.vocabulary.ids["z"])


GRAMMARS = [
    ('root ::= [0-9]+ [0-9] "!"', ["12!", "123!"], ["1!"]),
    ('root ::= "(" root ")" | "" # any depth', ["(())", ""], ["(()"]),
    (
        'root ::= a{2,3} b? "."\na ::= [^b-z.\\n]\nb ::= "\\x62" | "\\u00e9"',
        ["aaé.", "aAab."],
        ["ab.", "aaaa."],
    ),
    ('root ::= (\n  "a"\n  | "b"\n)+ "-" [\\]-] .', ["ab--東", "a-]x"], ["-]x"]),
    ('root ::= my-list\r\nmy-list ::= "x" ("," my-list)?\r\n', ["x,x,x"], ["x,"]),
]


@pytest.mark.slow
@pytest.mark.parametrize(("grammar", "fitting", "others"), GRAMMARS)
def test_a_grammar_allows_what_llama_cpp_allows(grammar, fitting, others, tmp_path):
    """Each text has its own place in one reciter. It comes out whole only if the grammar allows it."""
    texts = {"p" * (1 + 12 * number): text for number, text in enumerate(fitting + others)}
    model = llmlab.reciter("chatml", list(texts.items()))
    path, settings = model.file.save(tmp_path / "m.gguf"), {"grammar": grammar, "temperature": 0}
    with peers.llama_server(path, "-np", 1) as url, Client(url) as client:
        for prompt, text in texts.items():
            ours = Context(model).complete(prompt, max_tokens=10, **settings)
            theirs = client.ask(prompt=prompt, n_predict=10, **settings)
            verdicts = [ours.text == text, theirs["content"] == text]
            assert verdicts == [text in fitting] * 2, (text, ours.text, theirs["content"])


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"grammar": 'root ::= "a"\n\nb ::= "c'}, "line 3: expected"),
        ({"grammar": "root ::= a\na ::= b"}, "line 2: there is no rule b"),
        ({"grammar": 'start ::= "a"'}, "called root"),
        ({"grammar": "root ::= " + "(" * 99 + '"a"' + ")" * 99}, "64"),
        ({"grammar": "#" * (2**20 + 1)}, "1,048,577 bytes, and the limit is 1,048,576"),
        ({"json_schema": {"title": "x" * 2**20}}, "limit is 1,048,576"),
        ({"json_schema": nested(65)}, "nested 65 deep, and the limit is 64"),
        ({"json_schema": '{"type": '}, "not valid JSON"),
        (
            {"json_schema": {"properties": {"a": {"items": {"type": "text"}}}}},
            "json_schema.properties.a.items ",
        ),
        (
            {"json_schema": {"properties": {"a": {"uniqueItems": True}}}},
            "json_schema.properties.a .*uniqueItems",
        ),
        ({"json_schema": {"items": {"$ref": "#/$defs/none"}}}, re.escape("json_schema.items.$ref")),
        ({"json_schema": {}, "grammar": 'root ::= "a"'}, "Give only one"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos"),
        ({"tool_choice": "required"}, "no tools"),
        ({"reasoning_budget": -2}, "reasoning_budget"),
    ],
)
def test_what_cannot_be_used_is_refused_before_any_work(model, passes, settings, words):
    with pytest.raises(LLMLabError, match=words):
        Context(model).complete("a", **settings)
    assert not passes


def test_there_may_be_1024_tools():
    model = llmlab.reciter("chatml", [])
    with (
        pytest.warns(LLMLabWarning),
        pytest.raises(LLMLabError, match="1,025 tools, and the limit is 1,024"),
    ):
        Context(model).chat([user("a")], tools=[tool(f"t{n}", {}) for n in range(1025)])


def test_the_grammar_wakes_only_when_a_call_opens():
    script = 'Wait.<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}</tool_call>'
    free, held = (recited(script, tool_grammar=is_on) for is_on in (False, True))
    assert [problem.code for problem in free.reply.problems] == ["tool-call-malformed"]
    assert (calls_of(held.reply), held.reply.problems) == ([("get_weather", {"city": "Oslo"})], [])
    assert [step.samplers[0].name == "grammar" for step in held.steps[:7]] == [False] * 6 + [True]


def test_tool_choice_forces_one_tool_after_the_thought():
    request = REQUEST | {"tools": [*TOOLS, tool("wait", {})]}
    run = recited("<think>Hm.</think>No tool is needed.", request, tool_choice="wait")
    assert (run.reply.reasoning, calls_of(run.reply)) == ("Hm.", [("wait", {})])
    with pytest.raises(LLMLabError, match="Did you mean wait"):
        recited(SCRIPT, request, tool_choice="wiat")


def test_a_schema_leaves_the_thought_free():
    request = {"messages": [user("Count.")]}
    run = recited("<think>Not JSON.</think>[1, 2]", request, json_schema={"type": "array"})
    assert (run.reply.reasoning, run.reply.content) == ("Not JSON.", "[1, 2]")


@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (4, "Look"), (99, "Look it up.")])
def test_a_budget_closes_the_thought(budget, thought):
    run = recited(reasoning_budget=budget, max_tokens=len(thought) + 2)
    assert (run.text, run.reply.problems) == (f"<think>{thought}</think>", [])
    assert (run.steps[-1].samplers[0].name == "reasoning_budget") == (budget < 99)


def test_a_setting_with_no_effect_is_named(model):
    with pytest.warns(LLMLabWarning, match="reasoning_budget has no effect"):
        run = Context(model).chat([user("a")], reasoning_budget=3, max_tokens=1)
    assert "reasoning_budget" in run.notes[-1]


def test_a_reciter_refuses_two_replies_in_one_place():
    with pytest.raises(LLMLabError, match="by their length alone"):
        llmlab.reciter("chatml", [([user("a")], "One."), ([user("b")], "Two.")])
    assert recited(CALL % "Oslo").text == CALL % "Oslo"
    assert reciting().name == "reciter"


def public(corpus, name):
    return (corpus / f"templates/{name}.jinja").read_text()


@pytest.mark.parametrize("longest", [3, 64, 255, 1000, 2**31 - 1])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        (
            "Qwen3-Coder",
            "<tool_call>\n<function=f>\n<parameter=a>\nabc\n</parameter>\n</function>\n</tool_call>",
        ),
        ("google-gemma-4-31B-it", '<|tool_call>call:f{a:<|"|>abc<|"|>}<tool_call|>'),
    ],
)
def test_a_bare_string_may_have_any_longest_length(corpus, name, call, longest):
    offered = tool("f", {})
    offered["function"]["parameters"]["properties"] = {
        "a": {"type": "string", "maxLength": longest}
    }
    request = {"messages": [user("a")], "tools": [offered]}
    with gathering_warnings():
        run = recited(call, request, public(corpus, name), tool_choice="required")
    assert calls_of(run.reply) == [("f", {"a": "abc"})]
    assert ("maxLength over 255 is not enforced" in str(run.notes)) == (longest > 255)


def test_a_schema_holds_the_answer_in_gpt_osss_final_channel(corpus):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    script, request = thought + "<|channel|>final<|message|>[1]", {"messages": [user("a")]}
    run = recited(
        script, request, public(corpus, "openai-gpt-oss-120b"), json_schema={"type": "array"}
    )
    assert (run.reply.reasoning, run.reply.content) == ("Hm.", "[1]")


def test_a_call_can_be_forced_with_thinking_off(corpus):
    call = (
        "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>"
    )
    request = REQUEST | {"chat_template_kwargs": {"enable_thinking": False}}
    run = recited(call, request, public(corpus, "GLM-4.6"), tool_choice="required")
    assert calls_of(run.reply) == [("get_weather", {"city": "Oslo"})]


def test_a_long_chain_of_references_is_refused(model):
    rules = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(600)) + 'r600 ::= "a"'
    links = {f"r{n}": {"type": "array", "items": {"$ref": f"#/$defs/r{n + 1}"}} for n in range(600)}
    schema = {"$ref": "#/$defs/r0", "$defs": links | {"r600": {"type": "null"}}}
    for settings in ({"grammar": "root ::= r0\n" + rules}, {"json_schema": schema}):
        with pytest.raises(LLMLabError, match="512"):
            Context(model).complete("a", **settings)


def test_what_has_no_effect_is_named(model):
    with pytest.warns(LLMLabWarning, match="json_schema.requried is no keyword"):
        Context(model).complete(
            "a", json_schema={"type": "object", "requried": ["a"]}, max_tokens=1
        )
    with pytest.raises(LLMLabError, match="wrapper"):
        Context(model).complete("a", json_schema={"name": "a", "schema": {"type": "object"}})
    with pytest.warns(LLMLabWarning, match="request's tool_choice"):
        recited(request=REQUEST | {"tool_choice": "none"})
