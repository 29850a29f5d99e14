"""Checking a server's options, and starting it. Only this file imports without the "server" extra."""

import os
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from llmlab.cache.checkpoints import OWN_RULE
from llmlab.checks import check_count, check_names, check_text, check_type, one_or_many
from llmlab.errors import InputError, UnsupportedError, warn
from llmlab.files import PathLike, as_path
from llmlab.model import Model, load
from llmlab.parsing.parser import REASONING_FORMATS
from llmlab.phrases import how_to_install
from llmlab.templates.template import check_variables

if TYPE_CHECKING:
    from llmlab.server.app import Server
    from llmlab.server.proxy import Proxy

N_CTX = 4096
KEY_VARIABLE = "LLAMA_API_KEY"  # as for llama-server


def serve(
    model: Model,
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    slots: int = 4,
    n_ctx: int = N_CTX,
    cache_type: str = "F32",
    checkpoints: int = OWN_RULE.most,
    draft: Model | str | None = None,
    queue: int = 64,
    keep: int = 64,
    system_prompt: str | None = None,
    can_modify_system_prompt: bool = False,
    api_key: str | Iterable[str] | None = None,
    cors_origins: str | Iterable[str] = (),
    allowed_hosts: str | Iterable[str] = (),
    alias: str | None = None,
    parse_special: bool = False,
    variables: Mapping[str, Any] | None = None,
    reasoning_format: str = "deepseek",
    **settings: Any,
) -> "Server":
    """Serve `model` as llama-server would, in the background. Port 0 takes any free one.

    Each of the `slots` holds `n_ctx` tokens, and `queue` more requests may wait for one. The last
    `keep` requests stay on record. `settings` are those of `Context.complete`, for the requests
    that do not give their own, and `variables` go to the template.
    """
    _check_extra()
    from llmlab.server.app import Server
    from llmlab.server.http import Guard, is_loopback, listen
    from llmlab.server.info import Info
    from llmlab.server.requests import RequestReader, ServerContext, as_system_prompt
    from llmlab.server.worker import Worker

    check_count("queue", queue)
    check_count("keep", keep, low=1)
    check_type("system_prompt", system_prompt, str | None, "text")
    check_type("can_modify_system_prompt", can_modify_system_prompt, bool, "True or False")
    check_type("parse_special", parse_special, bool, "True or False")
    check_variables("variables", variables, beside_tools=True)
    check_names("reasoning_format", [reasoning_format], REASONING_FORMATS)
    check_count("reasoning_budget", settings.get("reasoning_budget") or 0, low=-1)
    if api_key is None and KEY_VARIABLE in os.environ:
        api_key = _words(KEY_VARIABLE, os.environ[KEY_VARIABLE].split(","))
    if api_key is not None and not (api_key := one_or_many(api_key)):
        raise InputError("api_key is an empty list. Give a key, or None for no check.")
    keys, origins = _words("api_key", api_key), _words("cors_origins", cors_origins)
    hosts = [
        name.lower() for name in _words("allowed_hosts", allowed_hosts) + _words("host", [host])
    ]
    context = ServerContext(
        model, n_ctx, slots, cache_type=cache_type, checkpoints=checkpoints, draft=draft
    )
    context.runs.keep(keep)
    # A model that does not stop in llama-server must not stop here.
    defaults = {"template_stops": False, **settings}
    defaults["template_stops"] |= bool(model.modelfile)  # whose stop list comes with each prompt
    with as_system_prompt():
        [usual] = context.sequences([([0], defaults | {"reasoning_budget": None})], system_prompt)
    _ = model.kernels, model.template  # made now, so that no client waits for them
    reader = RequestReader(
        context,
        defaults,
        variables or {},
        parse_special,
        can_modify_system_prompt,
        reasoning_format,
    )
    listener = listen(host, port)
    is_private = is_loopback(listener.getsockname()[0])
    guard = Guard(keys, origins, hosts if is_private else ["*"])
    if allowed_hosts and not is_private:
        warn(
            f"allowed_hosts has no effect on {host}. Only a loopback server checks a request's Host."
        )
    if not keys and not is_private:
        warn(f"Anyone who can reach {host} can use this server. Give it an API key.")
    info = Info(
        reader,
        Worker(context, queue),
        str(alias or PurePath(model.file.location).name),
        usual.request,
    )
    return Server(listener, info, guard, keep)


def proxy(
    url: str,
    model: Model | PathLike | None = None,
    port: int = 0,
    log: PathLike | None = None,
    *,
    host: str = "127.0.0.1",
    server: str | None = None,
    keep: int = 200,
) -> "Proxy":
    """Pass every request on to the server at `url`, unchanged, and explain each chat as it ends.

    `model` is the served one, of which only the header is read. Without it, the server is asked for
    its template and tokens. `server` has llama-server's flags. `log` is a file to append requests to.
    """
    _check_extra()
    from llmlab.server.proxy import Proxy

    check_count("keep", keep, low=1)
    header = model if isinstance(model, Model | None) else load(model)
    return Proxy(
        url,
        header,
        server,
        {"host": host, "port": port},
        None if log is None else as_path(log),
        keep,
    )


def _check_extra() -> None:
    if not all(map(find_spec, ("prometheus_client", "pydantic", "starlette", "uvicorn"))):
        raise UnsupportedError(f'Serving needs the extra "server". {how_to_install("server")}')


def _words(name: str, given: object) -> list[str]:
    words = [] if given is None else one_or_many(given)
    for word in words:
        check_text(name, word)
        if not word.strip() or not word.isascii():  # as from a variable that the shell had not set
            raise InputError(f"{name} must be ASCII text, and not empty.")
    return [word.strip() for word in words]
