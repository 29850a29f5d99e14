"""`llmlab serve`. llama-server's LLAMA_ARG_* environment variables stand in for flags not given."""

import argparse
import os
from pathlib import Path
from typing import Any

from llmlab.checks import check_count
from llmlab.cli import generation, options
from llmlab.cli.terminal import announce_and_wait, tell
from llmlab.errors import InputError, LLMLabError, warn
from llmlab.files import as_path, read_text, reporting
from llmlab.records.log import Traffic
from llmlab.server.launch import KEY_VARIABLE, N_CTX, serve
from llmlab.views.requests import summary

PAD = 256  # llama-server rounds a context up to a multiple of this
PREFIX = "LLAMA_ARG_"
# Each variable, less the prefix, and its flag's name in argparse, which converts the text.
VALUES = {"N_PARALLEL": "parallel", "CHAT_TEMPLATE": "template"}
VALUES |= {"THINK": "reasoning_format", "THINK_BUDGET": "reasoning_budget"} | {
    name.upper(): name
    for name in (
        *("model", "host", "port", "alias", "api_key_file", "cors_origins", "threads", "ctx_size"),
        *("n_predict", "top_k", "cache_type_k", "cache_type_v", "chat_template_kwargs"),
    )
}
SWITCHES = ("CONTEXT_SHIFT", "CACHE_PROMPT")
TRUE, FALSE = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
# Values that ask for what llmlab does anyway, and so get no warning.
ALREADY = {"ENDPOINT_METRICS": TRUE, "ENDPOINT_SLOTS": TRUE, "JINJA": TRUE, "CACHE_RAM": ("0",)}


# fmt: off
def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, runs=True)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8080, help="(default: 8080; 0 is any that is free)")
    add("-np", "--parallel", type=options.count_or_none, metavar="N",
        help="slots, among which -c is divided (default: 4, each with all of -c)")
    add("--queue", type=int, default=64, metavar="N",
        help="requests that may wait for a slot; more get 503 (default: 64)")
    add("-a", "--alias", metavar="NAME", help="the model's name in replies")
    add("--api-key", metavar="KEY", help="one key, or several with commas between them")
    add("--api-key-file", type=as_path, metavar="FILE", help="one key on each line")
    add("--cors-origins", metavar="LIST", help="the origins of web pages that may call, or *")
    add("--can-modify-system-prompt", action="store_true",
        help="let a request's system_prompt field replace --system-prompt, for all clients")
    add("--template-stops", action="store_true",
        help="also end a reply where the template ends a turn, which llama-server does not")
    add("--cache-prompt", action=argparse.BooleanOptionalAction, default=True,
        help="reuse a slot's tokens, unless a request says otherwise")
    add("--save-runs", type=as_path, metavar="FOLDER", help="write each run there, as JSON")
    add("--metrics", "--slots", "--jinja", action="store_true", help="always on")
    add("-ngl", "--n-gpu-layers", "--gpu-layers", "-ngld", metavar="N",
        help="no effect: there is no GPU code")
    add("-t", "--threads", type=int, metavar="N", help="for the fast kernels (default: one a core)")
    add("--cache-ram", choices=["0"], help="there is no cache but the slots")
    add("--lora-init-without-apply", action="store_true", help="start with every adapter's scale at 0")
    options.add_template(parser, system="raw text that goes before every prompt, evaluated once")
    add("--allowed-hosts", metavar="LIST", help="other names by which a loopback server may be called")
    generation.add_reasoning_format(parser)
    generation.add_flags(parser, n_ctx=None)
    parser.set_defaults(**_environment_defaults())
# fmt: on


