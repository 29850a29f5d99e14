"""Headers to diagnose, with vocabularies that are written out by hand."""

import llmlab
from llmlab.gguf import GGUFFile
from llmlab.templates.template import FORMATS, named
from llmlab.tokenizer.bpe import spell
from tests import tiny

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
CHATML = "<|endoftext|> <|im_start|> <|im_end|>"
LLAMA3 = (
    "<|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>"
)
ASK = [{"role": "user", "content": "Hi"}]


def header(
    template=tiny.CHATML, control=CHATML, user="", normal="", architecture="llama", name="m", **keys
):
    """Markers are given with spaces between them, and roles by their text, as in eos="</s>"."""
    kinds = ((control, CONTROL), (user, USER_DEFINED), (normal, NORMAL))
    entries = [(text, type) for texts, type in kinds for text in texts.split()]
    entries += [(spell(bytes([byte])), NORMAL) for byte in range(256)]
    entries += [(merge.replace(" ", ""), NORMAL) for merge in tiny.MERGES]
    texts = [text for text, _ in entries]
    keys = {"bos": texts[0], "eos": texts[len(control.split()) - 1]} | keys
    roles = {r: keys.pop(r) for r in ("bos", "eos", "eot", "eom", "padding") if r in keys}
    keys |= {f"{role}_token_id": texts.index(text) for role, text in roles.items()}
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": texts, "merges": tiny.MERGES} | keys
    keys["token_type"] = [type for _, type in entries]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": architecture, "general.name": name}
    metadata["tokenizer.chat_template"] = (
        named(template).source if template in FORMATS else template
    )
    return llmlab.Model(GGUFFile("m.gguf", {}, dict).with_metadata(metadata))


def llama3(template="llama3", **changes):
    return header(
        template, **{"control": LLAMA3, "eos": "<|eot_id|>", "add_bos_token": True} | changes
    )


def faults(subject, *arguments, **options):
    """The errors and warnings, as {code: severity}."""
    findings = llmlab.diagnose(subject, *arguments, **options).findings
    return {f.code: f.severity for f in findings if f.severity != "info"}


def finding(code, subject, *arguments, **options):
    """The first with this code, of any severity, or None."""
    findings = llmlab.diagnose(subject, *arguments, **options).findings
    return next((f for f in findings if f.code == code), None)


def chatml(old, new):
    assert old in tiny.CHATML
    return tiny.CHATML.replace(old, new)
