"""What a template got wrong without failing. Each would otherwise be a bad prompt in silence."""

from collections.abc import Iterator

from llmlab.engine.prompt import Chat
from llmlab.templates.normalising import Messages
from llmlab.templates.rendered import Rendered

RENDER_OPTIONS = {"continue_final_message"}


def oversights(chat: Chat, messages: Messages, rendered: Rendered) -> Iterator[str]:
    template = chat.template
    if ignored := sorted(chat.variables.keys() - template.variables - RENDER_OPTIONS):
        read = ", ".join(sorted(template.variables))
        yield f"The template ignores {', '.join(ignored)}. It reads: {read}."
    if any(m.get("tool_calls") for m in messages) and not _may_show(rendered, ".tool_calls"):
        yield "The template leaves the tool calls out of the prompt."
    has_text = any(isinstance(m["content"], str) and m["content"].strip() for m in messages)
    if has_text and not _may_show(rendered, ".content"):
        yield "The template prints no message's content. It should print messages[i].content."
    own = (rendered.text[s.start : s.end] for s in rendered.spans if not (s.path or s.computed))
    if "\n" not in template.source.strip() and any("\\n" in text for text in own):
        yield (
            "The template writes a backslash and an n, not a newline. "
            "If it was copied out of a JSON file, give that file itself."
        )


def _may_show(rendered: Rendered, field: str) -> bool:
    return any(span.computed or field in (span.path or "") for span in rendered.spans)
