"""The families that llmlab runs, by the value of `general.architecture`."""

from llmlab.errors import UnsupportedError
from llmlab.transformer.families import deepseek, gemma, gpt2, llama, phi, qwen, stablelm
from llmlab.transformer.family import Family

FAMILIES = {
    "llama": llama.LLAMA,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3moe": qwen.QWEN3_MOE,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "phi2": phi.PHI2,
    "phi3": phi.PHI3,
    "stablelm": stablelm.STABLELM,
    "gpt2": gpt2.GPT2,
    "deepseek2": deepseek.DEEPSEEK2,
}


def find_family(architecture: str) -> Family:
    if architecture not in FAMILIES:
        raise UnsupportedError(
            f"llmlab cannot run the architecture {architecture!r}; it runs {', '.join(FAMILIES)}. "
            "The file's metadata, tokenizer and template still work."
        )
    return FAMILIES[architecture]
