"""Several kinds of file that go with a model are GGUF too. The header says which a file is."""

import re

from llmlab.gguf.file import GGUFFile


def what_else(file: GGUFFile) -> str | None:
    """None for a model. For anything else: what it is, and what to open instead."""
    metadata, names = file.metadata, [name for part in file.parts for name in part.tensors]
    kind, architecture = metadata.get("general.type"), metadata.get("general.architecture")
    if kind == "adapter" or any(name.endswith(".lora_a") for name in names):
        return "a LoRA adapter, which holds only changes. Merge it with llama-export-lora first."
    if kind in ("mmproj", "clip-vision") or architecture == "clip":
        return "an mmproj, the image or audio encoder of a model. Open the language model itself."
    if kind == "imatrix":
        return "an imatrix, which holds statistics for quantizing. Open the model itself."
    if kind == "llmlab slot":
        return "a saved KV cache. Open its model, and give this file to context.restore_slot."
    if architecture == "controlvector":
        return "a control vector, which steers a model. Open the model itself."
    if _is_draft(file, names):
        return "a draft head, which guesses ahead from another model's layers. Open that model."
    if file.parts and not names:
        return "a vocabulary with no weights. Open the whole model."
    return None


def _is_draft(file: GGUFFile, names: list[str]) -> bool:
    """EAGLE and DFlash name the layers that they read. An MTP file has only the extra layers."""
    architecture = file.metadata.get("general.architecture")
    layers, extra, targets = (
        file.metadata.get(f"{architecture}.{key}")
        for key in ("block_count", "nextn_predict_layers", "target_layers")
    )
    has_first = any(name.startswith("blk.0.") for name in names)
    is_mtp = bool(extra and names) and (extra == layers or not has_first)
    return architecture in ("eagle3", "dflash") or targets is not None or is_mtp


def may_be_model_by_name(name: str) -> bool:
    """For a file whose header cannot be read. A damaged model must not be passed over for another."""
    return not re.search(r"(^|[/._-])mmproj|imatrix\.gguf$", name, re.IGNORECASE)
