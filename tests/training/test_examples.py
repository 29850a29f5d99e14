"""Every shape of row, each kind of fault, and the record that the doctor keeps of them."""

import json

import numpy as np
import pandas as pd
import pytest

import llmlab
from llmlab import LLMLabError
from llmlab.views.static import static_html
from tests import peers, tiny
from tests.doctor.patients import ASK, chatml, faults, finding, header, llama3


def says(content, role="assistant", **more):
    return {"role": role, "content": content, **more}


CHAT = [*ASK, says("hello")]
MODEL = header()
ASKED, WHOLE = MODEL.prompt(ASK), MODEL.prompt(CHAT, False)
MARKED = chatml(
    "{{ m.content }}<|im_end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration "
    "%}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '' }}",
)
THINKER = chatml("m.content", "m.content.split('</think>')[-1]")


def data(examples, model=MODEL, **options):
    return llmlab.diagnose(model, examples=examples, **options).examples


def labelled(ids, places):
    return {"input_ids": ids, "labels": [id if n in places else -100 for n, id in enumerate(ids)]}


def learnt(row):
    return "".join(token.text for token, counts in zip(row.tokens, row.mask, strict=True) if counts)


def test_every_shape_gives_the_same_ids():
    shapes = [
        CHAT, {"Messages": [says("Hi", "User"), says("hello", "ASSISTANT")]}, WHOLE.text, np.array(WHOLE.ids),
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "hello"}]},
        {"instruction": "Hi", "input": "", "output": "hello"}, {"messages": json.dumps(CHAT), "text": ""},
        {"prompt": ASK, "completion": CHAT[1:]}, {"prompt": ASKED.text, "completion": "hello<|im_end|>\n"},
        {"prompt": ASK, "chosen": CHAT[1:], "rejected": [says("no")]}, {"messages": repr(CHAT)},
        {"prompt": "Hi", "chosen": CHAT, "rejected": [*ASK, says("no")]},
        {"prompt": "Hi", "chosen": CHAT[1:], "rejected": [says("no")]},
        {"input": "Hi", "chosen": "hello", "rejected": "no"},
        {"instruction": "Hi", "context": "", "response": "hello", "chosen": "", "rejected": "", "prompt": ""},
        {"messages": CHAT, "chat_template_kwargs": '{"a": 1}', "source": "web"},
        {"question": "Hi", "chosen": "hello", "rejected": "no"},
        {"conversations": ASK, "chosen": {"from": "gpt", "value": "hello"}, "rejected": says("no")},
        {"input_ids": [*WHOLE.ids, 0], "attention_mask": [1] * len(WHOLE.ids) + [0]},
    ]  # fmt: skip
    rows = data(shapes)
    assert [[token.id for token in row.tokens] for row in rows] == [WHOLE.ids] * len(shapes)
    assert [f.code for f in rows.findings if f.severity != "info"] == []
    assert rows.summary.endswith("not read: source.")
    assert learnt(rows[-3]) == "hello<|im_end|>\n"
    assert (learnt(rows[9]), learnt(rows[9].rejected)) == ("hello<|im_end|>\n", "no<|im_end|>\n")


