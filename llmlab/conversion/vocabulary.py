"""A checkpoint's tokenizer and chat template as GGUF metadata, and what GGUF has no key for."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from llmlab.checks import required, some_of
from llmlab.conversion.checkpoint import Checkpoint
from llmlab.conversion.tokens import UNKNOWN_PRETOKENIZER, added_tokens, steps_of, token_keys
from llmlab.errors import FileError, UnsupportedError, warn
from llmlab.files import read_text
from llmlab.gguf import GGUFFile
from llmlab.habits import NOT_CARRIED, Habits
from llmlab.parsing.declared import RESPONSE_TEMPLATE_KEY
from llmlab.tokenizer.specials import find_specials
from llmlab.tokenizer.vocabulary import PREFIX, Vocabulary, read_vocabulary

TEMPLATE_KEY = "tokenizer.chat_template"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_ADDS = ("add_bos_token", "add_eos_token")
# GLM ends a reply with the next turn's header. llama.cpp's converter knows these by their spelling.
_GLM_ENDS = {"eot_token_id": "<|user|>", "eom_token_id": "<|observation|>"}
_GLM_TYPES = ("glm4_moe", "glm4v_moe", "glm_moe_dsa")


def tokenizer_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = {
        name: value
        for file in ("special_tokens_map.json", "tokenizer_config.json")
        for name, value in checkpoint.optional_json(file).items()
        if value is not None
    }
    with trusting_layout(checkpoint):
        keys = token_keys(checkpoint, settings)
        keys |= _roles(checkpoint, settings, keys["tokens"])
        keys |= _added_around(checkpoint, settings, keys)
    if keys["model"] == "llama" and isinstance(settings.get("add_prefix_space"), bool):
        keys["add_space_prefix"] = settings["add_prefix_space"]
    metadata = {PREFIX + key: value for key, value in keys.items()}
    with suppress(FileError):  # the tokenizer will say so, when it is used
        metadata |= with_stop_ids(metadata, checkpoint.stop_ids)
    return metadata


def habits_of(checkpoint: Checkpoint) -> Habits:
    with trusting_layout(checkpoint):
        added = dict(added_tokens(checkpoint, checkpoint.optional_json("tokenizer_config.json")))
        flagged = {
            name: frozenset(id for id, token in added.items() if token.get(name))
            for name in ("lstrip", "rstrip", "single_word")
        }
        normalizers, cutters = (
            steps_of(checkpoint.tokenizer.get(name)) for name in ("normalizer", "pre_tokenizer")
        )
        schemes = [s.get("prepend_scheme", "always") for s in cutters if s["type"] == "Metaspace"]
        return Habits(
            checkpoint.stop_ids,
            nfc=any(step["type"] == "NFC" for step in normalizers),
            space_prefix=next((scheme for scheme in schemes if scheme != "never"), None),
            lstrip=flagged["lstrip"],
            rstrip=flagged["rstrip"],
            single_word=flagged["single_word"],
        )


def template_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    with trusting_layout(checkpoint):
        named = _templates(checkpoint)
        declared = checkpoint.optional_json("tokenizer_config.json").get("response_template")
    metadata = {TEMPLATE_KEY: named.pop("default")} if "default" in named else {}
    metadata |= {RESPONSE_TEMPLATE_KEY: json.dumps(declared)} if declared else {}
    metadata |= {f"{TEMPLATE_KEY}.{name}": source for name, source in named.items()}
    return metadata | ({"tokenizer.chat_templates": list(named)} if named else {})


def _roles(
    checkpoint: Checkpoint, settings: Mapping[str, Any], tokens: list[str]
) -> dict[str, int]:
    """The ids of BOS, EOS, UNK and PAD. As in llama.cpp's converter, the tokenizer overrides config.json."""
    # The pad token may be named in two more places.
    texts = {"pad_token": (checkpoint.tokenizer.get("padding") or {}).get("pad_token"), **settings}
    ids = {"pad_token_id": checkpoint.generation_config.get("pad_token_id")}
    ids |= {name: id for name, id in checkpoint.config.items() if id is not None}
    roles = {}
    for role, name in _ROLES.items():
        text, id = texts.get(f"{role}_token"), ids.get(f"{role}_token_id")
        text = text["content"] if isinstance(text, dict) else text
        if text in tokens:
            id = tokens.index(text)
        elif isinstance(id, list):
            id = id[0]
        if id is not None and 0 <= id < len(tokens):
            roles[f"{name}_token_id"] = id
    if checkpoint.model_type.startswith(_GLM_TYPES):
        roles |= {key: tokens.index(text) for key, text in _GLM_ENDS.items() if text in tokens}
    return roles


def with_stop_ids(metadata: Mapping[str, Any], stop_ids: frozenset[int]) -> dict[str, int]:
    """Put stop ids that llama.cpp would miss under the EOT and EOM keys, where those are free."""
    vocabulary = read_vocabulary(metadata)
    lacking = sorted(stop_ids.intersection(range(len(vocabulary.texts))) - vocabulary.stop_ids)
    free = [key for role in ("eot", "eom") if (key := f"{PREFIX}{role}_token_id") not in metadata]
    return dict(zip(free, lacking, strict=False))