def main(args: argparse.Namespace) -> None:
    _warn_of_unread_variables()
    if (args.threads or 0) > 0:
        os.environ["NUMBA_NUM_THREADS"] = str(args.threads)
    model, variables = options.load_model(args), options.prompt_settings(args)
    if args.n_gpu_layers not in (None, "0"):
        warn("-ngl has no effect: llmlab has no GPU code.")
    if (args.threads or 0) > 0 and model.kernels.name == "numpy":
        warn("-t has no effect on the numpy kernels. Set OMP_NUM_THREADS for those.")
    if args.save_runs:
        with reporting("make", args.save_runs):
            args.save_runs.mkdir(0o700, parents=True, exist_ok=True)
    generation.tell_unused(model, args)
    slots = 4 if args.parallel is None else args.parallel
    names = ("host", "port", "queue", "alias", "can_modify_system_prompt", "template_stops")
    settings: dict[str, Any] = {name: getattr(args, name) for name in (*names, "cache_prompt")}
    settings |= {"lora": [0] * len(model.adapters)} if args.lora_init_without_apply else {}
    with serve(
        model,
        slots=slots,
        n_ctx=N_CTX if args.ctx_size is None else _n_ctx_per_slot(args) or model.trained_length,
        cache_type=options.cache_type(args),
        checkpoints=args.ctx_checkpoints,
        draft=generation.draft(args),
        system_prompt=args.system_prompt and options.typed(args.system_prompt, args),
        api_key=_keys(args) or None,
        cors_origins=() if args.cors_origins is None else args.cors_origins.split(","),
        allowed_hosts=() if args.allowed_hosts is None else args.allowed_hosts.split(","),
        parse_special=variables.pop("parse_special"),
        variables=variables,
        reasoning_format=args.reasoning_format,
        keep=1,
        **settings | generation.settings(args),
    ) as server:
        log = _RequestLog(server, args.save_runs)
        server.requests.follow(log.note)
        announce_and_wait(
            f"Serving {model.name} at {server.url}, in {slots} × {server.context.n_ctx:,} tokens."
        )


def _n_ctx_per_slot(args: argparse.Namespace) -> int:
    check_count("-c", args.ctx_size)
    whole = -(-args.ctx_size // PAD) * PAD
    return -(-(whole // (args.parallel or 1)) // PAD) * PAD


def _keys(args: argparse.Namespace) -> list[str]:
    given = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    keys = [] if given is None else given.split(",")
    if args.api_key_file:
        lines = map(str.strip, read_text(args.api_key_file).splitlines())
        if not (listed := [line for line in lines if line and not line.startswith("#")]):
            raise InputError(f"{args.api_key_file} has no key in it.")
        keys += listed
    return keys


class _RequestLog:
    """Prints a line for each request, without its text, and saves its run if there is a folder."""

    def __init__(self, traffic: Traffic, folder: Path | None) -> None:
        self._traffic, self._folder, self._noted = traffic, folder, 0

    def note(self) -> None:
        for number, exchange in self._traffic.requests.numbered().items():
            if number <= self._noted:
                continue
            self._noted = number
            tell(f"{number:>4}  {summary(exchange)}")
            if self._folder and exchange.run:
                name = f"{exchange.time:%Y%m%d-%H%M%S-%f}-{number}.json"
                try:
                    exchange.run.save(self._folder / name)
                except LLMLabError as error:
                    tell(f"warning: {error}")


def _environment_defaults() -> dict[str, Any]:
    _check_key_variable()
    given = _environment()
    found: dict[str, Any] = {VALUES[name]: given[name] for name in VALUES if name in given}
    if "CHAT_TEMPLATE_FILE" in given:
        found["template"] = as_path(given["CHAT_TEMPLATE_FILE"])
    for name in SWITCHES:
        if value := "0" if f"NO_{name}" in given else given.get(name):
            if value not in TRUE + FALSE:
                raise InputError(f"{PREFIX}{name} must be true or false, not {value!r:.40}.")
            found[name.lower()] = value in TRUE
    return found


def _warn_of_unread_variables() -> None:
    read = {*VALUES, "CHAT_TEMPLATE_FILE", *SWITCHES, *(f"NO_{name}" for name in SWITCHES)}
    for name, value in _environment().items():
        if name not in read and value not in ALREADY.get(name, ()):
            warn(f"{PREFIX}{name} is set, and has no effect here.")


def _check_key_variable() -> None:
    """Refuse an empty API key. llama-server would serve everybody, but it is usually a script's slip."""
    keys = os.environ.get(KEY_VARIABLE)
    if keys is not None and not all(key.strip() and key.isascii() for key in keys.split(",")):
        raise InputError(
            f"{KEY_VARIABLE} is set, but a key in it is empty or not ASCII. Give it a key, or "
            "unset it."
        )


def _environment() -> dict[str, str]:
    names = (name for name, value in os.environ.items() if name.startswith(PREFIX) and value)
    return {name.removeprefix(PREFIX): os.environ[name] for name in names}