@pytest.mark.parametrize(
    ("row", "code", "words"),
    [
        ({"foo": 1}, "example-invalid", "It has foo"),
        (None, "example-invalid", "not a training example"),
        (ASK, "example-invalid", "no reply"),
        ([*ASK, says("a", "bot")], "example-invalid", "'bot'"),
        ([*ASK, says(" ")], "example-invalid", "empty reply"),
        ({"instruction": "Hi", "output": ""}, "example-invalid", "empty reply"),
        ({"prompt": ASKED.text, "completion": "<|im_end|>"}, "example-invalid", "empty reply"),
        ({"input_ids": [10**9]}, "example-invalid", "not an id"),
        ({"input_ids": [1, 2], "labels": [1]}, "example-invalid", "1 labels"),
        ({"text": "\ud800"}, "example-invalid", "surrogate"),
        ({"prompt": ASK, "chosen": "a", "rejected": "a"}, "example-invalid", "same reply"),
        ([*ASK, says("a<|im_end|>")], "control-token-in-content", "messages[1] spells <|im_end|>"),
        ([*ASK, says("a", reasoning_content="Hm")], "reasoning-dropped", "its last reply"),
        ([*ASK, says("a", thinking="Hm"), *CHAT], "reasoning-dropped", "an earlier reply"),
        ({"input_ids": WHOLE.ids, "labels": [*WHOLE.ids[1:], 2]}, "mask-mismatch", "not its ids"),
        ({"prompt": ASKED.text + "Oh ", "completion": "well<|im_end|>"}, "mask-mismatch", "joins"),
        (
            ASKED.text + "a\n" + ASKED.text.partition("<|im_start|>assistant")[0],
            "training-mismatch",
            "no stop",
        ),
        (
            {"prompt": ASKED.text, "completion": "a<|im_end|>b"},
            "control-token-in-content",
            "goes on",
        ),
        (ASKED.text + "<|im_end|>\n", "example-invalid", "empty reply"),
        ({"prompt": CHAT, "completion": []}, "example-invalid", "no messages"),
        ([*ASK, says("a", "assistent"), *CHAT], "example-invalid", "'assistent'"),
        ([*ASK, says("<think>Hm, so")], "example-invalid", "never closes"),
        (
            {"chosen": CHAT, "rejected": [says("Yo", "user"), says("a")]},
            "example-invalid",
            "different prompts",
        ),
        ([*ASK, says("", tool_calls=[{"function": {"name": "sum"}}])], "content-dropped", "calls"),
        ([*ASK, {"from": "function_call", "value": '{"name": "sum"}'}], "content-dropped", "calls"),
        ({"messages": CHAT, "tools": [{"name": "sum"}]}, "content-dropped", "the tool"),
        (labelled(WHOLE.ids, [len(WHOLE.ids) - 2]), "mask-mismatch", "last reply masked"),
        (
            labelled(WHOLE.ids * 2, set(range(2 * len(WHOLE.ids))) - {len(WHOLE.ids) - 2}),
            "training-mismatch",
            "stop token masked",
        ),
        (
            labelled([*WHOLE.ids, 0], range(99)) | {"attention_mask": [1] * len(WHOLE.ids) + [0]},
            "mask-mismatch",
            "padding",
        ),
        ({"input_ids": WHOLE.ids[:7]}, "example-truncated", "before its reply"),
        ({"messages": CHAT, "input_ids": ASKED.ids}, "example-truncated", "before its reply"),
    ],
)
def test_one_bad_row_has_one_finding_and_the_rest_are_read(row, code, words):
    rows = data([CHAT, row, CHAT, row])
    [found] = [each for each in rows.findings if each.severity != "info"]
    assert (found.code, list(found.rows), len(rows)) == (code, [1, 3], 4)
    assert words in str(found)
    assert ([each.code for each in rows[3].findings], rows[2].findings) == ([code], ())


def test_what_the_template_refuses_drops_or_throws_away():
    refuses = header(
        chatml("{{ m.role }}", "{{ raise_exception('No tools') if m.role == 'tool' else m.role }}")
    )
    found = finding("example-invalid", refuses, examples=[CHAT, [says("a", "tool"), *CHAT]])
    assert (list(found.rows), "No tools" in str(found)) == ([1], True)
    drops = header(chatml("in messages", "in messages if m.role != 'system'"))
    assert faults(drops, examples=[[says("remember", "system"), *CHAT]]) == {
        "content-dropped": "warning",
        "training-mismatch": "warning",  # llama.cpp moves it into the first message
    }
    thinks = [[*ASK, says("<think>Hm</think>a")]]
    assert (faults(header(THINKER), examples=thinks), faults(MODEL, examples=thinks)) == (
        {"reasoning-dropped": "warning"},
        {},
    )


def test_a_template_that_leaves_bos_to_the_tokenizer_trains_without_it():
    model = llama3(llama3().template.source.replace("bos_token", "''"))
    assert "serving has <|begin_of_text|>" in str(
        finding("training-mismatch", model, examples=[CHAT])
    )


