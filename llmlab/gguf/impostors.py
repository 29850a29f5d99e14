"""Naming a file that was taken for a GGUF and is something else."""

import re

_AGAIN = "Download it again from the direct link: on Hugging Face, one with /resolve/, not /blob/."
_CONVERT = "Give the folder that holds config.json and the safetensors weights."
_TEXT = rb"(?:\xef\xbb\xbf)?\s*"

_SIGNS = {
    rb"version https://git-lfs": "is a git-lfs pointer, not the model. Run `git lfs pull` in its folder.",
    rb"lmgg|fmgg|tjgg|algg": "is in the old GGML/GGJT format, which GGUF replaced. Get a GGUF of the model.",
    rb"PK\x03\x04|\x80[\x02-\x05]": "is a PyTorch pickle or a zip archive. A pickle can run code, so "
    f"llmlab never opens one. {_CONVERT}",
    rb'.{4}\0{4}\{\s*"': f"is a safetensors file, which holds weights alone. {_CONVERT}",
    _TEXT + rb"<": f"is an HTML or XML page, not a model. {_AGAIN}",
    _TEXT + rb"[{\[]": "is JSON, not a model. If it is a config.json, give its folder. If it is "
    "a server's error reply, download the model again.",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": "is a compressed archive. Unpack it first.",
    rb"\0{16}": "begins with zeros, as a download does before its data arrives. Let it finish.",
    rb"[ -~\s]{8,}\Z": f"is text, such as a server's error reply, and not a model. {_AGAIN}",
}  # fmt: skip


def identify(start: bytes) -> str:
    """What a file that begins with these bytes is, as the end of a sentence."""
    for sign, verdict in _SIGNS.items():
        if re.match(sign, start, re.DOTALL):
            return verdict
    return "is not a GGUF file: it does not begin with the letters GGUF. Check the name."
