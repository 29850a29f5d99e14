"""What a format does beside formatting, which would make a comparison of formats unfair."""

import re
from collections.abc import Iterator

from llmlab.checks import some_of
from llmlab.model import Model
from llmlab.prompts.prompt import Prompt
from llmlab.templates.probe import spelled_in, turn_markers

MOST_LABEL_WORDS = 4  # a format's own labels, such as "system" and "user", come to no more


def unlike_things(prompt: Prompt, model: Model) -> Iterator[str]:
    """`model` has its own template, and `prompt` may have another."""
    own = [(s, prompt.text[s.start : s.end]) for s in prompt.spans]
    last = max((s.start for s, _ in own if ".content" in (s.path or "")), default=0)
    written = "".join(" " if span.path else text for span, text in own)
    opening = "".join(text for span, text in own if not span.path and span.end <= last)
    for _, marker in spelled_in(opening):
        opening = opening.replace(marker, "\n")
    if added := [line for line in opening.splitlines() if len(line.split()) > MOST_LABEL_WORDS]:
        yield f"This format adds text of its own: {added[0].strip()!r:.80}."
    vocabulary = model.tokenizer.vocabulary
    if absent := [marker for marker in turn_markers(written) if marker not in vocabulary.ids]:
        yield f"The vocabulary lacks its markers {some_of(absent, 4)}, so they are read as text."
    bos, template = vocabulary.role_text("bos"), prompt.template
    opens_turns = bos and re.search(re.escape(bos), "".join(model.templates.values()))
    writes_bos = template and "bos_token" in template.variables and bos not in template.source
    if opens_turns and writes_bos and prompt.text.startswith(bos):
        yield f"It starts with this model's BOS, {bos}, which opens a turn in the model's own format."
