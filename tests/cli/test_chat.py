import io
import json

import pytest

import llmlab
from llmlab.engine.sequence import Sequence
from tests import tiny
from tests.agents import TEMPLATE
from tests.conversations import CHAT, user


@pytest.fixture
def chat(command, tmp_path, monkeypatch):
    path = tiny.scripted(tmp_path / "m.gguf", [b"A", b"B"]).file.path

    def run(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
        return command("chat", "-m", path, *flags)

    return run


@pytest.mark.slow
def test_each_line_is_answered_and_only_what_is_new_is_evaluated(chat, model, passes):
    assert chat(b"\xef\xbb\xbfone\r\n\r\ntwo\\\nlines\n/exit\nnever\n", "-sys", "Hi") == (
        0,
        "AB\nAB\n",
        "",
    )
    assert [model.tokenizer.decode(ids, special=True) for ids in passes[::3]] == [
        "<|im_start|>system\nHi<|im_end|>\n<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n",
        "<|im_end|>\n<|im_start|>user\ntwo\nlines<|im_end|>\n<|im_start|>assistant\n",
    ]


def test_flags_choose_the_template_and_the_stop_strings(chat, model, passes):
    assert chat(b"", "-p", "hello", "--chat-template", "vicuna", "-r", "B", "--temp", 0)[1] == "A\n"
    assert model.tokenizer.decode(passes[0]) == "USER: hello ASSISTANT:"


def test_when_the_context_fills_old_turns_go_and_the_user_is_told(chat):
    code, out, err = chat(b"one\ntwo\nthree\nfour\n", "-sys", "Hi", "-c", 90)
    assert (code, out) == (0, "AB\n" * 4)
    assert "so 1 old turn had to go" in err


def test_ctrl_c_ends_the_reply_and_not_the_chat(chat, monkeypatch):
    sample, calls = Sequence.sample, iter(range(99))

    def interrupted(*args):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return sample(*args)

    monkeypatch.setattr(Sequence, "sample", interrupted)
    assert chat(b"one\ntwo\n") == (0, "A\nAB\n", "[Cancelled after 1 token.]\n")


@pytest.mark.parametrize(
    ("typed", "flags", "words"),
    [
        (b"caf\xe9\n", [], "not UTF-8"),
        (b"a\n", ["--chat-template", "lama3"], "Did you mean llama3"),
        (b"a\n", ["--chat-template", "{% if %}"], "syntax error on line 1"),
        (b"a\n", ["--chat-template-kwargs", "[1]"], "JSON object"),
    ],
)
def test_errors(chat, typed, flags, words):
    code, _, err = chat(typed, *flags)
    assert code == 1
    assert words in err


@pytest.mark.slow
def test_render_prints_the_text_the_tokens_or_a_report(command, model, tmp_path):
    (tmp_path / "m.json").write_text(json.dumps({"messages": CHAT}))
    flags = ["render", model.file.path, "--messages", tmp_path / "m.json"]
    assert command(*flags)[1] == model.prompt(CHAT).text
    assert command(*flags, "--ids")[1] == f"{model.prompt(CHAT).ids}\n"
    assert "messages[2].content, printed on line" in command(*flags, "--tokens")[1]
    report = json.loads(command(*flags, "--json", "--chat-template", "alpaca")[1])
    assert (report["family"], report["stop_strings"]) == ("alpaca", ["### Instruction:"])
    assert "It stays text" in command("render", model.file.path, "-p", "<|im_end|>")[2]


@pytest.mark.filterwarnings("default::llmlab.LLMLabWarning")
def test_it_says_when_llama_cpp_would_have_gone_on(chat, tmp_path):
    tiny.scripted(tmp_path / "m.gguf", [b"A", b"\nuser:"])
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    flags = ["-p", "hi", "--chat-template", template + "{{ 'assistant:' * add_generation_prompt }}"]
    _, out, err = chat(b"", *flags)
    assert (out.strip(), "llama.cpp would go on" in err) == ("A", True)
    assert chat(b"", *flags, "-r", r"\nuser:") == (0, "A\n", "")


def test_a_thought_is_shown_apart_and_goes_back_as_reasoning(command, tmp_path, monkeypatch):
    first = [user("a")]
    second = [*first, {"role": "assistant", "content": "Hi", "reasoning_content": "Hm."}, user("b")]
    model = llmlab.reciter(TEMPLATE, [(first, "<think>Hm.</think>Hi"), (second, "Bye")])
    path = model.file.save(tmp_path / "m.gguf")
    for flags, wanted in [
        ([], ("Hi\nBye\n", "[Thinking]\nHm.\n[End of thinking]\n")),
        (["--reasoning-format", "none"], ("<think>Hm.</think>Hi\nBye\n", "")),
    ]:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a\nb\n")))
        assert command("chat", "-m", path, *flags) == (0, *wanted)


def test_a_grammar_or_a_schema_comes_from_a_flag_or_a_file(command, tiny_path, tmp_path):
    (tmp_path / "g.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= a\r\na ::= "7"\r\n')
    (tmp_path / "s.json").write_bytes(b'\xef\xbb\xbf{"const": 7}')
    for flags in (
        ["--grammar", 'root ::= "7"'],
        ["--grammar-file", tmp_path / "g.gbnf"],
        ["-j", '{"const": 7}'],
        ["-jf", tmp_path / "s.json"],
    ):
        assert command("run", "-m", tiny_path, "-p", "a", *flags)[1].strip() == "7"
