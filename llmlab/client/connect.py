"""Connecting to a server: finding out what kind it is, where its routes are, and which model is meant."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from llmlab.checks import check_count, check_names, check_type, some_of
from llmlab.client.api import Api, Json
from llmlab.client.connection import Connection
from llmlab.client.llama_server import LlamaServerApi
from llmlab.client.ollama import OllamaApi
from llmlab.client.openai import OpenAIApi
from llmlab.client.remote import Remote
from llmlab.errors import InputError, ServerError, warn
from llmlab.files import PathLike
from llmlab.model import Model, load
from llmlab.records.step import TOP

APIS = ("auto", "llama.cpp", "ollama", "openai", "vllm")


def connect(
    url: str,
    model: Model | PathLike | None = None,
    *,
    name: str | None = None,
    api_key: str | None = None,
    api: str = "auto",
    alternatives: int = TOP,
    timeout: float = 600,
) -> Remote:
    """Reach a running llama-server, or a server with OpenAI's API, such as vLLM or Ollama.

    `model` is the served model, or its source. Only its header is read, for the doctor and for
    `diff`. `name` chooses among several served models. `alternatives` is how many top tokens to
    fetch at each step; 0 asks for no probabilities. `timeout` is the longest silence, in seconds.
    """
    check_names("api", [api], APIS)
    check_count("alternatives", alternatives, high=TOP)
    check_type("name", name, str | None, "text")
    connection = Connection(url, api_key, timeout)
    header = model if isinstance(model, Model | None) else load(model)
    with connection.reporting():
        found = discover(connection, header, name, api, alternatives)
    options = {"name": found.name, "api_key": api_key, "api": api}
    return Remote(found, {"url": url, **options, "alternatives": alternatives, "timeout": timeout})


def discover(
    connection: Connection, header: Model | None, name: str | None, api: str, top: int
) -> Api:
    props = connection.if_there("/props") if api in ("auto", "llama.cpp") else {}
    base, listed = _models(connection, is_needed=name is None)
    entry = _chosen(connection, listed, name)
    is_llama = api == "llama.cpp" or "default_generation_settings" in props
    if props.get("role") == "router":  # it has a server for each model, which this starts
        props = connection.ask("/props", model=entry["id"])
        entry = _chosen(connection, _models(connection, is_needed=True)[1], entry["id"])
    elif is_llama and len(listed) == 1 and entry not in listed:
        [entry] = listed
        warn(
            f"name={name!r} has no effect: {connection.url} answers with {entry['id']} under any name."
        )
    meta, name = entry.get("meta") or {}, entry["id"]
    if header and meta.get("n_vocab", len(header.tokenizer)) != len(header.tokenizer):
        raise InputError(
            f"{name} has {meta['n_vocab']:,} tokens in its vocabulary, and the header has "
            f"{len(header.tokenizer):,}. Give the header of the model that is served."
        )
    if is_llama:
        n_ctx = props.get("default_generation_settings", {}).get("n_ctx") or None
        return LlamaServerApi(connection, name, n_ctx, header, top, props)
    is_vllm = api == "vllm" or (api == "auto" and entry.get("owned_by") == "vllm")
    if api == "ollama" or (not is_vllm and _is_ollama(connection)):
        return OllamaApi(connection, name, None, header, top, base)
    n_ctx = entry.get("max_model_len") or meta.get("n_ctx")
    return OpenAIApi(connection, name, n_ctx, header, top, base, is_vllm)


def _models(connection: Connection, is_needed: bool) -> tuple[str, list[Json]]:
    """The path prefix of OpenAI's routes on this server, and the models that it lists.

    For most servers it is /v1. For others, such as …/api/v3, the URL is already the whole base.
    """
    bases = ["/v1"] if connection.names_v1 else ["/v1", ""]
    for base in bases:
        if "data" in (answer := connection.if_there(f"{base}/models")):
            return base, list(answer["data"] or ())
    base = bases[-1] if urlsplit(connection.url).path else bases[0]
    if is_needed:
        connection.ask(f"{base}/models")  # for the server's own words on what is wrong
    return base, []


def _chosen(connection: Connection, listed: Sequence[Json], name: str | None) -> Json:
    if name is not None:
        named = (e for e in listed if name == e["id"] or name in (e.get("aliases") or ()))
        return next(named, {"id": name})
    if len(listed) != 1:
        served = some_of([entry["id"] for entry in listed]) or "no model that it lists"
        raise InputError(f"{connection.url} serves {served}. Choose one with name=.")
    return listed[0]


def _is_ollama(connection: Connection) -> bool:
    try:
        return connection.if_there("/api/version").keys() == {"version"}
    except ServerError:  # a gateway may refuse the key for a route that it lacks
        return False