@pytest.mark.parametrize(
    "row", [CHAT, WHOLE.text, {"prompt": ASKED.text, "completion": "hello<|im_end|>"}]
)
def test_each_length_loses_what_it_should(row):
    reply = len(ASKED.ids)
    for n_ctx, words in ((reply, "before its reply"), (reply + 1, "before its stop token")):
        assert words in finding("example-truncated", MODEL, examples=[row], n_ctx=n_ctx).message
        cut = {"input_ids": WHOLE.ids[:n_ctx]}
        assert faults(MODEL, examples=[cut], n_ctx=n_ctx) == {"example-truncated": "warning"}
    assert faults(MODEL, examples=[row], n_ctx=reply + 2) == {}  # it loses only the newline


def test_a_reply_marker_is_sought_by_its_ids():
    model = header(
        "{% for m in messages %}{{ '### Answer: ' if m.role == 'assistant' }}{{ m.content "
        "}}{{ eos_token }}{% endfor %}{{ '### Answer:' if add_generation_prompt }}"
    )
    chat = [*ASK, says("well"), *ASK, says("why")]
    assert (
        "reply_marker='### Answer:'"
        in finding("mask-mismatch", model, examples=[chat], reply_marker="### Answer: ").fix
    )
    assert (
        "does not have"
        in finding("mask-mismatch", model, examples=[chat], reply_marker="Bot:").message
    )
    assert (
        learnt(data([chat], model, reply_marker="### Answer:")[0])
        == " well<|im_end|> why<|im_end|>"
    )


def test_the_generation_tag_missing_there_or_too_short():
    assert faults(MODEL, examples=[CHAT], assistant_only_loss=True) == {"mask-mismatch": "warning"}
    assert finding("mask-mismatch", MODEL, examples=[CHAT]).severity == "info"
    assert finding("mask-mismatch", MODEL, examples=[CHAT], assistant_only_loss=False) is None
    assert (
        finding("mask-mismatch", header(MARKED), examples=[CHAT], assistant_only_loss=True) is None
    )
    assert learnt(data([CHAT], header(MARKED))[0]) == "hello<|im_end|>"
    assert learnt(data([CHAT], header(MARKED), assistant_only_loss=False)[0]) == WHOLE.text
    short = header(MARKED.replace("<|im_end|>{% endgeneration %}", "{% endgeneration %}<|im_end|>"))
    assert "outside" in finding("mask-mismatch", short, examples=[CHAT]).message


def test_all_of_a_long_stream_is_read_and_its_bad_rows_are_kept():
    rows = data(ASK if n % 500 == 499 else WHOLE.text for n in range(1000))
    assert (len(rows), list(rows.findings[0].rows)) == (1000, [499, 999])
    assert rows[999].findings[0].code == "example-invalid"
    with pytest.raises(LLMLabError, match="only once"):
        rows[700]
    assert faults(MODEL, examples=[]) == {"example-invalid": "warning"}


@pytest.mark.slow
def test_a_hugging_face_data_set_and_its_parquet_file(tmp_path):
    rows = [{"messages": [*ASK, says(text)]} for text in ("hello", "", "well")]
    pd.DataFrame(rows).to_parquet(path := tmp_path / "a.parquet")
    dataset = peers.module("datasets").Dataset.from_list(rows)
    for source in (path, dataset, dataset.to_iterable_dataset(), pd.read_parquet(path)):
        found = data(source, assistant_only_loss=False)
        assert ([list(f.rows) for f in found.findings], learnt(found[0])) == ([[1]], WHOLE.text)


def test_the_command_lists_every_row_and_writes_the_template(command, tiny_path, tmp_path):
    lines = [json.dumps({"messages": CHAT}), "", "{oops"] * 9
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    flags = ("doctor", tiny_path, "--examples", path, "--assistant-only-loss")
    code, out, _ = command(*flags, "--strict", "--fix-template", tmp_path / "t.jinja")
    assert (code, "examples[1] (line 3) cannot be read. So do 8 more of the 18" in out) == (1, True)
    found = json.loads(command(*flags, "--json", "--chat-template-file", tmp_path / "t.jinja")[1])
    assert [(f["code"], f["lines"]) for f in found["findings"] if f["severity"] != "info"] == [
        ("example-invalid", [*range(3, 28, 3)])
    ]
    assert "also the input" in command(*flags, "--fix-template", path, "--force")[2]


