"""The exercises on the file and the prompt: GGUF, tokenizers and templates."""

import math
from collections.abc import Sequence

from llmlab.exercises.marking import Hint, exercise, is_number, is_text, is_whole, list_of
from llmlab.model import Model
from llmlab.prompts.prompt import Prompt
from llmlab.templates.template import Template
from llmlab.tokenizer.tokenizer import Tokenizer


@exercise("a number", is_number)
def embedding_share(share: float, model: Model) -> Hint:
    right = model.file.tensors["token_embd.weight"].size / model.file.parameters
    if abs(share - right) < 0.005:
        return None
    if abs(share / 100 - right) < 0.02:
        return "That looks like a percentage. Give a fraction, from 0 to 1."
    if not 0 <= share <= 1:
        return "Give a fraction, from 0 to 1."
    if abs(share - right) < 0.05:
        return "That is close. Work it out to two decimal places."
    return f"That is too {'small' if share < right else 'large'}. Start from the tensor's size."


@exercise("a number", is_number)
def cache_as_large_as_file(tokens: float, model: Model) -> Hint:
    weights = sum(tensor.nbytes for tensor in model.file.tensors.values())
    ratio = tokens / (weights / model.kv_size(1, "F16").total)
    if math.isclose(ratio, 1, rel_tol=0.02):  # the header may be counted or not
        return None
    if math.isclose(ratio, 2, rel_tol=0.02):
        return "That is twice too many. Each number in the cache takes two bytes."
    amount = "few" if ratio < 1 else "many"
    return f"That is too {amount}. Divide len(data) by the bytes that one token takes."


@exercise("two texts, such as ('a', 'b')", list_of(is_text, 2))
def texts_that_fuse(texts: Sequence[str], tokenizer: Tokenizer) -> Hint:
    left, right, both = (tokenizer.encode(t, add_special=False) for t in (*texts, "".join(texts)))
    if left + right == both:
        return "Those give the same ids either way. Try a cut that falls inside a token."
    return None


@exercise("a whole number", is_whole)
def tokens_of_a_number(count: int, tokenizer: Tokenizer) -> Hint:
    right = len(tokenizer.encode("314159265358", add_special=False))
    amount = "few" if count < right else "many"
    return None if count == right else f"That is too {amount}. Type such a number into the widget."


@exercise("a template's source, as text", is_text)
def template_of_lines(source: str) -> Hint:
    turns = [("system", "Be brief."), ("user", "Name a red fruit.")]
    for chat in (turns, turns[1:]):
        messages = [{"role": role, "content": content} for role, content in chat]
        wanted = "".join(f"{role}> {content}\n" for role, content in chat)
        if (text := Template(source).render(messages).text) != wanted:
            return f"It gives {text!r} where it should give {wanted!r}."
    return None


@exercise("a whole number", is_whole)
def template_overhead(overhead: int, prompt: Prompt) -> Hint:
    paths = [token.path or "" for token in prompt.tokens]
    content = sum(".content" in path for path in paths)
    if overhead == len(paths) - content:
        return None
    if overhead == paths.count(""):
        return "Those are the template's own. A role is not content either, so count it too."
    if overhead == content:
        return "Those are the content. Count the others."
    amount = "few" if overhead < len(paths) - content else "many"
    return f"That is too {amount}. Each token's path says where it came from."
