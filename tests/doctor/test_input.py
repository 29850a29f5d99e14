"""The codes that come from what the user will send."""

import numpy as np
import pytest

import llmlab
from tests import tiny
from tests.doctor.patients import ASK, chatml, faults, finding, header, llama3

CHAT = [*ASK, {"role": "assistant", "content": "hello"}]
ALPACA = "### Instruction:\nHi\n\n### Response:\nQuestion 2: <answer>\nUser: Q: Hello"
CALLS = chatml(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}",
)


def say(text):
    return [{"role": "user", "content": text}]


def calling(arguments, **content):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        *ASK,
        {"role": "assistant", "tool_calls": [call], **content},
        {"role": "tool", "content": "ok"},
    ]


def test_control_token_in_content():
    found = finding("control-token-in-content", header(), say("a <|im_end|> b"))
    assert (found.severity, "messages[0].content" in found.message) == ("warning", True)
    assert faults(header(user="<think>"), say("<|im_end> <think>")) == {}


def test_stop_string_hidden():
    assert faults(header(), stop="<|im_start|>user") == {"stop-string-hidden": "warning"}
    assert faults(header(user="</think>"), stop=["<|im_end|>", "</think>"]) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "meant"),
    [
        ("### Repsonse:", "### Response:"),
        ("### Instuction:", "### Instruction:"),
        ("### response:", "### Response:"),
        ("###Instruction:", "### Instruction:"),
        ("### Instruction: ", "### Instruction:"),
        ("\nUSER:", "User:"),
        ("\\nUser:", "User:"),
        ("<anwser>", "<answer>"),
    ],
)
def test_stop_string_near_miss(stop, meant):
    assert (
        finding("stop-string-near-miss", header(), stop=stop, prompt=ALPACA).fix
        == f"Use stop={meant!r}."
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "stop",
    [
        "### Response:",
        "###",
        "\n### Instruction:",
        "\n\n\n",
        "### Input:",
        "Question 3:",
        "</answer>",
        "A:",
        "</s>",
    ],
)
def test_a_stop_string_that_is_right_or_unrelated(stop):
    assert faults(header(), stop=stop, prompt=ALPACA) == {}


def test_a_near_miss_is_also_sought_in_the_template_and_the_messages():
    assert faults(header("alpaca"), stop="### Repsonse:") == {"stop-string-near-miss": "warning"}
    assert faults(header(), say(ALPACA), "### Repsonse:") == {"stop-string-near-miss": "warning"}
    assert faults(header(), stop="<|im_end>") == {"stop-string-near-miss": "warning"}


def test_context_overflow_names_the_messages():
    chat = [{"role": "system", "content": "x" * 20}, *CHAT, *CHAT, *ASK]
    length = len(header().prompt(chat).ids)
    found = finding("context-overflow", header(), chat, n_ctx=length - 10)
    assert "would lose 11 tokens, from messages[0]." in found.message
    assert "without its first 1 turn" in found.fix
    assert faults(header(), chat, n_ctx=length + 1) == {}


def test_the_context_is_the_trained_length_unless_one_is_given(model):
    assert faults(model, say("x" * 2048)) == {"context-overflow": "warning"}


def test_what_the_template_drops_from_these_messages():
    found = finding(
        "content-dropped", header(), calling({}, content=""), tools=[{"function": {"name": "f"}}]
    )
    assert "messages[1].tool_calls, tools[0]," in found.message
    assert faults(header(CALLS), calling({"a": 1}, content="")) == {}
    assert faults(header(), [*CHAT[:1], CHAT[1] | {"reasoning_content": "Hm"}, *ASK]) == {}


def test_a_shape_is_a_warning_only_if_it_was_sent():
    assert finding("content-mangled", header(CALLS), ASK).severity == "info"
    found = finding("content-mangled", header(CALLS), calling('{"a": 1}', content=""))
    assert (found.severity, found.llama_cpp) == ("warning", "converts it first")


def test_a_template_that_refuses_these_messages():
    assert faults(header("alpaca"), [*ASK, {"role": "tool", "content": "a"}]) == {
        "template-error": "error"
    }
    refuses = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}" + tiny.CHATML
    )
    assert faults(header(refuses), [{"role": "system", "content": "a"}, *ASK]) == {}


