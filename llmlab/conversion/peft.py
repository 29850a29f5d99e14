"""A LoRA adapter that PEFT saved, as a GGUF adapter for one base.

Only the base's header is needed. It says how that family's rows are ordered in GGUF.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import regex

from llmlab.checks import optional, required
from llmlab.conversion import llama, qwen35
from llmlab.conversion.checkpoint import Checkpoint, Weight
from llmlab.conversion.converter import RECIPES
from llmlab.conversion.recipe import Config, Named, Recipe, Weights, part_of, with_gates_apart
from llmlab.conversion.tokens import added_tokens, added_type
from llmlab.conversion.vocabulary import template_metadata, trusting_layout
from llmlab.downloads.hub import ADAPTER_CONFIG
from llmlab.errors import FileError, MisfitError, UnsupportedError, gathering_warnings
from llmlab.gguf import GGUFFile, Tensor
from llmlab.kernels.numpy.matrix import Budget, Matrix
from llmlab.models.adapters import EMBEDDINGS, KEEPS_OUTPUT, MERGE, OUTPUT
from llmlab.models.hyperparameters import Hyperparameters
from llmlab.tokenizer.token import TokenType
from llmlab.tokenizer.vocabulary import PREFIX

# Settings under which an adapter is more than W + scale * B @ A.
_UNSUPPORTED = """use_dora alora_invocation_tokens use_qalora layer_replication lora_bias use_bdlora
target_parameters trainable_token_indices arrow_config kasa_config""".split()  # noqa: SIM905
# Ways to start training that change the base's weights too.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_HALF = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_INTERLEAVED = ("llama", "smollm3", "mistral3", "granite", "granitemoe", "granitehybrid")
_OTHER_NAMES = llama.NAMES | {  # for the families whose whole checkpoints are not converted
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    "self_attn.dense": "attn_output",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


def base_name(checkpoint: Checkpoint) -> str:
    """The model that it was trained on, as `load` takes it."""
    config = checkpoint.optional_json(ADAPTER_CONFIG)
    name, revision = (optional(config, key, "") for key in ("base_model_name_or_path", "revision"))
    # What a download names is never a path on this machine.
    for folder in () if checkpoint.snapshot or not name else (".", checkpoint.folder.parent):
        if os.path.isfile(path := Path(folder, name, "config.json")):  # noqa: PTH113 (never raises)
            if Checkpoint.open(path.parent).is_adapter:  # or two could name each other for ever
                break
            return str(path.parent)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileError(
            f"{checkpoint.location} is an adapter, and its base, {name!r:.120}, is not here. Open the "
            "base with lora= or --lora. To convert the adapter, give base= or --base."
        )
    return f"hf:{name}" + f"@{revision}" * bool(revision)


def open_peft(checkpoint: Checkpoint, base: GGUFFile) -> GGUFFile:
    config, hp = checkpoint.optional_json(ADAPTER_CONFIG), Hyperparameters(base.metadata)
    _check_supported(config, checkpoint.location)
    halves: dict[str, dict[str, Weight]] = {"A": {}, "B": {}, "whole": {}}
    for name, weight in checkpoint.weights().items():
        if ".base_layer." in name and _is_unchanged(weight, "lm_head" in name, base):
            continue  # PEFT saves the embeddings under a LoRA, in case they were resized
        name = re.sub(r"^base_model\.model\.|\.(base_layer|modules_to_save)(?=\.)", "", name)
        if half := _HALF.fullmatch(name):
            halves[half[2]][f"{half[1]}.weight"] = _scaled(weight, config, half[1], half[2])
        elif ".original_module." not in name:
            halves["whole"][name] = weight
    with gathering_warnings() as left_out:
        a, b, whole = (_renamed(each, hp, checkpoint.location) for each in halves.values())
    if others := sorted(whole.keys() - {EMBEDDINGS, OUTPUT}):
        raise UnsupportedError(
            f"{checkpoint.location} has a whole {others[0]}. Of saved modules, llmlab takes only the "
            f"embeddings and the output matrix. {MERGE}"
        )
    if a.keys() != b.keys() or not (a or whole):
        raise FileError(
            f"{checkpoint.location} lacks a lora_A or a lora_B. Save the adapter again."
        )
    weights = dict(_in_gguf_order(a, b, hp)) | whole
    tensors = {n: Tensor.deferred(n, w.shape, "F32", w.load) for n, w in weights.items()}
    saved = " ".join(map(str, optional(config, "modules_to_save", list[str]())))
    is_a_copy = re.search("embed|wte", saved) and not config.get("ensure_weight_tying")
    metadata = {
        "general.architecture": hp.architecture,
        "general.type": "adapter",
        "general.name": checkpoint.name,
        "adapter.type": "lora",
        "adapter.lora.alpha": _alpha(config),
        KEEPS_OUTPUT: True if is_a_copy else None,
        **_tokenizer_changes(checkpoint, base, whole.get(EMBEDDINGS)),
    }
    unread = (f"The parts of {checkpoint.location} that are not for the text model",) * bool(
        left_out
    )
    unread += tuple(_lost_tokens(checkpoint, base)) if EMBEDDINGS not in whole else ()
    file = GGUFFile(checkpoint.location, {}, lambda: tensors, made_from=checkpoint.files)
    return replace(file.with_metadata(metadata), unread=unread)


def _is_unchanged(weight: Weight, is_output: bool, base: GGUFFile) -> bool:
    """Whether each row is the base's own, but for the rounding of the base's type."""
    if base.is_remote or EMBEDDINGS not in base.tensors:
        return False
    tensor = base.tensors[OUTPUT if is_output and OUTPUT in base.tensors else EMBEDDINGS]
    if tensor.shape != weight.shape or not tensor.format:
        return False
    tolerance = max(4 * 2**-tensor.format.bits_per_weight, 0.01)
    ours, theirs = Matrix(tensor.blocks, tensor.type, tensor.shape[1], Budget(0)), weight.load()
    for start in range(0, len(theirs), 4096):
        rows = theirs[start : start + 4096].astype(np.float32)
        distances = np.linalg.norm(rows - ours.rows(slice(start, start + 4096)), axis=1)
        if (distances > tolerance * np.linalg.norm(rows, axis=1)).any():
            return False
    return True


def _check_supported(config: Config, location: str) -> None:
    used = [name for name in _UNSUPPORTED if config.get(name)]
    if config.get("peft_type", "LORA") != "LORA":
        used.append(f"peft_type {config['peft_type']!r:.40}")
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        used.append(f"init_lora_weights {start!r:.40}, which changes the base too")
    if used:
        raise UnsupportedError(
            f"{location} has {used[0]}, and llmlab runs plain LoRA only. {MERGE}"
        )


def _alpha(config: Config) -> float:
    return required(config, "lora_alpha", float) or 1.0  # in GGUF, 0 means that there is none


def _scaled(weight: Weight, config: Config, module: str, half: str) -> Weight:
    """GGUF has one alpha, and scales by alpha / rank. Whatever else PEFT scales by goes into B."""
    if len(weight.shape) != 2:
        raise UnsupportedError(
            f"llmlab cannot apply a LoRA to {module}, which is no matrix. {MERGE}"
        )
    if half == "A":
        return weight
    patterns, rank = optional(config, "alpha_pattern", dict[str, Any]()), weight.shape[1]
    try:  # the patterns come from a file, so they get a time limit
        keys = [key for key in patterns if regex.match(rf"(.*\.)?({key})$", module, timeout=1)]
    except (regex.error, TimeoutError) as error:
        raise FileError(f"The adapter's alpha_pattern cannot be matched: {error}.") from None
    alpha = required(patterns, keys[0], float) if keys else required(config, "lora_alpha", float)
    factor = alpha / _alpha(config) * (math.sqrt(rank) if config.get("use_rslora") else 1)
    return weight.then(lambda b: b.astype(np.float32) * factor)


def _renamed(weights: Weights, hp: Hyperparameters, location: str) -> dict[str, Weight]:
    own = [recipe.names for recipe in RECIPES.values() if recipe.architecture == hp.architecture]
    names = {old: new for each in own or [_OTHER_NAMES] for old, new in each.items()}
    if not hp.count("expert_count"):  # then Granite's shared network is the only one
        names = {old: new.removesuffix("_shexp") for old, new in names.items()}
    try:
        return Recipe(architecture=hp.architecture, names=names, metadata=dict).renamed(weights)
    except UnsupportedError as error:
        raise MisfitError(
            f"{str(error).partition('. If')[0].replace('The checkpoint', location)}. Load it "
            "over the model that "
            f"it was trained on. If this is that model: {MERGE}"
        ) from None


def _in_gguf_order(a: Weights, b: Weights, hp: Hyperparameters) -> Named:
    """Where conversion reorders a matrix's rows, B's rows follow. Where its columns, A's do."""
    orders = {}
    if hp.architecture.startswith("qwen35"):
        sizes = (hp.size(f"ssm.{name}") for name in ("group_count", "time_step_rank", "state_size"))
        orders = qwen35.head_orders(*sizes)
    for whole_name, down in a.items():
        for name, up in with_gates_apart({whole_name: b[whole_name]}):
            part = part_of(name)
            if part in ("attn_q", "attn_k") and hp.architecture in _INTERLEAVED:
                up = up.then(partial(llama.interleave_halves, width=hp.head_dim))
            elif part == "ssm_out" and orders:
                down = down.then(partial(np.take, indices=orders[part], axis=1))
            elif part in orders:
                up = up.then(partial(np.take, indices=orders[part], axis=0))
            yield f"{name}.lora_a", down.rearranged(np.transpose) if name == EMBEDDINGS else down
            yield f"{name}.lora_b", up


