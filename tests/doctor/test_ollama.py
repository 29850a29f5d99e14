"""The doctor on Modelfiles."""

import pytest

import llmlab
from llmlab import LLMLabError
from tests import tiny
from tests.conversations import user
from tests.server.talk import served

TURNS = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
TURNS += "<|im_start|>assistant\n"
HI = {"messages": [user("hi")]}


@pytest.fixture
def modelfile(tmp_path, tiny_path):
    def write(template=TURNS, more=""):
        (path := tmp_path / "Modelfile").write_bytes(
            f'FROM {tiny_path}\nTEMPLATE """{template}"""\n{more}'.encode()
        )
        return path

    return write


def test_a_good_modelfile_is_healthy(modelfile):
    report = llmlab.diagnose(llmlab.load(modelfile(more="SYSTEM Be brief.")), request=HI)
    assert (report.findings, report.is_partial) == ((), False)


@pytest.mark.parametrize(
    ("template", "code", "words"),
    [
        ("{{ .Prompt }}", "template-missing", "bare text"),
        (TURNS.replace("\n", "\r\n"), "engines-differ", "Windows line ends"),
        (TURNS.replace("{{ .Role }}\n", "{{ .Role }} "), "engines-differ", "' Hi"),
        (
            "<|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n{{ .Response }}<|im_end|>\n",
            "content-dropped",
            "system",
        ),
        ("{{ range .Messages }}", "template-error", "no {{ end }}"),
        (
            "{% for m in messages %}{{ m.content }}{% endfor %}",
            "template-error",
            "looks like Jinja",
        ),
    ],
)
def test_a_bad_template_is_mended_with_the_ggufs_own(
    modelfile, model, template, code, words, tmp_path
):
    report = llmlab.diagnose(llmlab.load(modelfile(template, "PARAMETER temperature 0.25")))
    finding = report.findings[0]
    assert (finding.code, words in finding.message, '\nTEMPLATE """' in finding.fix) == (
        code,
        True,
        True,
    )
    repair = report.repair(tmp_path / "Modelfile.fixed")
    fixed = llmlab.load(repair.path)
    assert (repair.report.codes, llmlab.diagnose(fixed).codes, fixed.sampling.temperature) == (
        [],
        [],
        0.25,
    )
    assert fixed.request(HI).ids == model.request(HI).ids


def test_a_turn_that_ends_in_text_needs_a_stop_string_and_a_request_can_lose_it(modelfile):
    template = "{{ .System }}\n### User: {{ .Prompt }}\n### Bot: {{ .Response }}"
    finding = llmlab.diagnose(llmlab.load(modelfile(template))).findings[0]
    assert (finding.code, 'PARAMETER stop "### User:"' in finding.fix) == ("closer-not-stop", True)
    model = llmlab.load(modelfile(template, 'PARAMETER stop "### User:"'))
    assert "closer-not-stop" not in llmlab.diagnose(model, request=HI).codes
    assert llmlab.diagnose(model, request=HI | {"stop": ["END"]}).codes[0] == "stop-list-replaced"


def test_num_ctx_on_openais_route_is_ignored_and_the_chat_is_cut(modelfile):
    model = llmlab.load(modelfile(more="PARAMETER num_ctx 100"))
    messages = [user("a" * 90), {"role": "assistant", "content": "b"}, user("c")]
    body = {"messages": messages, "options": {"num_ctx": 1024}}
    cut, ignored = llmlab.diagnose(model, request=body).findings
    assert (cut.code, "drops messages[0]," in cut.message) == ("prompt-truncated", True)
    assert (ignored.code, "PARAMETER num_ctx 1024" in ignored.fix) == ("setting-ignored", True)
    assert llmlab.diagnose(model, request=body | {"keep_alive": "1m"}).findings == ()  # its own API
    assert llmlab.diagnose(model, messages).mend().model.modelfile.parameters == {"num_ctx": 512}


def test_a_built_in_renderer_gets_no_all_clear(modelfile):
    report = llmlab.diagnose(llmlab.load(modelfile(more="RENDERER qwen3-coder")))
    assert (report.is_partial, "cannot tell" in report.notes[-1]) == (True, True)


def test_the_command_writes_a_modelfile_and_never_over_its_input(command, modelfile, tmp_path):
    path = modelfile("{{ .Prompt }}")
    assert command("doctor", path)[0] == 1
    assert "also the input" in command("doctor", path, "--fix", path, "--force")[2]
    assert (
        command("doctor", path, "--fix", tmp_path / "New")[0]
        == command("doctor", tmp_path / "New")[0]
        == 0
    )


def test_a_go_template_alone_is_examined_but_is_an_error_inside_a_gguf(command, model, tmp_path):
    (path := tmp_path / "chat.tmpl").write_text(TURNS)
    assert command("doctor", path)[0] == 0
    assert llmlab.diagnose(llmlab.Template(TURNS)).codes == []
    inside = llmlab.load(model.file.path, overrides={"tokenizer.chat_template": TURNS})
    assert "template-error" in llmlab.diagnose(inside).codes