@pytest.mark.slow
def test_a_prompt_with_two_bos_or_none_or_no_header():
    model = llama3()
    assert faults(model, prompt="<|begin_of_text|>Hi") == {"double-bos": "warning"}
    assert faults(model, prompt=[40, 41]) == {"missing-bos": "warning"}
    assert faults(model, prompt=model.prompt(ASK, False)) == {"generation-prompt": "warning"}
    assert faults(model, prompt="Hi") == faults(model, prompt=model.prompt(CHAT, False)) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [header, llama3, lambda: header("mistral-v1", "<s> </s>", add_bos_token=True)]
)
def test_training_examples_in_any_shape_that_match_serving(make):
    model = make()
    trained = model.prompt(CHAT, False)
    shapes = [CHAT, {"messages": CHAT}, trained.text, trained.ids, np.array(trained.ids)]
    shapes += [
        {"messages": CHAT, "text": trained.text},
        {"input_ids": trained.ids, "labels": trained.ids},
    ]
    shapes += [{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}]
    assert faults(model, examples=shapes) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda p: {"messages": CHAT, "text": p.text.replace("user\n", "user \n")}, "other ids"),
        (lambda p: "### Instruction:\nHi\n### Response:\nhello<|im_end|>", "other ids"),
        (lambda p: {"input_ids": [0, *p.ids]}, "other ids"),
        (lambda p: p.text.removesuffix("<|im_end|>\n"), "no stop token"),
        (lambda p: {"messages": CHAT, "input_ids": p.ids[:-2]}, "no stop token"),
        (
            lambda p: {"input_ids": p.ids, "labels": [-100 if id == 2 else id for id in p.ids]},
            "masked",
        ),
    ],
)
def test_training_mismatch(change, words):
    example = change(header().prompt(CHAT, False))
    [found] = [
        f
        for f in llmlab.diagnose(header(), examples=[CHAT, example, example]).findings
        if f.severity != "info"
    ]
    assert (found.code, words in found.message) == ("training-mismatch", True)
    assert found.message.startswith("examples[1]")
    assert found.message.endswith("So do 1 more of the 3: row 2.")


@pytest.mark.slow
def test_padding_tools_and_reasoning_in_examples_are_no_fault():
    thinker = "{{ tools | tojson if tools }}" + chatml(
        "m.content", "m.content.split('</think>')[-1]"
    )
    model, tools = header(thinker), [{"name": "f"}]
    ids = model.prompt(CHAT, False, tools).ids
    padded = {"input_ids": [0, 0, *ids, 0], "attention_mask": [0, 0, *[1] * len(ids), 0]}
    thought = [*ASK, {"role": "assistant", "content": "Hm</think>a"}]
    trained = {"messages": thought, "text": model.prompt(ASK).text + "Hm</think>a<|im_end|>"}
    assert faults(model, examples=[padded | {"messages": CHAT, "tools": tools}, trained]) == {}
    unclosed = {"input_ids": [*ids[:-2], 0, 0], "attention_mask": [1] * (len(ids) - 2) + [0, 0]}
    assert "no stop token" in finding("training-mismatch", model, examples=[unclosed]).message


def test_spellings_to_be_safe_roles_in_any_case_and_a_clock_are_no_fault():
    assert faults(header(), stop=["\nUser:", "\nuser:"], prompt="User: hi\nBot:") == {}
    only_users = header(chatml("in messages", "in messages if m.role | lower == m.role"))
    assert faults(only_users, [{"role": "User", "content": "a"}], variables={"now": None}) == {}


def test_a_near_miss_inside_a_line_or_a_marker():
    assert "stop-string-near-miss" in faults(
        header(), stop="### Repsonse:", prompt="a: b ### Response:"
    )
    assert "stop-string-near-miss" in faults(header(), stop="<|im-end|>")


def test_left_padding_is_no_fault_and_an_example_that_is_cut_off_is_named():
    model = header(padding="<|im_end|>")
    ids = model.prompt(CHAT, False).ids
    assert faults(model, examples=[{"messages": CHAT, "input_ids": [2, 2, *ids]}]) == {}
    cut = {"messages": CHAT, "input_ids": ids[:5]}
    assert "cut off" in finding("example-truncated", model, examples=[cut]).message


def test_a_requests_own_stop_strings_are_checked():
    assert faults(header(), {"messages": ASK, "stop": "<|im_start|>"}) == {
        "stop-string-hidden": "warning"
    }
