"""What a checkpoint's tokenizer does that GGUF has no key for."""

from collections.abc import Iterator, Mapping
from typing import Any

from llmlab.checks import some_of
from llmlab.errors import UnsupportedError, warn
from llmlab.gguf import GGUFFile
from llmlab.habits import Habits
from llmlab.tokenizer.specials import find_specials
from llmlab.tokenizer.vocabulary import PREFIX, Vocabulary, read_vocabulary

NOT_CARRIED = "llmlab.not_carried"


def with_stop_ids(metadata: Mapping[str, Any], stop_ids: frozenset[int]) -> dict[str, int]:
    """The keys that make llama.cpp stop on more of these. Beside EOS, it has just two to spare."""
    vocabulary = read_vocabulary(metadata)
    lacking = sorted(stop_ids.intersection(range(len(vocabulary.texts))) - vocabulary.stop_ids)
    free = [key for role in ("eot", "eom") if (key := f"{PREFIX}{role}_token_id") not in metadata]
    return dict(zip(free, lacking, strict=False))


def fit_to_write(file: GGUFFile) -> GGUFFile:
    """A checkpoint as its GGUF must be: able to stop, and naming whatever else it has lost."""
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
