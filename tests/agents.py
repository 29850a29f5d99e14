"""A small template with thoughts and tool calls, and a model that recites replies in it."""

import llmlab
from tests.conversations import user
from tests.parsing.writing import tool

TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system' }}{% for t in tools %} {{ t.function | tojson }}{% endfor %}
{{- '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' }}
{%- if m.reasoning_content %}{{ '<think>' ~ m.reasoning_content ~ '</think>' }}{% endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
{{- call.function.arguments | tojson ~ '}\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think></think>' }}{% endif %}{% endif %}"""
TOOLS = [tool("get_weather", {"city": "string", "days": "integer"}, ["city"])]
REQUEST = {"messages": [user("Weather?")], "tools": TOOLS}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'
SCRIPT = "<think>Look it up.</think>" + CALL % "Oslo" + CALL % "Rome"


def reciting(reply=SCRIPT, request=REQUEST, template=TEMPLATE):
    return llmlab.reciter(template, [(request, reply)])


def recited(reply=SCRIPT, request=REQUEST, template=TEMPLATE, **settings):
    model = reciting(reply, request, template)
    context = llmlab.Context(model, model.trained_length)
    return context.complete(model.request(request), **{"temperature": 0, **settings})


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]
