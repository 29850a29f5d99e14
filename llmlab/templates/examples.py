"""Example requests, one for each case that templates treat differently. No two fields share a text."""

from datetime import datetime
from typing import Any

Fields = dict[str, Any]
SOME_DAY = datetime(2000, 1, 1)  # for the clock, so that two renders can be compared


def _tool(name: str, description: str, **arguments: str) -> Fields:
    properties = {key: {"type": "string", "description": text} for key, text in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": [*arguments]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _call(number: int, name: str, **arguments: str) -> Fields:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def _says(role: str, content: str, **more: Any) -> Fields:
    return {"role": role, "content": content, **more}


TOOLS = [
    _tool("forecast", "Gives the weather.", town="Its name.", weekday="Which one."),
    _tool("timetable", "Lists the trains.", station="Where they leave."),
]
SYSTEM, ASKS = _says("system", "Keep it brief."), _says("user", "Plan my outing.")
CALLS = [
    _call(1, "forecast", town="Lisbon", weekday="Thursday"),
    _call(2, "timetable", station="Rossio"),
]
RESULTS = [
    _says("tool", "Sunny spells.", tool_call_id="call00001", name="forecast"),
    _says("tool", "Every half hour.", tool_call_id="call00002", name="timetable"),
]
THOUGHT = "I had better look."
LOOP = [
    SYSTEM,
    ASKS,
    _says("assistant", "", reasoning_content=THOUGHT, tool_calls=CALLS[:1]),
    RESULTS[0],
]
CHAT = [
    *(ASKS, _says("assistant", "Visit the castle.")),
    *(_says("user", "And afterwards?"), _says("assistant", "Ride a tram.")),
    _says("user", "Many thanks."),
]
_THINKS = _says("assistant", "Visit the castle.", reasoning_content=THOUGHT)

REQUESTS: dict[str, Fields] = {
    "one question": {"messages": [ASKS]},
    "a system message": {"messages": [SYSTEM, ASKS]},
    "several turns": {"messages": CHAT},
    "no generation prompt": {"messages": [ASKS], "add_generation_prompt": False},
    "white space": {"messages": [_says("user", " Hi \n"), _says("assistant", "\n Hello "), ASKS]},
    "thinking on": {"messages": [ASKS], "chat_template_kwargs": {"enable_thinking": True}},
    "thinking off": {"messages": [ASKS], "chat_template_kwargs": {"enable_thinking": False}},
    "an old thought": {"messages": [ASKS, _THINKS, CHAT[2]]},
    "tools": {"messages": [ASKS], "tools": TOOLS},
    "a tool loop": {"messages": LOOP, "tools": TOOLS},
    "two calls at once": {
        "messages": [ASKS, _says("assistant", "", tool_calls=CALLS), *RESULTS],
        "tools": TOOLS,
    },
    "a turn after the loop": {"messages": [*LOOP, *CHAT[1:3]], "tools": TOOLS},
}
