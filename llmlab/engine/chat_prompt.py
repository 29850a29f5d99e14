"""From messages to a prompt: what llama.cpp does before and after the template."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llmlab.checks import check_names
from llmlab.engine import llama_cpp_chat as llama_cpp
from llmlab.engine.forging import forging_markers
from llmlab.engine.origins import check_not_forged, spellings, tokens_with_origins, typed_by_user
from llmlab.engine.oversights import oversights
from llmlab.engine.prompt import Chat, Prompt
from llmlab.engine.template_stops import template_stops
from llmlab.errors import InputError, gathering_warnings, warn
from llmlab.templates.environment import LLAMA_CPP, TRANSFORMERS
from llmlab.templates.messages import text_of
from llmlab.templates.normalising import Messages, normalised
from llmlab.templates.rendered import Rendered
from llmlab.templates.template import Template
from llmlab.tokenizer.tokenizer import described

if TYPE_CHECKING:
    from llmlab.engine.model import Model


def make_prompt(model: "Model", chat: Chat) -> Prompt:
    with gathering_warnings() as notes:
        prompt = _prompt(model, chat)
    for note in notes:
        warn(note)
    if chat.engine == LLAMA_CPP:  # these are no fault of the request's, so they are not warnings
        notes += (f"Not checked: {doubt}." for doubt in llama_cpp.doubts(chat.messages))
    return replace(prompt, notes=tuple(notes))


def _prompt(model: "Model", chat: Chat) -> Prompt:
    tokenizer, template = model.tokenizer, _template(chat)
    rendered = _render(model, chat)
    for oversight in oversights(chat, rendered):
        warn(oversight)
    variables = {n: v for n, v in chat.variables.items() if n != "continue_final_message"}
    markers, dropped = forging_markers(template, tokenizer, variables), list[str]()
    guarded = frozenset() if chat.parse_special else markers
    tokens = tokens_with_origins(
        rendered, tokenizer, guarded, dropped.append, chat.engine != TRANSFORMERS
    )
    for character in dropped:
        warn(f"The vocabulary cannot spell {described(character)}, so these tokens lack it.")

    def render_with(change: Callable[[Any], Any]) -> Rendered:
        inputs = {n: v if n.endswith("_token") else change(v) for n, v in chat.variables.items()}
        with gathering_warnings():
            return _render(model, replace(chat, variables=inputs), change)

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
        return _render(model, chat)


def _template(chat: Chat) -> Template:
    return llama_cpp.template_for(chat.template) if chat.engine == LLAMA_CPP else chat.template


def _render(
    model: "Model", chat: Chat, change: Callable[[Any], Any] = lambda same: same
) -> Rendered:
    """`change` is applied to the messages, just before the template gets them."""
    vocabulary, template = model.tokenizer.vocabulary, _template(chat)
    bos, eos = vocabulary.role_text("bos"), vocabulary.role_text("eos")
    messages = [dict(message) for message in chat.messages]
    variables: dict[str, Any] = {
        "bos_token": bos,
        "eos_token": eos,
        **chat.variables,
        "now": chat.now,
    }
    opens = chat.add_generation_prompt
    if chat.engine == TRANSFORMERS:  # which changes nothing, and adds no BOS afterwards
        others = {f"{r}_token": text for r in ("pad", "unk") if (text := vocabulary.role_text(r))}
        variables = others | variables
        return template.render(change(messages), opens, **variables)
    if chat.engine == LLAMA_CPP:
        rendered = _as_llama_server(messages, opens, variables, template, change)
    else:
        messages = normalised(messages, template)
        variables.setdefault("continue_final_message", opens and _ends_in_reply(messages))
        rendered = template.render(change(messages), opens, **variables)
    # Where the tokenizer adds these itself, the template's would be a second one.
    text = rendered.text
    start = len(bos) if vocabulary.add_bos and text.startswith(bos) else 0
    end = len(text.removesuffix(eos)) if vocabulary.add_eos else len(text)
    if not chat.parse_special:  # then a message's own text is no marker
        start = 0 if typed_by_user(rendered, 0, start) else start
        end = len(text) if typed_by_user(rendered, end, len(text)) else end
    return rendered if (start, end) == (0, len(text)) else rendered.part(start, end)


def _as_llama_server(
    messages: Messages,
    opens: bool,
    given: dict[str, Any],
    template: Template,
    change: Callable[[Any], Any],
) -> Rendered:
    """It takes a last reply as the start of its own, even if told not to open a turn."""
    part = given.pop("continue_final_message", False) or _ends_in_reply(messages)
    variables = llama_cpp.variables_for(given, template, given["now"])
    if not part or not messages:
        return template.render(
            change(llama_cpp.messages_for(messages, template)), opens, **variables
        )
    *earlier, last = messages
    reply = change(last | {"content": text_of(last)})
    if part is True:
        part = (
            "content"
            if reply["content"] or not reply.get("reasoning_content")
            else "reasoning_content"
        )
    check_names("field for continue_final_message", [part], ("content", "reasoning_content"))
    opened = template.render(change(llama_cpp.messages_for(earlier, template)), True, **variables)
    return llama_cpp.prefilled(opened, reply, f"messages[{len(earlier)}]", part, template)


def _ends_in_reply(messages: Messages) -> bool:
    """Asked to answer its own message, the model goes on with it, as in llama-server."""
    replies = [m["role"].lower() == "assistant" and not m.get("tool_calls") for m in messages[-2:]]
    if replies == [True, True]:
        raise InputError(
            "The last two messages are both the assistant's. Only one can be continued."
        )
    return replies[-1:] == [True]