def test_the_widget_filters_and_shows_the_loss(model):
    rows = data([CHAT, [*ASK, says("<script>" * 9)], CHAT], model, n_ctx=40)
    widget = llmlab.explore(rows)
    assert (widget.value.index, "cut off" in widget.on_show(), "<script>" in widget.on_show()) == (
        1,
        True,
        False,
    )
    widget.filter.value, widget.with_losses.value = 0, True
    logits = model.logits(ids := [token.id for token in widget.value.tokens])
    wanted = np.log(np.exp(logits).sum(-1))[:-1] - logits[range(len(ids) - 1), ids[1:]]
    assert np.allclose(widget.value.losses()[1:], wanted, atol=1e-4)
    assert f"its mean is {wanted.mean():.2f}" in widget.on_show()
    assert ("1 row will be cut" in static_html(rows), np.isnan(rows[1].losses()[40:]).all()) == (
        True,
        True,
    )


@pytest.mark.parametrize("row", ["zero", "twins"])
def test_untrained_rows_in_an_untied_model(tmp_path, model, row):
    metadata, arrays = tiny.llama()
    arrays["output.weight"][2] = 0 if row == "zero" else arrays["output.weight"][0]
    untrained = llmlab.load(tiny.write(tmp_path / "a.gguf", metadata, arrays), kernels="numpy")
    assert "<|im_end|>" in finding("untrained-token", untrained, generate=True).message
    assert (
        finding("untrained-token", untrained)
        is finding("untrained-token", model, generate=True)
        is None
    )


def test_a_loss_that_misses_the_replies_or_a_switch_that_does_nothing():
    wrong = {"examples": [CHAT * 2], "reply_marker": "<|im_start|>user\n"}
    assert "last reply masked" in finding("mask-mismatch", MODEL, **wrong).message
    for row in (WHOLE.text, {"prompt": ASK, "completion": CHAT[1:]}):
        found = faults(MODEL, examples=[row], assistant_only_loss=True)
        assert found == {"mask-mismatch": "warning"}


def test_arguments_as_text_get_their_own_cure():
    calls = (
        "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson "
        "}}{% endfor %}"
    )
    model = header(chatml("{{ m.content }}", "{{ m.content }}" + calls))
    call = {"type": "function", "function": {"name": "sum", "arguments": '{"a": 1}'}}
    chat = [*ASK, says("", tool_calls=[call]), says("1", "tool"), says("It is 1")]
    assert "json.loads" in finding("training-mismatch", model, examples=[chat]).fix


def test_a_thought_is_compared_with_serving_that_has_thinking_on():
    opens = (
        "{{ '<|im_start|>assistant\\n<think>' ~ ('' if enable_thinking else '</think>') if "
        "add_generation_prompt }}"
    )
    model = header(chatml("add_generation_prompt", "false") + opens)
    chat = [*ASK, says("<think>\nHm</think>a")]
    assert "training-mismatch" not in faults(model, examples=[chat])


def test_a_series_and_a_collators_batch_are_rows():
    rows = data(pd.Series([CHAT, [*ASK, says("")]], index=[9, 0]))
    assert [len(row.findings) for row in (rows[0], rows[1])] == [0, 1]
    assert list(data({"input_ids": np.array([WHOLE.ids] * 3)}).lengths) == [len(WHOLE.ids)] * 3


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.jsonl", (json.dumps([{"name": "x", **m} for m in CHAT]) + "\n[]\n") * 2, 4),
        ("a.json", json.dumps([{"role": "pirate", "instruction": "a", "output": "b"}] * 3), 3),
        ("a.csv", 'text\none\n"It has:\nname, input, output\nand so on"\ntwo\n', 3),
    ],
)
def test_no_row_is_merged_or_lost(tmp_path, name, text, rows):
    (tmp_path / name).write_text(text)
    assert len(data(tmp_path / name)) == rows
