"""What a template got wrong without failing. Each would otherwise be a bad prompt in silence."""

import re
from collections.abc import Iterator, Sequence

from llmlab.checks import some_of
from llmlab.engine.bodies import ignored_settings
from llmlab.engine.prompt import Chat
from llmlab.templates.environment import READS_REASONING, REASONING
from llmlab.templates.messages import Message
from llmlab.templates.rendered import Rendered


def oversights(chat: Chat, rendered: Rendered) -> Iterator[str]:
    template = chat.template
    yield from (f"{each.why} {each.fix}" for each in ignored_settings(chat))
    yield from _left_out(chat.messages, rendered, template.source)
    own = (rendered.text[s.start : s.end] for s in rendered.spans if not (s.path or s.computed))
    if "\n" not in template.source.strip() and any("\\n" in text for text in own):
        yield (
            "The template writes a backslash and an n, not a newline. "
            "If it was copied out of a JSON file, give that file itself."
        )


def _left_out(messages: Sequence[Message], rendered: Rendered, source: str) -> Iterator[str]:
    paths = {span.path for span in rendered.spans if span.path}
    shown = {field for path in paths for field in re.findall(r"messages\[\d+\]\.\w+", path)}
    unknown = "".join(rendered.text[s.start : s.end] for s in rendered.spans if s.computed)

    def lacking(*names: str) -> list[str]:
        """The messages that have such a field, of which no part came out."""
        return [
            f"messages[{index}]"
            for index, message in enumerate(messages)
            if not any(f"messages[{index}].{name}" in shown for name in names)
            and (words := _words([message.get(name) for name in names]))
            and not words & set(re.findall(r"\w+", unknown.lower()))
        ]

    if lost := lacking("tool_calls"):
        yield f"The template leaves the tool calls out of the prompt, in {some_of(lost, 4)}."
    if (lost := lacking("content")) and not any(field.endswith(".content") for field in shown):
        yield "The template prints no message's content. It should print messages[i].content."
    elif lost:
        yield f"The template leaves the content of {some_of(lost, 4)} out of the prompt."
    # One that does read reasoning may drop that of old turns, as its model was trained to.
    if (lost := lacking(*REASONING)) and not READS_REASONING.search(source):
        yield f"The template reads no reasoning, so that of {some_of(lost, 4)} is left out."


def _words(value: object) -> set[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name != "type"]
    if isinstance(value, list | tuple):
        return set().union(*map(_words, value))
    return set(re.findall(r"\w+", value.lower())) if isinstance(value, str) else set()
