"""The grammar for tool calls, against what the public templates write and what the parser reads."""

import jsonschema
import numpy as np
import pytest

import llmlab
from llmlab.engine.request import make_request
from llmlab.engine.sequence import Sequence
from llmlab.errors import gathering_warnings
from llmlab.parsing.format import schemas_of
from tests.parsing.writing import ASKS, printed, read, tool, written

PLACE = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}}}
STRICT = {
    "type": "object",
    "$defs": {"place": PLACE | {"required": ["x"]}},
    "properties": {
        "unit": {"type": "string", "enum": ["c", "celsius", "f"], "description": "It."},
        "code": {"type": "string", "pattern": "^[A-Z]{2}\\d$", "description": "It."},
        "town": {"type": "string", "minLength": 1, "maxLength": 4, "description": "It."},
        "at": {"$ref": "#/$defs/place", "type": "object", "description": "It."},
        "days": {
            "type": "array",
            "items": {"type": "boolean"},
            "maxItems": 2,
            "description": "It.",
        },
        "limit": {"anyOf": [{"const": 5}, {"type": "null"}], "description": "It."},
    },
    "required": ["town", "unit"],
}
STRICT_TOOLS = [tool("get", {}), tool("get_weather")]
STRICT_TOOLS[1]["function"]["parameters"] = STRICT


def calling(folder):
    for path in sorted(folder.glob("*.jinja")):
        template = llmlab.Template(path.read_text())
        if template.reply_format().calls:
            yield path.name, template


def sequence_for(model, tools, **settings):
    with gathering_warnings():
        prompt = model.request({"messages": [ASKS], "tools": tools})
        request = make_request(model, 10**6, 1, False, prompt, settings)
    return Sequence(request, model.tokenizer)


def babble(name, template, seeds):
    """Random logits stand for the worst possible model. Its calls must still be valid."""
    model = llmlab.reciter(template, [])
    size = len(model.tokenizer)
    for seed in range(seeds):
        settings = {"tool_choice": "required", "reasoning_budget": 3, "seed": seed}
        sequence, rng = sequence_for(model, STRICT_TOOLS, **settings), np.random.default_rng(seed)
        while not sequence.stop:
            assert len(sequence.steps) < 3000, (name, sequence.text)
            sequence.sample(rng.standard_normal(size, np.float32))
        reply = sequence.request.parser().read(sequence.text)
        assert reply.tool_calls, (name, sequence.text, reply)
        assert (reply.content, reply.problems) == ("", []), (name, sequence.text)
        for call in reply.tool_calls:
            jsonschema.validate(call.arguments, schemas_of(STRICT_TOOLS)[call.name])


@pytest.mark.thorough
def test_a_random_model_is_made_to_write_valid_calls(corpus):
    formats = {t.reply_format().calls: (name, t) for name, t in calling(corpus / "templates")}
    assert len(formats) > 20
    for name, template in formats.values():
        babble(name, template, seeds=2)


def recite(name, template):
    """The lazy grammar must not get in the way of a call as the template writes it."""
    kinds = {"count": "integer", "flag": "boolean", "items": "array", "text": "string"}
    tools, model = [tool("get_weather", kinds), tool("get", kinds)], llmlab.reciter(template, [])
    arguments = {"count": 7, "flag": True, "items": ["a b", "é"], "text": 'say "hi"\n<b>'}
    functions = [{"name": "get", "arguments": arguments}, {"name": "get_weather", "arguments": {}}]
    calls = [
        {"id": f"abcdefgh{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    for count in (1, 2):
        message = {"role": "assistant", "content": "", "reasoning_content": "Hmm. Yes."}
        message["tool_calls"] = calls[:count]
        if not (pair := written(template, message, tools)):
            continue
        sequence = sequence_for(model, tools, temperature=0)
        for id in [*model.tokenizer.encode(pair[1]), *model.stop_ids]:
            if not sequence.stop:
                sequence.sample(np.eye(len(model.tokenizer), dtype=np.float32)[id])
                assert sequence.steps[-1].token.id == id, (name, pair[1], sequence.text)
        was_awake = any(stage.name == "grammar" for stage in sequence.steps[-1].samplers)
        assert was_awake == (template.reply_format().calls.is_marked and "get" in pair[1]), name
        assert (
            read(sequence.request.parser().read(sequence.text))[2] == printed(message, pair[1])[2]
        )


def test_the_grammar_allows_what_the_template_writes(corpus):
    for name, template in calling(corpus / "templates"):
        recite(name, template)
