"""Tokens that llama.cpp recognises by their spelling, whatever the file says of them.

The spellings are facts of the format, from `src/llama-vocab.cpp` in llama.cpp.
"""

from collections.abc import Mapping

from llmlab.tokenizer.token import TokenType

END_OF_GENERATION = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>",
    "<|flush|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "</s>",
    "<eos>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[",
    "<｜end▁of▁sentence｜>", "<|eot|>", "<|ifm|im_end|>",
)  # fmt: skip

# The fill-in-the-middle roles of code models. A spelling counts only if the file names no token.
FILL_IN = {
    "fim_pre": (
        "<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>",
        "<|code_prefix|>", "<|prefix|>",
    ),
    "fim_suf": (
        "<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>",
        "<|code_suffix|>", "<|suffix|>",
    ),
    "fim_mid": (
        "<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>",
        "<|code_middle|>", "<|middle|>",
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}  # fmt: skip

STOPPING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
ALWAYS_PRINTED = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")  # gpt-oss


def recognise(
    ids: Mapping[str, int], declared: Mapping[str, int]
) -> tuple[frozenset[int], dict[int, TokenType]]:
    """The ids that end generation, and the tokens whose type is overruled.

    `ids` is the vocabulary, and `declared` the file's own id for each role, such as "eos".
    """
    guessed = {
        role: found[0]
        for role, spellings in FILL_IN.items()
        if role not in declared and (found := [ids[text] for text in spellings if text in ids])
    }
    roles = {**guessed, **declared}
    enders = {ids[text] for text in END_OF_GENERATION if text in ids}
    stops = enders | {roles[role] for role in STOPPING_ROLES if role in roles}
    types = dict.fromkeys([*enders, *guessed.values()], TokenType.CONTROL)
    types |= {ids[text]: TokenType.USER_DEFINED for text in ALWAYS_PRINTED if text in ids}

    def has(*spellings: str) -> bool:
        return any(text in ids for text in spellings)

    # In gpt-oss, <|end|> closes one part of a reply, and more parts follow.
    if has("<|end|>") and has("<|call|>", "<|calls|>") and has("<|return|>", "<|flush|>"):
        stops.remove(ids["<|end|>"])
        types[ids["<|end|>"]] = TokenType.USER_DEFINED
    # In Gemma 4, </s> is only the HTML tag.
    if has("</s>") and has("<|tool_response>", '<rfl:parameter name="'):
        stops.remove(ids["</s>"])
        types[ids["</s>"]] = TokenType.NORMAL
    return frozenset(stops), types
