"""From messages to a prompt: what llama.cpp does before and after the template."""

import json
import warnings
from typing import TYPE_CHECKING

from llmlab.engine.origins import spellings, tokens_with_origins, warn_if_unsure
from llmlab.engine.prompt import Chat, Prompt
from llmlab.engine.template_stops import template_stops
from llmlab.errors import InputError, LLMLabWarning
from llmlab.templates.normalising import Messages, normalised
from llmlab.templates.rendered import Rendered

if TYPE_CHECKING:
    from llmlab.engine.model import Model

_RENDER_OPTIONS = {"now", "continue_final_message"}


def make_prompt(model: "Model", chat: Chat) -> Prompt:
    tokenizer, template = model.tokenizer, chat.template
    if ignored := sorted(chat.variables.keys() - template.variables - _RENDER_OPTIONS):
        read = ", ".join(sorted(template.variables))
        message = f"The template ignores {', '.join(ignored)}. It reads: {read}."
        warnings.warn(message, LLMLabWarning, stacklevel=3)
    messages = normalised([dict(message) for message in chat.messages], template)
    rendered = _render(model, chat, messages)
    tokens = tokens_with_origins(rendered, tokenizer, chat.parse_special)
    if not chat.parse_special:
        inputs = [messages, chat.variables.get("tools"), chat.variables.get("documents")]
        warn_if_unsure(tokens, rendered, json.dumps(inputs, ensure_ascii=False, default=str))
    return Prompt(
        text=rendered.text,
        tokens=tokens,
        chat=chat,
        model=model,
        spans=rendered.spans,
        spellings=tuple(spellings(rendered, tokenizer, chat.parse_special)),
        stops=template_stops(template, tokenizer),
    )


def _render(model: "Model", chat: Chat, messages: Messages) -> Rendered:
    vocabulary = model.tokenizer.vocabulary
    bos, eos = vocabulary.role_text("bos"), vocabulary.role_text("eos")
    variables = {"bos_token": bos, "eos_token": eos, **chat.variables}
    if "continue_final_message" not in variables:
        variables["continue_final_message"] = chat.add_generation_prompt and _ends_in_reply(
            messages
        )
    rendered = chat.template.render(messages, chat.add_generation_prompt, **variables)
    # Where the tokenizer adds these itself, the template's would be a second one.
    text = rendered.text
    start = len(bos) if vocabulary.add_bos and text.startswith(bos) else 0
    end = len(text.removesuffix(eos)) if vocabulary.add_eos else len(text)
    return rendered if (start, end) == (0, len(text)) else rendered.part(start, end)


def _ends_in_reply(messages: Messages) -> bool:
    """Asked to answer its own message, the model goes on with it, as in llama-server."""
    replies = [m["role"] == "assistant" and not m.get("tool_calls") for m in messages[-2:]]
    if replies == [True, True]:
        raise InputError(
            "The last two messages are both the assistant's. Only one can be continued."
        )
    return replies[-1:] == [True]
