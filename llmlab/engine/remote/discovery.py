"""Finding out what kind of server it is, where its routes are, and which model is meant."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from llmlab.checks import some_of
from llmlab.engine.model import Model
from llmlab.engine.remote.compatible import Compatible
from llmlab.engine.remote.dialect import Dialect, Json
from llmlab.engine.remote.link import Link
from llmlab.engine.remote.llama import Llama
from llmlab.engine.remote.ollama import Ollama
from llmlab.errors import InputError, ServerError, warn

APIS = ("auto", "llama.cpp", "ollama", "openai", "vllm")


def discover(link: Link, header: Model | None, name: str | None, api: str, top: int) -> Dialect:
    props = link.if_there("/props") if api in ("auto", "llama.cpp") else {}
    base, listed = _models(link, is_needed=name is None)
    entry = _chosen(link, listed, name)
    is_llama = api == "llama.cpp" or "default_generation_settings" in props
    if props.get("role") == "router":  # it has a server for each model, which this starts
        props = link.ask("/props", model=entry["id"])
        entry = _chosen(link, _models(link, is_needed=True)[1], entry["id"])
    elif is_llama and len(listed) == 1 and entry not in listed:
        [entry] = listed
        warn(f"name={name!r} has no effect: {link.url} answers with {entry['id']} under any name.")
    meta, name = entry.get("meta") or {}, entry["id"]
    if header and meta.get("n_vocab", len(header.tokenizer)) != len(header.tokenizer):
        raise InputError(
            f"{name} has {meta['n_vocab']:,} tokens in its vocabulary, and the header has "
            f"{len(header.tokenizer):,}. Give the header of the model that is served."
        )
    if is_llama:
        n_ctx = props.get("default_generation_settings", {}).get("n_ctx") or None
        return Llama(link, name, n_ctx, header, top, props)
    is_vllm = api == "vllm" or (api == "auto" and entry.get("owned_by") == "vllm")
    if api == "ollama" or (not is_vllm and _is_ollama(link)):
        return Ollama(link, name, None, header, top, base)
    n_ctx = entry.get("max_model_len") or meta.get("n_ctx")
    return Compatible(link, name, n_ctx, header, top, base, is_vllm)


def _models(link: Link, is_needed: bool) -> tuple[str, list[Json]]:
    """What stands between the URL and OpenAI's routes, and the models that are listed there.

    Most servers have /v1 there. For others, such as …/api/v3, the URL is already the whole base.
    """
    bases = ["/v1"] if link.names_v1 else ["/v1", ""]
    for base in bases:
        if "data" in (answer := link.if_there(f"{base}/models")):
            return base, list(answer["data"] or ())
    base = bases[-1] if urlsplit(link.url).path else bases[0]
    if is_needed:
        link.ask(f"{base}/models")  # for the server's own words on what is wrong
    return base, []


def _chosen(link: Link, listed: Sequence[Json], name: str | None) -> Json:
    if name is not None:
        named = (e for e in listed if name == e["id"] or name in (e.get("aliases") or ()))
        return next(named, {"id": name})
    if len(listed) != 1:
        served = some_of([entry["id"] for entry in listed]) or "no model that it lists"
        raise InputError(f"{link.url} serves {served}. Choose one with name=.")
    return listed[0]


def _is_ollama(link: Link) -> bool:
    try:
        return link.if_there("/api/version").keys() == {"version"}
    except ServerError:  # a gateway may refuse the key for a route that it lacks
        return False