def _new_tokens(checkpoint: Checkpoint, base: GGUFFile) -> dict[int, Mapping[str, Any]]:
    """The tokens that its tokenizer has, and the base's has not."""
    texts = optional(base.metadata, PREFIX + "tokens", list[str]())
    with trusting_layout(checkpoint):
        added = dict(added_tokens(checkpoint, checkpoint.optional_json("tokenizer_config.json")))
        return {
            id: token
            for id, token in added.items()
            if token["content"] not in (text := "".join(texts[id : id + 1]), text.replace(" ", "▁"))
        }


def _lost_tokens(checkpoint: Checkpoint, base: GGUFFile) -> Iterator[str]:
    if new := [token["content"] for token in _new_tokens(checkpoint, base).values()]:
        yield f"The new tokens of {checkpoint.location} ({', '.join(new[:4])}), which have no embeddings"


def _tokenizer_changes(
    checkpoint: Checkpoint, base: GGUFFile, embeddings: Weight | None
) -> dict[str, Any]:
    """The keys in which the tokenizer that was saved with it differs from the base's."""
    keys = template_metadata(checkpoint)
    texts = list(optional(base.metadata, PREFIX + "tokens", list[str]()))
    if embeddings:
        rows, normal = embeddings.shape[0], [TokenType.NORMAL.value] * len(texts)
        spare = range(len(texts), rows)
        types = [
            *base.metadata.get(PREFIX + "token_type", normal),
            *[TokenType.UNUSED.value] * len(spare),
        ]
        texts += [f"[PAD{id}]" for id in spare]
        for id, token in _new_tokens(checkpoint, base).items():
            if 0 <= id < rows:
                texts[id], types[id] = token["content"], added_type(token).value
        lists: dict[str, list[Any]] = {"tokens": texts, "token_type": types}
        if scores := base.metadata.get(PREFIX + "scores"):
            lists["scores"] = [*scores, *[0.0] * len(spare)]
        # transformers has no rows for a padded vocabulary's end, once it has been resized.
        keys |= {PREFIX + name: items[:rows] for name, items in lists.items()}
    eos = checkpoint.optional_json("tokenizer_config.json").get("eos_token")
    if (eos := eos.get("content") if isinstance(eos, dict) else eos) in texts:
        keys[PREFIX + "eos_token_id"] = texts.index(eos)
    return {key: value for key, value in keys.items() if value != base.metadata.get(key)}
