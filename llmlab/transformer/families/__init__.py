"""The families that llmlab runs, by the value of `general.architecture`."""

from llmlab.errors import UnsupportedError
from llmlab.transformer.families.llama import LLAMA
from llmlab.transformer.family import Family

FAMILIES = {"llama": LLAMA}


def find_family(architecture: str) -> Family:
    if architecture not in FAMILIES:
        raise UnsupportedError(
            f"llmlab cannot run the architecture {architecture!r}; it runs {', '.join(FAMILIES)}. "
            "The file's metadata, tokenizer and template still work."
        )
    return FAMILIES[architecture]
