"""llama-server's environment variables, which stand in for flags that were not given."""

import os
from typing import Any

from llmlab.errors import InputError, warn
from llmlab.files import as_path
from llmlab.server.launch import KEY_VARIABLE

PREFIX = "LLAMA_ARG_"
# By what follows the prefix: the flag's name in argparse, which converts the text as for the flag.
VALUES = {"N_PARALLEL": "parallel", "CHAT_TEMPLATE": "template"} | {
    name.upper(): name
    for name in (
        *("model", "host", "port", "alias", "api_key_file", "cors_origins", "threads", "ctx_size"),
        *("n_predict", "top_k", "cache_type_k", "cache_type_v", "chat_template_kwargs"),
    )
}
SWITCHES = ("CONTEXT_SHIFT", "CACHE_PROMPT")
TRUE, FALSE = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
# Those that ask for what is always so.
ALREADY = {"ENDPOINT_METRICS": TRUE, "ENDPOINT_SLOTS": TRUE, "JINJA": TRUE, "CACHE_RAM": ("0",)}


def defaults() -> dict[str, Any]:
    _check_key()
    given = _given()
    found: dict[str, Any] = {VALUES[name]: given[name] for name in VALUES if name in given}
    if "CHAT_TEMPLATE_FILE" in given:
        found["template"] = as_path(given["CHAT_TEMPLATE_FILE"])
    for name in SWITCHES:
        if value := "0" if f"NO_{name}" in given else given.get(name):
            if value not in TRUE + FALSE:
                raise InputError(f"{PREFIX}{name} must be true or false, not {value!r:.40}.")
            found[name.lower()] = value in TRUE
    return found


def warn_of_others() -> None:
    read = {*VALUES, "CHAT_TEMPLATE_FILE", *SWITCHES, *(f"NO_{name}" for name in SWITCHES)}
    for name, value in _given().items():
        if name not in read and value not in ALREADY.get(name, ()):
            warn(f"{PREFIX}{name} is set, and has no effect here.")


def _check_key() -> None:
    """llama-server would serve everybody, though an empty key is most often a script's slip."""
    keys = os.environ.get(KEY_VARIABLE)
    if keys is not None and not all(key.strip() and key.isascii() for key in keys.split(",")):
        raise InputError(
            f"{KEY_VARIABLE} is set, but a key in it is empty or not ASCII. Give it a key, or "
            "unset it."
        )


def _given() -> dict[str, str]:
    names = (name for name, value in os.environ.items() if name.startswith(PREFIX) and value)
    return {name.removeprefix(PREFIX): os.environ[name] for name in names}
