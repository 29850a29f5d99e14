"""A whole request: the prompt is the one that the engine builds, and what it ignores is named."""

import json
from copy import deepcopy
from datetime import datetime

import pytest

import llmlab
from llmlab import LLMLabError
from llmlab.errors import gathering_warnings
from tests import peers
from tests.conversations import user
from tests.doctor.patients import chatml, header
from tests.requests import REQUESTS, llama_server
from tests.server.talk import served

pytestmark = pytest.mark.filterwarnings("ignore::llmlab.LLMLabWarning")
EXACT = ("plain", "thinking off", "tool loop", "after the loop", "other names for reasoning")
THINKER = chatml("{% if add", "{{ m }}{% if enable_thinking is false %}OFF{% endif %}{% if add")


def text(model, body, engine="llama.cpp", **options):
    try:
        return model.request(body, engine, **options).text
    except LLMLabError:
        return None


def test_the_prompt_is_llama_servers_on_every_public_template(corpus, model, record_property):
    loaded, wrong = 0, []
    for path in sorted(corpus.glob("templates/*.jinja")):
        ours = model.with_template(path)
        with llama_server(model.file.path, path) as theirs:
            loaded += bool(theirs)
            for name in EXACT if theirs else ():
                body = REQUESTS[name]
                # Both twice, since the day or the second may turn between the two.
                if all(text(ours, body, parse_special=True) != theirs(body) for _ in range(2)):
                    wrong.append((path.stem, name))
    record_property("loaded", loaded)
    assert (wrong, loaded >= 40) == ([], True)


@pytest.mark.thorough
def test_the_prompt_is_transformers_on_every_public_template(corpus, smol, monkeypatch):
    transformers = peers.module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    clock = type("Clock", (), {"now": lambda: datetime(2024, 2, 29)})
    monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", clock)
    rendered = 0
    for path in sorted(corpus.glob("templates/*.jinja")):
        ours = smol.with_template(path)
        for name in EXACT:
            body = deepcopy(REQUESTS[name])
            options = {"tools": body.get("tools"), **body.get("chat_template_kwargs", {})}
            options |= {"chat_template": ours.template.source, "add_generation_prompt": True}
            try:
                theirs = tokenizer.apply_chat_template(body["messages"], tokenize=False, **options)
            except Exception:
                theirs = None
            got = text(ours, REQUESTS[name], "transformers", now=clock.now(), parse_special=True)
            assert got == theirs, (path.stem, name)
            rendered += theirs is not None
    assert rendered > 150


@pytest.mark.parametrize(
    "name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it", "LFM2.5-8B-A1B"]
)
def test_prefills_and_spellings_are_llama_servers(corpus, model, name):
    path = corpus / f"templates/{name}.jinja"
    bodies = [REQUESTS[each] for each in REQUESTS.keys() - {*EXACT}]
    bodies += [REQUESTS["plain"] | {"add_generation_prompt": False}]
    with llama_server(model.file.path, path) as theirs:
        assert [text(model.with_template(path), b) for b in bodies] == list(map(theirs, bodies))


@pytest.mark.parametrize("engine", ["llama.cpp", "transformers"])
def test_each_spelling_of_thinking_off(engine):
    model, body = header(THINKER), {"messages": [user("Hi")]}
    assert "OFF" in text(model, body | {"reasoning_effort": "none"}, engine)
    assert "OFF" in text(model, body | {"chat_template_kwargs": {"enable_thinking": False}}, engine)
    reply = {"role": "assistant", "content": "So"}
    continued = {"messages": [user("Hi"), reply], "continue_final_message": "content"}
    assert text(model, continued, engine).endswith("So")


@pytest.mark.parametrize(("name", "word"), [("parts", "joins"), ("prefill", "prefill")])
def test_what_may_differ_from_llama_server_is_named(model, name, word):
    [note] = model.request(REQUESTS[name]).notes
    assert (note.startswith("Not checked"), word in note) == (True, True)
    assert word in llmlab.diagnose(model, request=REQUESTS[name]).notes[-1]


def test_preserve_reasoning_sets_each_templates_own_variable():
    model = header("{{ messages[0].content }} {{ preserve_thinking }} {{ clear_thinking }}")
    body = {"messages": [user("Hi")], "chat_template_kwargs": {"preserve_reasoning": True}}
    assert (model.request(body).text, model.request(body).notes) == ("Hi True False", ())
    assert "ignores preserve_reasoning" in model.request(body, "transformers").notes[0]