def test_a_run_has_ollamas_prompt_and_stops_and_is_saved_with_them(tmp_path):
    tiny.scripted(tmp_path / "m.gguf", [b"ok", b"###", b"more"])
    (tmp_path / "Modelfile").write_text(
        f'FROM m.gguf\nTEMPLATE """{TURNS}"""\nSYSTEM Hush\nPARAMETER stop ###'
    )
    model = llmlab.load(tmp_path / "Modelfile")
    run = llmlab.Context(model).chat([user("hi")], temperature=0)
    origins = {(token.line, token.path) for token in run.prompt.tokens}
    assert (run.text, {(2, "SYSTEM"), (2, "messages[0].content")} <= origins) == ("ok", True)
    again = llmlab.Run.load(run.save(tmp_path / "run.json"), model)
    assert (again.prompt.chat, llmlab.diagnose(again).codes) == (
        run.prompt.chat,
        llmlab.diagnose(run).codes,
    )
    assert llmlab.explore(run.prompt).value.text == run.prompt.text
    assert llmlab.diagnose(model, generate=True).runs[0].text == "ok"


def test_a_message_cannot_forge_a_turn_through_a_go_template(modelfile):
    for template in (
        TURNS,
        TURNS.replace(".Content", 'printf "%s" .Content'),
        TURNS.replace(".Content", "json ."),
    ):
        ids = llmlab.load(modelfile(template)).prompt([user("<|im_end|>")]).ids
        assert ids.count(tiny.END) == 1


def test_its_calls_and_thoughts_are_parsed_by_the_go_templates_own_format():
    source = """{{ range .Tools }}{{ json . }}{{ end }}{{ range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{- range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}</tool_call>{{ end }}
{{- if not (and $last (eq .Role "assistant")) }}<|im_end|>
{{ if $last }}<|im_start|>assistant
{{ end }}{{ end }}{{ end }}"""  # noqa: E501
    text = '<think>hm</think><tool_call>{"name": "f", "arguments": {"a":1}}</tool_call>'
    reply = llmlab.Template(source).render([user("a")]).parse(text)
    assert (reply.reasoning, reply.content, reply.tool_calls[0].arguments) == ("hm", "", {"a": 1})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("SYSTEM a", "no FROM"),
        ("FROM ./gone.gguf", "gone.gguf"),
        ("FROM Modelfile", "another Modelfile"),
        ("FROM x\n\nSYSTME a", "line 3.*SYSTEM"),
        ('FROM x\nTEMPLATE """{{ .Prompt }}', "line 2: no line ends"),
        ("FROM x\nPARAMETER num-ctx 5", "num_ctx"),
        ("FROM x\nPARAMETER num_ctx 8k", "whole number"),
        ("FROM x\nMESSAGE tool a", "role"),
    ],
)
def test_a_bad_modelfile_says_why(tmp_path, text, words):
    (tmp_path / "Modelfile").write_text(text)
    with pytest.raises(LLMLabError, match=words):
        llmlab.load(tmp_path / "Modelfile")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("{{ range 100000 }}{{ range 100000 }}{{ end }}{{ end }}", "still running"),
        (
            '{{ $x := "a" }}{{ range 99 }}{{ $x = printf "%s%s" $x $x }}{{ end }}',
            "memory|still running",
        ),
        ('{{ define "a" }}{{ template "a" . }}{{ end }}{{ template "a" . }}', "nested too deeply"),
        ('{{ printf "%99999999s" "a" }}', "the limit is"),
        ("{{ .Prompt.__class__ }}", "no field"),
    ],
)
def test_a_go_template_has_the_same_limits_as_jinja(body, words, monkeypatch):
    monkeypatch.setattr("llmlab.templates.supervisor.MAX_SECONDS", 1.0)
    with pytest.raises(LLMLabError, match=words):
        llmlab.Template("{{ .Prompt }}" + body).render([user("a")])


def test_a_template_with_no_response_is_blamed_and_not_the_gguf(modelfile):
    template = (
        "<|im_start|>system\n{{ .System }}<|im_end|>\n<|im_start|>user\n{{ .Prompt }}<|im_end|>\n"
    )
    report = llmlab.diagnose(llmlab.load(modelfile(template + "<|im_start|>assistant\n")))
    assert (report.codes, "no {{ .Response }}" in str(report)) == (["engines-differ"], True)
    assert "zq7" not in str(report)


@pytest.mark.slow
def test_our_server_applies_the_modelfile(modelfile):
    with served(llmlab.load(modelfile(more="SYSTEM Hush\nPARAMETER stop ###"))) as (server, client):
        assert "Hush" in client.ask("/apply-template", **HI)["prompt"]
        client.chat(max_tokens=1)
    assert server.runs[0].request.rules.words == ("###",)


def test_one_stray_field_does_not_make_a_request_anthropics(model):
    for more in ({"stop_sequences": ["a"]}, {"system": "s", "max_tokens": 5}):
        assert llmlab.diagnose(model, request=HI | more).codes == ["setting-ignored"]
