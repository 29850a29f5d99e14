"""From messages to a prompt: what llama.cpp does before and after the template."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llmlab.engine.origins import check_not_forged, spellings, tokens_with_origins, typed_by_user
from llmlab.engine.oversights import RENDER_OPTIONS, oversights
from llmlab.engine.prompt import Chat, Prompt
from llmlab.engine.template_stops import forging_markers, template_stops
from llmlab.errors import InputError, gathering_warnings, warn
from llmlab.templates.merged import unmerged
from llmlab.templates.normalising import Messages, normalised, suited_content
from llmlab.templates.rendered import Rendered
from llmlab.tokenizer.tokenizer import described

if TYPE_CHECKING:
    from llmlab.engine.model import Model


def make_prompt(model: "Model", chat: Chat) -> Prompt:
    with gathering_warnings() as notes:
        prompt = _prompt(model, chat)
    for note in notes:
        warn(note)
    return replace(prompt, notes=tuple(notes))


def _prompt(model: "Model", chat: Chat) -> Prompt:
    tokenizer, template = model.tokenizer, chat.template
    messages = normalised([dict(message) for message in chat.messages], template)
    rendered = _render(model, chat, messages)
    if len(messages) < len(chat.messages):
        system = suited_content(chat.messages[0].get("content", ""), "messages[0]", template)
        rendered = unmerged(rendered, system, messages[0]["content"])
    for oversight in oversights(chat, rendered):
        warn(oversight)
    variables = {name: v for name, v in chat.variables.items() if name not in RENDER_OPTIONS}
    markers, dropped = forging_markers(template, tokenizer), list[str]()
    guarded = frozenset() if chat.parse_special else markers
    tokens = tokens_with_origins(rendered, tokenizer, guarded, dropped.append)
    for character in dropped:
        warn(f"The vocabulary cannot spell {described(character)}, so these tokens lack it.")

    def render_with(change: Callable[[Any], Any]) -> Rendered:
        inputs = {n: v if n.endswith("_token") else change(v) for n, v in chat.variables.items()}
        with gathering_warnings():
            return _render(model, replace(chat, variables=inputs), change(messages))

    check_not_forged(tokens, rendered, guarded, tokenizer, render_with)
    return Prompt(
        text=rendered.text,
        tokens=tokens,
        chat=chat,
        model=model,
        spans=rendered.spans,
        spellings=tuple(spellings(rendered, tokenizer, markers, chat.parse_special)),
        dropped="".join(dropped),
        stops=template_stops(template, tokenizer, variables),
    )


def render_chat(model: "Model", chat: Chat) -> Rendered:
    """The prompt's text alone, with no warnings."""
    with gathering_warnings():
        return _render(model, chat, normalised([dict(m) for m in chat.messages], chat.template))


def _render(model: "Model", chat: Chat, messages: Messages) -> Rendered:
    vocabulary = model.tokenizer.vocabulary
    bos, eos = vocabulary.role_text("bos"), vocabulary.role_text("eos")
    variables = {"bos_token": bos, "eos_token": eos, **chat.variables}
    if "continue_final_message" not in variables:
        variables["continue_final_message"] = chat.add_generation_prompt and _ends_in_reply(
            messages
        )
    rendered = chat.template.render(messages, chat.add_generation_prompt, now=chat.now, **variables)
    # Where the tokenizer adds these itself, the template's would be a second one.
    text = rendered.text
    start = len(bos) if vocabulary.add_bos and text.startswith(bos) else 0
    end = len(text.removesuffix(eos)) if vocabulary.add_eos else len(text)
    if not chat.parse_special:  # then a message's own text is no marker
        start = 0 if typed_by_user(rendered, 0, start) else start
        end = len(text) if typed_by_user(rendered, end, len(text)) else end
    return rendered if (start, end) == (0, len(text)) else rendered.part(start, end)


def _ends_in_reply(messages: Messages) -> bool:
    """Asked to answer its own message, the model goes on with it, as in llama-server."""
    replies = [m["role"] == "assistant" and not m.get("tool_calls") for m in messages[-2:]]
    if replies == [True, True]:
        raise InputError(
            "The last two messages are both the assistant's. Only one can be continued."
        )
    return replies[-1:] == [True]
