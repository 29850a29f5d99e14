"""Finding the template that a user means: a name, Jinja source, or a file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from llmlab.checks import check_type, suggest
from llmlab.errors import FileError, NotJinjaError
from llmlab.files import as_path, read_json_object, read_text, reporting
from llmlab.templates.template import FORMATS, MAX_SOURCE_BYTES, Template, named

TemplateLike: TypeAlias = Template | str | os.PathLike[str]
MAX_CONFIG_BYTES = 64 * MAX_SOURCE_BYTES  # tokenizer_config.json also lists every added token


def find_template(given: TemplateLike, variants: Mapping[str, str] | None = None) -> Template:
    """The template for Jinja source, a file, a format's name, or the name of one of a model's `variants`."""
    if isinstance(given, Template):
        return given
    check_type("template", given, str | os.PathLike, "Jinja source, a name, a file or a Template")
    if isinstance(given, str):
        variants = variants or {}
        name = given if given in variants else given.strip().lower()
        if _has_jinja(given):
            return Template(given.removeprefix("\ufeff"))
        if name in variants or name in FORMATS:
            return Template(variants[name]) if name in variants else named(name)
        if not (
            os.path.lexists(as_path(given))
            or re.fullmatch(r".*(/.*|\.(jinja2?|j2|json|txt))", given)
        ):
            raise NotJinjaError(
                f"The template {given!r:.80} is not Jinja, nor a file, nor the name of a format. "
                + suggest(given, [*variants, *FORMATS])
            )
    return Template(read_source(as_path(given)))


def read_source(path: Path) -> str:
    """The template in a Jinja file, a tokenizer_config.json or a chat_template.json."""
    return read_sources(path)["default"]


def read_sources(path: Path) -> dict[str, str]:
    """Every template in such a file, by name. The main one is "default"."""
    with reporting("read", path):
        if (size := path.stat().st_size) > MAX_CONFIG_BYTES:
            raise FileError(
                f"{path} is {size:,} bytes, and a template's limit is {MAX_SOURCE_BYTES:,}."
            )
    sources = {"default": read_text(path)}
    if path.suffix.lower() == ".json" or re.match(r'\s*\{\s*"', sources["default"]):
        sources = _from_config(read_json_object(path).get("chat_template"), path)
    source = sources["default"]
    if re.search(r"^FROM ", source, re.MULTILINE) and "{%" not in source:
        raise NotJinjaError(f"{path} is an Ollama Modelfile. Give it as the model.")
    if not _has_jinja(source):
        raise NotJinjaError(
            f"{path} is not Jinja: it has no {{{{ }}}} or {{% %}} to put messages in."
        )
    return sources


def _from_config(entry: Any, path: Path) -> dict[str, str]:
    items = entry if isinstance(entry, list) else [{"name": "default", "template": entry}]
    listed = {str(i.get("name")): i.get("template") for i in items if isinstance(i, dict)}
    sources = {name: source for name, source in listed.items() if isinstance(source, str)}
    if "default" not in sources:
        raise FileError(f"{path} has no chat_template. Look for a chat_template.jinja beside it.")
    return sources


def _has_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