def test_reasoning_under_another_name_is_lost_only_where_the_engine_loses_it():
    model = header(chatml("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}"))
    messages = [user("Hi"), {"role": "assistant", "content": "A", "thinking": "Hmm"}, user("So")]
    assert "Hmm" in model.prompt(messages).text
    assert "Hmm" in model.request({"messages": messages}, "transformers").text
    lost = model.request({"messages": messages})
    assert "Hmm" not in lost.text
    assert "drops messages[1].thinking. Send it as reasoning_content" in lost.notes[0]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"enable_thinking": False}, "Send enable_thinking in chat_template_kwargs"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "Send enable_thinking"),
        ({"reasoning_effort": "high"}, 'any reasoning_effort but "none"'),
        ({"extra_body": {}}, "at the top level"),
        ({"functions": []}, "Send them as tools"),
        ({"messages": [{"role": "usr", "content": "Hi"}]}, "Did you mean user?"),
        ({"messages": [user("Hi") | {"name": "Bob"}]}, "ignores messages[0].name"),
        ({"max_token": 5}, "Did you mean max_tokens?"),
    ],
)
def test_what_changes_nothing_is_named(fields, words):
    with pytest.warns(llmlab.LLMLabWarning):
        [note] = header(THINKER).request({"messages": [user("Hi")], **fields}).notes
    assert words in note


@pytest.mark.parametrize(
    ("body", "engine", "words"),
    [
        ([user("Hi")], "llama.cpp", "A request must be a dict"),
        ({"messages": [user("Hi")]}, "llamacpp", "Did you mean llama.cpp"),
        ({"messages": [user("Hi")], "tools": [{"name": "f"}]}, "llama.cpp", r"tools\[0\]"),
        ({"messages": [user("Hi")], "chat_template_kwargs": []}, "llama.cpp", "an object"),
    ],
)
def test_a_bad_request_is_refused(model, body, engine, words):
    with pytest.raises(LLMLabError, match=words):
        model.request(body, engine)


def test_every_door_takes_a_whole_body(model, command, tmp_path):
    (source := tmp_path / "t.jinja").write_text(THINKER)
    model = model.with_template(source)
    body = {"messages": [user("Hi")], "reasoning_effort": "none"}
    wanted = model.request(body)
    (path := tmp_path / "body.json").write_text(json.dumps(body))
    flags = ["-m", model.file.path, "--chat-template-file", source, "--messages", path]
    assert command("render", *flags)[1] == wanted.text
    assert model.forecast(body, body).reused == len(wanted.ids) - 1
    assert llmlab.explore(wanted).value.text == wanted.text
    with served(model) as (_, client):
        assert client.ask("/apply-template", **body)["prompt"] == wanted.text


def test_a_whole_body_in_place_of_messages_is_not_taken_in_silence(model):
    with pytest.warns(llmlab.LLMLabWarning, match="not chat_template_kwargs. Use model.request"):
        llmlab.Context(model).chat(REQUESTS["thinking off"], max_tokens=1)


def test_a_field_that_llama_cpp_takes_out_of_a_tool_is_named():
    tools = [{"type": "function", "function": {"name": "f", "input_schema": {"type": "object"}}}]
    prompt = header("{{ tools | tojson }}" + THINKER).request(
        {"messages": [user("Hi")], "tools": tools}
    )
    assert "drops input_schema from the tools" in prompt.notes[0]


def test_a_prefilled_thought_must_be_text(model):
    reply = {"role": "assistant", "content": "a", "reasoning_content": 5}
    with pytest.raises(LLMLabError, match="reasoning_content must be text"):
        model.request({"messages": [user("Hi"), reply]})


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["run", "-p", "a", "-n", 1, "--force"], "--force has no effect"),
        (["run", "-p", "a", "-n", 1, "--dry-base", 2], "dry_base"),
        (["doctor", "--parse-special"], "--parse-special has no effect"),
        (["doctor", "--ignore", "file-damaged"], "cannot be ignored"),
        (["doctor", "--saved-run", "r.json", "--chat-template", "alpaca"], "its own settings"),
        (["inspect", "--key", "general.name", "--tensors"], "no effect"),
        (["bench", "--override-kv", "general.name=str:a"], "into a copy"),
    ],
)
def test_a_flag_that_would_do_nothing_is_named_or_refused(command, tiny_path, words, said):
    assert said in command(*words, "-m", tiny_path)[2]


def test_a_role_counts_as_the_assistants_however_it_is_typed(model):
    def notes(role):
        with gathering_warnings():
            return model.request(
                {"messages": [{"role": "user", "content": "Hi"}, {"role": role, "content": "So"}]}
            ).notes

    assert "before a prefill" in notes("assistant")[-1] == notes(" Assistant")[-1]
