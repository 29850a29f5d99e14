"""Prompts beside those of real Ollama."""

# ruff: noqa: E501

import re

import pytest

import llmlab
from llmlab import LLMLabError
from llmlab.errors import gathering_warnings
from tests import ollama, tiny
from tests.conversations import user

pytestmark = pytest.mark.slow

TEMPLATES = {
    "older": "{{ if .System }}S:{{ .System }}\n{{ end }}U:{{ .Prompt }}\nA:{{ .Response }}<|im_end|>\n",
    "appended": "[{{ .System }}|{{ .Prompt }}]",
    "nested": "{{ with .Prompt }}<{{ . }}>{{ end }}{{ if .Prompt }}A:{{ .Response }};{{ end }}!{{ .Tools }}",
    "chatml": """{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 -}}
<|im_start|>{{ .Role }}
{{ .Content }}{{ if not (and $last (eq .Role "assistant")) }}<|im_end|>
{{ end }}
{{- if and $last (ne .Role "assistant") }}<|im_start|>assistant
{{ end }}
{{- end }}""",
    "tools": """{{ .System }}{{ range .Tools }}
{{ json . }} {{ .Function }} {{ json .Function.Parameters }} {{ .Function.Parameters.Properties }}{{ end }}
{{ .Tools }}{{ range .Messages }}{{ .Role }}/{{ .ToolName }}/{{ .ToolCallID }}: {{ .Content }}
{{- range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}</tool_call>
{{- end }}<|im_end|>{{ end }}""",
    "schemas": """{{ range .Tools }}{{ .Function.Name }}({{ range $name, $p := .Function.Parameters.Properties }}
{{- $name }}: {{ toTypeScriptType $p }} {{ $p.Type }} {{ len $p.Type }} {{ $p.Enum }} {{ $p.Items }} {{ $p.ToTypeScriptType }}
{{- with $p.Description }} // {{ . }}{{ else }} -{{ end }}; {{ end }}) {{ .Function.Parameters.Required }}{{ end }}
{{ range .Messages }}{{ .Content }}{{ range .ToolCalls }}{{ json . }}
{{ range $k, $v := .Function.Arguments }}{{ $k }}={{ $v }}|{{ json $v }},{{ end }}{{ end }}{{ end }}""",
    "thinking": """{{- $lastUser := -1 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role "user" }}{{ $lastUser = $i }}{{ end }}{{ end }}
{{- if .Tools }}T{{ end }}{{ range $i, $_ := .Messages }}{{ .Role }}:
{{- if and $.IsThinkSet .Thinking (gt $i $lastUser) }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{ end }}{{ .Think }} {{ .ThinkLevel }} {{ if and .IsThinkSet (not .Think) }}<think></think>{{ end }}""",
    "switch": "{{ .Think }} {{ .IsThinkSet }} {{ range .Messages }}{{ .Thinking }}{{ .Content }}{{ end }}",
    "loops": """{{ range $i, $m := .Messages }}{{ if eq .Role "system" "developer" }}{{ continue }}{{ else if ge $i 3 }}{{ break }}
{{- else }}{{ $i }}{{ .Content }}{{ end }}{{ else }}none{{ end }}{{ range 3 }}{{ . }}{{ end }}{{ range .Tools }}{{ else }}no tools{{ end }}""",
    "printing": """{{ range .Messages }}{{ printf "%s=%q %d %v %5d|%-4s|%.2f %t 100%%" .Role .Content (len .Content) 1.5 42 "a" 2.0 true }}
{{ print .Role 1 2 "x" 3 }}{{ println .Role 1 }}{{ .Content | html }} {{ urlquery .Content }} {{ printf "%d %s" "a" }}{{ end }}
{{ `raw\\n` }}{{ "\\t\\u00e9" }}{{ 'a' }} {{ 0x10 }} {{ 1e21 }} {{ .Prompt }} {{ or "" 0 "z" }} {{ and 1 "" 2 }}""",
    "indexing": """{{ (index .Messages 0).Role }} {{ index (index .Messages 0).Role 0 }} {{ slice (index .Messages 0).Role 1 3 }}
{{ range slice .Messages 1 }}{{ .Content | printf "%s%s" "-" | len | lt 3 }}{{ json . }}{{ end }}{{ index .Messages 0 }}
{{- /* a comment }} */ -}}
 {{ with $x := .System }}{{ $x }}{{ else with .Response }}r{{ else }}neither{{ end }}{{ le 1 1 }}{{ lt "a" "b" }}""",
    "defined": """{{ define "turn" }}<{{ .Role }}>{{ $.Content }}{{ end }}{{ range .Messages }}{{ template "turn" . }}{{ end }}
{{- block "tail" .System }}[{{ . }}]{{ end }} {{ currentDate }} {{ yesterdayDate }}""",
    "failing": '{{ range .Messages }}{{ if eq .Role "tool" }}{{ .Nothing }}{{ end }}{{ end }}{{ index .Messages 2 | not }}{{ len .Tools }}',
}
SCHEMA = {
    "type": "object",
    "required": ["city"],
    "additionalProperties": False,
    "properties": {
        "unit": {"type": ["string", "null"], "enum": ["c", 1], "default": "c"},
        "city": {"type": "string", "description": 'A <city> & "é"', "minLength": 1},
        "days": {"type": "array", "items": {"type": "integer", "maximum": 7}},
        "when": {
            "anyOf": [
                {"type": "integer"},
                {"type": "object", "properties": {"z": {}, "a": {"type": "string"}}},
            ]
        },
    },
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "It says.", "parameters": SCHEMA},
    },
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = '{"z": [1, 2.5, null], "city": "<é>", "big": 12345678901234567890123, "n": 1000000, "o": {"b": true, "a": 1e-7}}'
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


