"""A model that thinks and then answers in the same words each time, and a client with the usual faults."""

import json
from string import ascii_uppercase, digits

import llmlab
from tests import agents, tiny
from tests.conversations import user
from tests.parsing.writing import tool

TEMPLATE = agents.TEMPLATE.replace("t.function", "t")  # or llama-server drops content in parts
THOUGHT, ANSWER = "@#", ascii_uppercase + digits + "%&*+=?^~"
REPLY = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}
TOOLS = [tool(name, {"path": "string"}, ["path"]) for name in ("read", "write", "list")]


def thinking_model(folder):
    pieces = ["<think>", *THOUGHT, "</think>", *ANSWER]
    file = tiny.scripted(folder / "plain.gguf", [piece.encode() for piece in pieces]).file
    types = [*file.metadata["tokenizer.ggml.token_type"][:-2], 4, 4]  # the tags are read whole
    changes = {"tokenizer.ggml.token_type": types, "llama.context_length": 8192}
    file = file.with_metadata(changes | {"tokenizer.chat_template": TEMPLATE})
    return llmlab.load(file.save(folder / "thinking.gguf"))


def system(clock="09:00", who="a clerk"):
    return {
        "role": "system",
        "content": f"You are {who}. It is {clock}. " + f"Work as {who}. " * 20,
    }


def history(turns, reply=REPLY, topic="tea"):
    asked = [user(f"question {n} on {topic}") for n in range(turns)]
    return [each for question in asked for each in (question, reply)][:-1]


def chat(turns, clock="09:00", **more):
    return {"messages": [system(clock), *history(turns)], **more}


def faulty():
    """Each request, with some words of the miss that it should have."""
    other = [system(who="a poet of the northern seas")]
    forgetful = {"role": "assistant", "content": ANSWER}
    return [
        (chat(1, tools=TOOLS), None),
        (chat(2, tools=TOOLS), None),
        ({"messages": [*other, *history(1, topic="fog")]}, None),
        (
            chat(3, "09:05", tools=TOOLS),
            "`messages[0].content` changed at character 27 (`09:00` to `09:05`)",
        ),
        ({"messages": [*other, *history(2, topic="fog")]}, None),
        (chat(4, "09:05", tools=TOOLS[::-1]), "Only the order of `tools` changed"),
        (chat(5, "09:05", tools=TOOLS[::-1]), None),
        (
            {"messages": [*other, *history(3, forgetful, "fog")]},
            "`messages[2]` came back without its thought",
        ),
    ]


def write_log(folder, rows):
    (path := folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def misses(request):
    return [finding.message for finding in request.findings if finding.code == "cache-missed"]
