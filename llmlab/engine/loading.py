"""Opening a model."""

from collections.abc import Mapping
from typing import Any

from llmlab.checks import as_bytes, check_type
from llmlab.engine.kernels import check_kernels
from llmlab.engine.model import Model
from llmlab.errors import InputError, gathering_warnings, warn
from llmlab.files import PathLike
from llmlab.sources.locate import open_source
from llmlab.templates.named import TemplateLike
from llmlab.transformer import ollama_gemma


def load(
    source: PathLike | None = None,
    *,
    template: TemplateLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    kernels: str = "auto",
    memory_budget: float | str | None = None,
) -> Model:
    """Open a model. Only its header is read.

    `source` is a GGUF file, a Hugging Face folder, `hf:org/repo[:Q4_K_M]`, a URL or
    `ollama:name[:tag]`. With none, it is the default model.

    `template` replaces the file's chat template, and `overrides` its metadata, for this load only.
    `memory_budget` bounds the decoded copies of weights that are kept, in bytes or as "4 GiB". The
    default is a quarter of the machine's memory.
    """
    check_kernels(kernels)
    check_type("overrides", overrides, Mapping | None, "a dict of metadata keys and values")
    budget = None if memory_budget is None else as_bytes("memory_budget", memory_budget)
    if budget is not None and 0 < budget < 2**20:
        raise InputError(
            f'memory_budget is {budget:g} bytes. Give a unit, as in "4 GiB", or 0 for none.'
        )
    with gathering_warnings() as warned:
        file = open_source(source)
        if ollama_gemma.is_ollama_gemma(file):
            file = ollama_gemma.text_only(file)
        if file.unread:
            warn(f"Not applied: {'; '.join(file.unread)}.")
        model = Model(file.with_metadata(overrides or {}), kernels, budget)
    model.notes.add(*warned)
    where = model.file.path.resolve() if model.file.path else source
    model.loaded_with = {"source": where, "overrides": dict(overrides or {})}
    return model if template is None else model.with_template(template)