LOOP = [
    user("a"),
    said("assistant", "", tool_calls=[CALL], reasoning="hm"),
    said("tool", "5", tool_call_id="c1"),
]
PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
REQUESTS = [
    {"messages": [user("Hé <b>\n")]},
    {"messages": [said("system", "s"), user("a"), said("assistant", "b"), user("c")]},
    {
        "messages": [
            user("a"),
            user("b"),
            said("system", "s"),
            said("system", "t"),
            said("User", "c"),
        ]
    },
    {"messages": [said("developer", "d"), user(PARTS), said("assistant", "pre")]},
    {"messages": [*LOOP, said("tool", "6", name="other")], "tools": TOOLS},
    {"messages": [*LOOP, said("assistant", "b", reasoning_content="lost")]},
    {"messages": [user("a")], "reasoning_effort": "none"},
    {
        "messages": [user("a")],
        "reasoning": {"effort": "high"},
        "chat_template_kwargs": {"enable_thinking": False},
    },
]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    metadata, arrays = tiny.llama()
    tiny.write(folder / "m.gguf", metadata | {"llama.context_length": 8192}, arrays)
    with ollama.running(folder) as running:
        yield running


def ours(model, body, **options):
    with gathering_warnings():
        try:
            return model.request(body, parse_special=True, **options).text
        except LLMLabError:
            return None


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_writes_what_it_does_in_ollama(real, name):
    model = llmlab.load(real.create(name, f'FROM ./m.gguf\nTEMPLATE """{TEMPLATES[name]}"""\n'))
    theirs = [real.rendered(name, body) for body in REQUESTS]
    assert [ours(model, body) for body in REQUESTS] == theirs
    assert any(theirs)


@pytest.mark.parametrize(
    "text",
    [
        '# mine\r\nfrom m.gguf\r\nTemplate """{{ range .Messages }}{{ .Role }}:\r\n{{ .Content }}{{ end }}"""\r\nsystem Be "nice" # ok\r\n',
        '\ufeff  FROM "m.gguf"\nSYSTEM "two\n  lines"  \nMESSAGE user Q\u00a0?\nMESSAGE assistant """A\t."""\nTEMPLATE {{ .System }}|{{ .Prompt }}|',
        "FROM m.gguf\nSYSTEM old\nSYSTEM new\nLICENSE MIT\nPARAMETER mirostat 1\nTEMPLATE {{ .System }}{{ .Prompt }}\n",
    ],
)
def test_a_modelfile_and_the_model_made_of_it_are_read_as_ollama_reads_them(
    real, text, monkeypatch
):
    monkeypatch.setenv("OLLAMA_MODELS", str(real.store))
    path = real.create("written", text)
    child = real.create("child", "FROM written\nSYSTEM mine")
    for body in REQUESTS[:2]:
        theirs = real.rendered("written", body)
        assert ours(llmlab.load(path), body) == ours(llmlab.load("ollama:written"), body) == theirs
        assert ours(llmlab.load(child), body) == real.rendered("child", body)