def _added_around(
    checkpoint: Checkpoint, settings: Mapping[str, Any], keys: Mapping[str, Any]
) -> dict[str, Any]:
    """Whether BOS goes before a text, and EOS after it.

    As in transformers, tokenizer.json's post-processor decides, and the settings only if there is
    no such file.
    """
    flags = {key: settings[key] for key in _ADDS if isinstance(settings.get(key), bool)}
    if not checkpoint.tokenizer:
        return flags
    found: dict[str, Any] = {}
    for role, added in zip(("bos", "eos"), _post_processed(checkpoint.tokenizer), strict=True):
        flag, id_key = f"add_{role}_token", f"{role}_token_id"
        if added and id_key not in keys:
            found[id_key] = keys["tokens"].index(added[0])
        id = found.get(id_key, keys.get(id_key))
        found[flag] = id is not None and keys["tokens"][id] in added
        if added and (not found[flag] or len(added) > 1):
            warn(
                f"transformers adds {' '.join(added)} to every text, but a GGUF can add only its "
                f"{role.upper()}. Text that does not go through the template gets other ids here."
            )
        elif flags.get(flag, found[flag]) != found[flag]:
            warn(
                f"{flag} in tokenizer_config.json is ignored, as in transformers: tokenizer.json "
                f"{'adds' if found[flag] else 'does not add'} {role.upper()}. llama.cpp's converter "
                "would go by tokenizer_config.json, so make the two agree."
            )
    return found


def _post_processed(tokenizer: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The tokens that the post-processor puts before a text, and those that it puts after."""
    processor = tokenizer.get("post_processor") or {}
    for step in processor.get("processors", [processor]):
        if "cls" in step:  # BERT's and RoBERTa's, which give a token and its id
            return [step["cls"][0]], [step["sep"][0]]
        if "single" in step:
            layout = [item.get("SpecialToken", {}).get("id") for item in step["single"]]
            text = layout.index(None)
            return layout[:text], layout[text + 1 :]
    return [], []


def _templates(checkpoint: Checkpoint) -> dict[str, Any]:
    """The chat templates by name. As in transformers, chat_template.jinja overrides all those in JSON."""
    named = {name: read_text(path) for name, path in checkpoint.template_files.items()}
    if "default" in named:
        return named
    given = checkpoint.optional_json("tokenizer_config.json").get("chat_template")
    given = given or checkpoint.optional_json("chat_template.json").get("chat_template") or []
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    return ({"default": given} if isinstance(given, str) else dict(given)) | named


@contextmanager
def trusting_layout(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise FileError(
            f"The tokenizer files of {checkpoint.name} are not as transformers writes them "
            f"({error!r}). Save them again with save_pretrained."
        ) from error


def check_tokenizer(checkpoint: Checkpoint, metadata: Mapping[str, Any]) -> None:
    """Refuse a tokenizer whose GGUF would give wrong ids, or that has more tokens than embeddings."""
    vocabulary = read_vocabulary(metadata)
    if vocabulary.model in ("t5", "bert") or vocabulary.pre.startswith(UNKNOWN_PRETOKENIZER):
        raise UnsupportedError(
            "This tokenizer cuts or rewrites text in a way that llmlab knows no GGUF name for, "
            "so a converted file would give wrong ids."
        )
    if len(vocabulary.texts) > (rows := required(checkpoint.config, "vocab_size", int)):
        raise FileError(
            f"The tokenizer has {len(vocabulary.texts):,} tokens, but vocab_size is {rows:,}. After "
            "adding tokens, call resize_token_embeddings and save the model again."
        )


def fit_to_write(file: GGUFFile) -> GGUFFile:
    """Refuse to save a checkpoint that would lose its template or a stop id. Record any other loss."""
    if (habits := file.habits) is None:
        return file
    if habits.template_problem:
        raise UnsupportedError(
            f"Not written, since the template would be lost. {habits.template_problem}"
        )
    vocabulary = read_vocabulary(file.metadata)
    stop_ids = habits.stop_ids.intersection(range(len(vocabulary.texts)))
    if lost := sorted(stop_ids - vocabulary.stop_ids):
        raise UnsupportedError(
            f"transformers stops on the ids {sorted(stop_ids)}, and GGUF has no key left for "
            f"{lost}, so the file might not stop. Take the ids that do not end a reply out of "
            "eos_token_id in generation_config.json."
        )
    differences = list(_differences(habits, vocabulary, file.metadata))
    for difference in differences:
        warn(f"{file.location}: {difference}")
    return file.with_metadata({NOT_CARRIED: differences} if differences else {})


def _differences(
    habits: Habits, vocabulary: Vocabulary, metadata: Mapping[str, Any]
) -> Iterator[str]:
    ending = "GGUF cannot say so, and the ids of such a text differ from transformers'."
    if habits.nfc:
        yield f"The tokenizer joins accents to their letters (NFC). {ending}"
    if habits.space_prefix == "first":
        yield f"The tokenizer puts no space after a special token. {ending}"
    by_name = find_specials(vocabulary, metadata)  # llama.cpp knows a few models' ways
    for name, ids, carried in (
        ("lstrip", habits.lstrip, {each.id for each in by_name if each.swallows_before}),
        ("rstrip", habits.rstrip, {each.id for each in by_name if each.swallows_after}),
        ("single_word", habits.single_word, set()),
    ):
        if texts := [vocabulary.texts[id] for id in sorted(ids - carried)]:
            yield f"The tokenizer has {name} on {some_of(texts, 4)}. {ending}"
