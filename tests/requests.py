"""Whole requests, as applications send them, and what real llama-server makes of them."""

import subprocess
from contextlib import ExitStack, contextmanager

import httpx

from tests import peers
from tests.conversations import SYSTEM, TOOLS, assistant, user

CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "get_weather", "arguments": '{"city": "Zürich", "days": 2, "hot": true}'},
}
LOOP = [
    SYSTEM,
    user("Weather please"),
    assistant("", reasoning_content="I should look", tool_calls=[CALL]),
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "get_weather", "content": '{"c": 21}'},
]
# Its fields are in another order, one is missing, and one is not known.
ODD_TOOL = {
    "function": {"strict": True, "parameters": TOOLS[0]["function"]["parameters"], "name": "ping"},
    "type": "function",
}
REQUESTS = {
    "plain": {"messages": [SYSTEM, user("First"), assistant("An answer"), user("Second")]},
    "thinking off": {"messages": [user("Hi")], "chat_template_kwargs": {"enable_thinking": False}},
    "tool loop": {"messages": LOOP, "tools": [*TOOLS, ODD_TOOL]},
    "after the loop": {
        "messages": [*LOOP, assistant("Mild", reasoning_content="It is 21"), user("Thanks")],
        "tools": TOOLS,
    },
    "other names for reasoning": {
        "messages": [*LOOP[:2], assistant(None, thinking="Hm", tool_calls=[CALL]), LOOP[3]],
        "tools": TOOLS,
    },
    "parts": {"messages": [user([{"type": "text", "text": text} for text in ("One", "Two")])]},
    "prefill": {"messages": [user("Hi"), assistant("Well,")]},
    "prefilled thought": {"messages": [user("Hi"), assistant("", reasoning_content="Let me")]},
    "prefill after a thought": {"messages": [user("Hi"), assistant("So", reasoning_content="Hm")]},
}


@contextmanager
def llama_server(model, template):
    """Gives a function from a request to its prompt, or to None if the server refuses it.

    If the server will not start on that template, it gives None in place of the function.
    """
    url = f"http://127.0.0.1:{(port := peers.free_port())}"
    command = [peers.program("llama-server"), "-m", model, "--port", str(port), "-c", "256"]
    command += [
        "-np",
        "1",
        "-t",
        "1",
        "--no-warmup",
        "--fit",
        "off",
        "--chat-template-file",
        template,
    ]

    def apply(body):
        response = client.post(f"{url}/apply-template", json=body)
        apply.error = response.json().get("error", {}).get("message")
        return response.json().get("prompt")

    with ExitStack() as stack:
        client = stack.enter_context(httpx.Client(trust_env=False, verify=False))
        try:
            stack.enter_context(peers.serving(command, f"{url}/health", stdout=subprocess.DEVNULL))
        except AssertionError:
            yield None
        else:
            yield apply
