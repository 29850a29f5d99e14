"""Seeded messages, and the text that a model would write for one, cut out of a template's rendering."""

import random
import re

from llmlab.cache.reuse import common_prefix
from llmlab.errors import TemplateError
from llmlab.prompts import llama_cpp
from llmlab.templates.examples import SOME_DAY

TEXTS = [
    *("007", "true", "None", "[1, 2]", "", " padded ", "-3.5", "Lisbon"),
    *('say "hi"', "it's", "two\nlines", "ends with a break\n", "back\\slash \\n", "a, b=c)"),
    *("naïve 東京 🙂", '{"a": 1}', "a < b && c > d", "</tool_call>", "tab\there"),
]
PROSE = ["Let me look.", "Naïve 東京 🙂", 'Two\n\nlines, "quoted" {x}', "a < b [1] it's"]
KINDS = {"text": "string", "note": "string", "count": "integer", "ratio": "number"}
KINDS |= {"flag": "boolean", "options": "object", "items": "array"}
NAMES = ["get_weather", "get", "files.read-all"]
CLOSERS = {"<think>": "</think>", "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]"}
CLOSERS |= {"<|START_THINKING|>": "<|END_THINKING|>"}
OPENINGS = "|".join(map(re.escape, CLOSERS))
ASKS = {"role": "user", "content": "Please help."}


def tool(name, kinds=KINDS, required=()):
    properties = {key: {"type": kind, "description": "It."} for key, kind in kinds.items()}
    for schema in properties.values():
        schema |= {"items": {"type": "string"}} if schema["type"] == "array" else {}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool(name) for name in NAMES]


def a_value(rng, kind, depth=0):
    def any_value():
        return a_value(rng, rng.choice([*KINDS.values()][: 7 if depth < 2 else 5]), depth + 1)

    return {
        "string": lambda: rng.choice(TEXTS),
        "integer": lambda: rng.choice([0, 7, -12, 10**15]),
        "number": lambda: rng.choice([0.5, -1e-7, 3]),
        "boolean": lambda: rng.random() < 0.5,
        "object": lambda: {
            key: any_value() for key in rng.sample(["a", "b_2", "é"], rng.randrange(3))
        },
        "array": lambda: [any_value() for _ in range(rng.randrange(3))],
    }[kind]()


def a_call(rng, number):
    keys = rng.sample(list(KINDS), rng.randrange(5))
    function = {"name": NAMES[number], "arguments": {key: a_value(rng, KINDS[key]) for key in keys}}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


def a_message(seed):
    rng = random.Random(seed)
    calls = [a_call(rng, number) for number in rng.sample(range(3), rng.randrange(4))]
    content = "Said: " + rng.choice(PROSE) if not calls or rng.random() < 0.5 else ""
    message = {"role": "assistant", "content": content}
    message |= {"reasoning_content": "Hmm. " + rng.choice(PROSE)} if rng.random() < 0.6 else {}
    return message | ({"tool_calls": calls} if calls else {})


def rendered(template, messages, opens, tools=TOOLS, **more):
    """What llama-server would give the template."""
    ours = llama_cpp.template_for(template)
    template = (
        ours
        if ours.try_render(messages, opens, tools=tools, bos_token="", eos_token="")
        else template
    )  # or transformers
    given = {"tools": tools, "bos_token": "<s>", "eos_token": "</s>", **more}
    variables = llama_cpp.variables_for(given, template, SOME_DAY) | {"now": SOME_DAY}
    return template.fill(llama_cpp.messages_for(messages, template), opens, variables)


def written(template, message, tools=TOOLS):
    """The prompt, and the rest of the template's text for `message`. None if it refuses that."""
    for thinks in (True, False):
        try:
            prompt = rendered(template, [ASKS], True, tools, enable_thinking=thinks)
            whole = rendered(template, [ASKS, message], False, tools, enable_thinking=thinks).text
        except TemplateError:
            return None
        if whole.startswith(prompt.text) and not _skips_thought(prompt, whole, message):
            return prompt, whole[len(prompt.text) :]
    # The two differ: the prompt opens a thought that the history drops, or has more instructions.
    prompt = rendered(template, [ASKS], True, tools, enable_thinking=True)
    whole = rendered(template, [ASKS, message], False, tools, enable_thinking=True).text
    stem, opening = re.split(rf"(?=(?:{OPENINGS})\s*\Z)|\Z", prompt.text)[:2]
    if not whole.startswith(stem):
        shared = stem[: common_prefix(stem, whole)]
        last = re.findall(r"<[^<>]+>", stem)[-1]
        return prompt, whole[whole.index(last, max(shared.rfind("<"), 0)) + len(last) :]
    rest, thought = whole[len(stem) :].removeprefix(opening), message.get("reasoning_content", "")
    closer = CLOSERS.get(opening.strip(), "")
    return prompt, rest if closer in rest else f"{thought}\n{closer}\n{rest}"


def _skips_thought(prompt, whole, message):
    return prompt.text.rstrip().endswith("<think>") and "</think>" not in whole[len(prompt.text) :]


def printed(message, text):
    """The content, reasoning and calls of `message`, less any that the template left out of `text`."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return (
        message["content"] * ("Said: " in text),
        message.get("reasoning_content", "") * ("Hmm. " in text),
        [(c["name"], c["arguments"]) for c in calls if re.search(rf"\b{c['name']}\b(?!_)", text)],
    )


def read(reply):
    return reply.content, reply.reasoning, [(c.name, c.arguments) for c in reply.tool_calls]


def pieces(text, seed):
    rng, at = random.Random(seed), 0
    while at < len(text):
        yield text[at : (at := at + rng.choice([1, 1, 2, 3, 7, 30]))]