def test_ollamas_own_api_has_its_own_names(real):
    template = TEMPLATES["thinking"] + TEMPLATES["tools"].replace("{{ .Tools }}", "")
    model = llmlab.load(real.create("own", f'FROM ./m.gguf\nTEMPLATE """{template}"""\nSYSTEM s'))
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo", "n": 2}}}
    messages = [user("a"), said("assistant", "", thinking="hm", tool_calls=[call])]
    messages += [said("tool", "5", tool_name="weather"), said("assistant", "b", reasoning="lost")]
    for think in (None, True, False, "low"):
        body = {"messages": messages, "tools": TOOLS, "think": think}
        assert ours(model, body, route="/api/chat") == real.rendered("own", body, "/api/chat")
    body = {"prompt": "a", "system": "t"}
    assert ours(model, body) == real.rendered("own", body, "/api/generate")


@pytest.mark.parametrize("num_ctx", [256, 300, 512, 2048])
@pytest.mark.parametrize("last", [20, 700])
def test_it_drops_and_cuts_what_ollama_does(real, num_ctx, last):
    text = f'FROM ./m.gguf\nTEMPLATE """{TEMPLATES["chatml"]}"""\nSYSTEM s\nMESSAGE user opening'
    model = llmlab.load(real.create("short", text))
    roles = ["user", "assistant", "system", *["user", "assistant"] * 3]
    messages = [*(said(role, f"{n}" * 40) for n, role in enumerate(roles)), user("z" * last)]
    body = {"messages": messages, "options": {"num_ctx": num_ctx, "num_predict": 1}}
    with gathering_warnings() as warned:
        prompt = model.request(body, route="/api/chat", parse_special=True)
    assert prompt.text == real.rendered("short", body, "/api/chat")
    answer = real.post("/api/chat", body | {"model": "short", "stream": False}).json()
    assert len(prompt.tokens) == answer["prompt_eval_count"]
    assert any("silently drops" in each for each in warned) == (num_ctx < 2048)


@pytest.mark.parametrize(
    "name", ["Qwen-Qwen2.5-7B-Instruct", "microsoft-Phi-3.5-mini-instruct", "chatml", None]
)
def test_with_no_template_it_picks_what_ollama_picks(real, corpus, name):
    short = "{% for message in messages %}{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n'}}"
    short += "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    source = {"chatml": short, None: None}.get(name, "")
    source = (corpus / "templates" / f"{name}.jinja").read_text() if source == "" else source
    file = llmlab.load(real.folder / "m.gguf").file.with_metadata(
        {"tokenizer.chat_template": source}
    )
    path = file.save(real.folder / "other.gguf", overwrite=True)
    real.create("picked", "FROM other.gguf")
    assert ours(llmlab.load(path), REQUESTS[1], engine="ollama") == real.rendered(
        "picked", REQUESTS[1]
    )
    shown = real.post("/api/show", {"model": "picked"}).json().get("parameters", "")
    assert llmlab.load(path).as_created[0].parameters.get("stop", []) == re.findall('"(.*)"', shown)


def test_the_doctors_modelfile_makes_ollama_write_the_ggufs_own_prompt(real, corpus):
    source = (corpus / "templates" / "Qwen-Qwen2.5-7B-Instruct.jinja").read_text()
    file = llmlab.load(real.folder / "m.gguf").file.with_metadata(
        {"tokenizer.chat_template": source}
    )
    plain = llmlab.load(file.save(real.folder / "qwen.gguf"))
    report = llmlab.diagnose(llmlab.load(real.create("bare", "FROM qwen.gguf\nPARAMETER top_k 3")))
    assert (report.codes, report.has_errors) == (["template-missing"], True)
    repair = report.repair(real.folder / "Modelfile.fixed")
    assert repair.report.codes == []
    real.create("fixed", repair.path.read_text())
    for body in REQUESTS[:2]:
        assert real.rendered("fixed", body) == ours(plain, body) != real.rendered("bare", body)
    assert llmlab.load(repair.path).sampling.top_k == 3
