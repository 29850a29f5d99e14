"""Shapes of conversation that templates treat differently. No two fields have the same text."""

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TOOLS = [{
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Forecast for a <city> & more",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Which town"}},
            "required": ["city"],
        },
    },
}]  # fmt: skip


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(arguments, content):
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "get_weather", "arguments": arguments},
    }
    result = {
        "role": "tool",
        "tool_call_id": "abcdefghi",
        "name": "get_weather",
        "content": 'Mild, "dry"',
    }
    return [user("Weather please"), assistant(content, tool_calls=[call]), result]


SYSTEM = {"role": "system", "content": "Keep it brief."}
CHAT = [user("First question"), assistant("An answer"), user("Another query")]
SHAPES = {
    "one message": {"messages": CHAT[:1]},
    "system": {"messages": [SYSTEM, *CHAT]},
    "finished": {"messages": CHAT[:2], "add_generation_prompt": False},
    "odd text": {
        "messages": [
            user('  Why <b>é</b> & "😀"?\n\nnext\\line \n'),
            assistant("\n Quite so. "),
            user(""),
        ]
    },
    "tools": {"messages": [SYSTEM, CHAT[0]], "tools": TOOLS},
    "tool call": {"messages": calling({"city": "Zürich"}, "Checking"), "tools": TOOLS},
    "tool call as text": {"messages": calling('{"city": "Zürich"}', None), "tools": TOOLS},
    "reasoning": {
        "messages": [*CHAT, assistant("Done", reasoning_content="Pondering")],
        "add_generation_prompt": False,
    },
    "think tags": {
        "messages": [CHAT[0], assistant("<think>\nMusing\n</think>\n\nResult"), CHAT[2]],
        "enable_thinking": False,
    },
    "parts": {
        "messages": [
            user([{"type": "text", "text": "Part one"}, {"type": "text", "text": "Second bit"}])
        ]
    },
    "continued": {
        "messages": [CHAT[0], assistant("Well, ")],
        "continue_final_message": True,
        "add_generation_prompt": False,
    },
    "two users": {"messages": [CHAT[0], CHAT[2]], "enable_thinking": True},
}
