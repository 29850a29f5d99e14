"""From messages to a prompt: suit them to the template, render it, and tokenize the text."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from llmlab.checks import check_names, some_of
from llmlab.errors import (
    InputError,
    NotJinjaError,
    UnsupportedError,
    gathering_warnings,
    taking_notes,
    warn,
)
from llmlab.images.tiling import ImageId
from llmlab.prompts import llama_cpp, ollama
from llmlab.prompts.body import ignored_settings
from llmlab.prompts.images import Images, Tile, image_parts, tokens_round_tiles
from llmlab.prompts.markers import forging_markers, template_stops
from llmlab.prompts.normalising import normalised
from llmlab.prompts.ollama import Setup
from llmlab.prompts.origins import check_not_forged, spellings, tokens_with_origins, typed_by_user
from llmlab.prompts.prompt import Chat, Prompt, TemplateStops
from llmlab.templates.environment import LLAMA_CPP, OLLAMA, READS_REASONING, REASONING, TRANSFORMERS
from llmlab.templates.messages import Message
from llmlab.templates.rendered import Rendered
from llmlab.templates.template import NOT_JINJA, Template, without_origins
from llmlab.tokenizer.tokenizer import Tokenizer, described


def make_prompt(tokenizer: Tokenizer, chat: Chat) -> Prompt:
    """Render the template, and tokenize its text. What was ignored or changed goes in `notes`."""
    with taking_notes() as notes:
        encode = partial(tokenizer.encode, add_special=False, on_drop=lambda _: None, memo={})
        prompt = _prompt(tokenizer, fitted(chat, tokenizer, encode))
        if prompt.chat and prompt.chat.ollama:
            prompt = _as_ollama_reads(prompt, prompt.chat, prompt.chat.ollama, tokenizer)
    if chat.engine == LLAMA_CPP:  # these are no fault of the request's, so they are not warnings
        notes += (f"Not checked: {doubt}." for doubt in llama_cpp.doubts(chat.messages))
    notes += [chat.ollama.doubt] if chat.ollama and chat.ollama.doubt else []
    return replace(prompt, notes=tuple(notes))


def fitted(chat: Chat, tokenizer: Tokenizer, encode: Callable[[str], list[int]]) -> Chat:
    """The chat, marked with how many of its oldest messages Ollama would drop. Others drop none."""

    def length(setup: Setup) -> int:
        with without_origins():
            text = render_chat(tokenizer, replace(chat, ollama=setup, parse_special=True)).text
        return len(encode(text))

    return (
        replace(chat, ollama=ollama.fitted(chat.messages, chat.ollama, length))
        if chat.ollama
        else chat
    )


def _as_ollama_reads(prompt: Prompt, chat: Chat, setup: Setup, tokenizer: Tokenizer) -> Prompt:
    """Cut what is still too long, and stop on Ollama's list. A stop string there may be a control token."""
    cut = ollama.too_many(len(prompt.tokens), setup, bool(tokenizer.added_bos))
    chat = replace(chat, ollama=(setup := replace(setup, cut=len(cut))))
    if lost := " and ".join(ollama.losses(chat.messages, setup)):
        warn(f"Ollama silently drops {lost}, since num_ctx is {setup.num_ctx:,}.")
    found = {word: tokenizer.special_tokens_in(word) for word in setup.stop}
    single = {word: each[0].id for word, each in found.items() if [t.text for t in each] == [word]}
    own = TemplateStops() if chat.engine == OLLAMA else prompt.stops
    stops = TemplateStops(
        tuple(tokenizer.tokens(dict.fromkeys([*(t.id for t in own.tokens), *single.values()]))),
        tuple(dict.fromkeys([*own.words, *(word for word in setup.stop if word not in single)])),
    )
    tokens = prompt.tokens[: cut.start] + prompt.tokens[cut.stop :] if cut else prompt.tokens
    return replace(prompt, chat=chat, tokens=tokens, stops=stops)


def _prompt(tokenizer: Tokenizer, chat: Chat) -> Prompt:
    template = _template(chat)
    rendered, tiles = _render(tokenizer, chat)
    for oversight in _oversights(chat, rendered):
        warn(oversight)
    variables = {n: v for n, v in chat.variables.items() if n != "continue_final_message"}
    markers, dropped = forging_markers(template, tokenizer, variables), list[str]()
    guarded = frozenset() if chat.parse_special else markers
    tokenize = partial(
        tokens_with_origins, tokenizer=tokenizer, guarded=guarded, on_drop=dropped.append
    )
    if tiles and chat.tiling:
        bos = tokenizer.tokens(tokenizer.added_bos if chat.engine != TRANSFORMERS else [])
        between = partial(tokenize, add_special=False)
        tokens = (*bos, *tokens_round_tiles(rendered, tiles, chat.tiling, tokenizer, between))
    else:
        tokens = tokenize(rendered, add_special=chat.engine != TRANSFORMERS)
    for character in dropped:
        warn(f"The vocabulary cannot spell {described(character)}, so these tokens lack it.")

    def render_with(change: Callable[[Any], Any]) -> Rendered:
        inputs = {n: v if n.endswith("_token") else change(v) for n, v in chat.variables.items()}
        with gathering_warnings():
            return _render(tokenizer, replace(chat, variables=inputs), change)[0]

    of_text = tuple(t for t in tokens if not isinstance(t.id, ImageId)) if tiles else tokens
    check_not_forged(of_text, rendered, guarded, tokenizer, render_with)
    spelled = spellings(rendered, tokenizer, markers, chat.parse_special)
    in_tiles = {tile.start for tile in tiles}
    return Prompt(
        text=rendered.text,
        tokens=tokens,
        chat=chat,
        spans=rendered.spans,
        spellings=tuple(each for each in spelled if each.token.start not in in_tiles),
        dropped="".join(dropped),
        stops=template_stops(template, tokenizer, variables),
    )


def render_chat(tokenizer: Tokenizer, chat: Chat) -> Rendered:
    """The prompt's text alone, with no warnings."""
    with gathering_warnings():
        return _render(tokenizer, chat)[0]


def _template(chat: Chat) -> Template:
    if chat.engine == TRANSFORMERS and chat.template.dialect == OLLAMA:
        raise NotJinjaError(NOT_JINJA)
    return llama_cpp.template_for(chat.template) if chat.engine == LLAMA_CPP else chat.template


def _render(
    tokenizer: Tokenizer, chat: Chat, change: Callable[[Any], Any] = lambda same: same
) -> tuple[Rendered, list[Tile]]:
    """The text, and where the tiles of any images are in it."""
    if not any(image_parts(chat.messages)):
        return _render_text(tokenizer, chat, change), []
    if chat.ollama or chat.template.dialect == OLLAMA:
        raise UnsupportedError("llmlab does not model how Ollama puts an image in a prompt.")
    images = Images(chat.messages, chat.tiling, chat.template, chat.engine == LLAMA_CPP)
    return images.expanded(
        _render_text(tokenizer, replace(chat, messages=images.marked(chat.messages)), change)
    )


def _render_text(tokenizer: Tokenizer, chat: Chat, change: Callable[[Any], Any]) -> Rendered:
    """Render the chat as its engine would. `change` is applied to the messages just before that."""
    vocabulary, template = tokenizer.vocabulary, _template(chat)
    bos, eos = vocabulary.role_text("bos"), vocabulary.role_text("eos")
    messages = chat.messages
    variables = {"bos_token": bos, "eos_token": eos, **chat.variables, "now": chat.now}
    opens = chat.add_generation_prompt
    if chat.engine == TRANSFORMERS:  # it leaves the messages alone, and adds no BOS afterwards
        others = {f"{r}_token": text for r in ("pad", "unk") if (text := vocabulary.role_text(r))}
        variables = others | variables
        return template.fill(change(messages), opens, variables)
    if chat.ollama or template.dialect == OLLAMA:
        given = ollama.messages_for(change(messages), chat.ollama or Setup(), bool(chat.engine))
        if template.dialect == OLLAMA:  # it leaves a BOS in, even beside the tokenizer's
            return template.fill(given, opens, variables)
        messages = list(map(Message, given))
    if chat.engine == LLAMA_CPP:
        rendered = _as_llama_server(messages, opens, variables, template, change)
    else:
        variables.setdefault("continue_final_message", opens and _ends_in_reply(messages))
        rendered = template.fill(change(normalised(messages, template)), opens, variables)
    # If the tokenizer adds BOS or EOS itself, cut the template's so that there are not two.
    text = rendered.text
    start = len(bos) if vocabulary.add_bos and text.startswith(bos) else 0
    end = len(text.removesuffix(eos)) if vocabulary.add_eos else len(text)
    if not chat.parse_special:  # then a message's own text is no marker
        start = 0 if typed_by_user(rendered, 0, start) else start
        end = len(text) if typed_by_user(rendered, end, len(text)) else end
    return rendered if (start, end) == (0, len(text)) else rendered.part(start, end)


def _as_llama_server(
    messages: Sequence[Message],
    opens: bool,
    given: dict[str, Any],
    template: Template,
    change: Callable[[Any], Any],
) -> Rendered:
    """Render as llama-server does. It continues a last message from the assistant (an assistant prefill)."""
    part = given.pop("continue_final_message", False) or _ends_in_reply(messages)
    variables = llama_cpp.variables_for(given, template, given["now"])
    if not part or not messages:
        return template.fill(change(llama_cpp.messages_for(messages, template)), opens, variables)
    *earlier, last = messages
    reply = change(last | {"content": last.text})
    if part is True:
        part = (
            "content"
            if reply["content"] or not reply.get("reasoning_content")
            else "reasoning_content"
        )
    check_names("field for continue_final_message", [part], ("content", "reasoning_content"))
    opened = template.fill(change(llama_cpp.messages_for(earlier, template)), True, variables)
    return llama_cpp.prefilled(opened, reply, f"messages[{len(earlier)}]", part, template)


def _ends_in_reply(messages: Sequence[Message]) -> bool:
    """Whether the last message is the assistant's, and so is to be continued."""
    replies = [m.is_reply and not m.get("tool_calls") for m in messages[-2:]]
    if replies == [True, True]:
        raise InputError(
            "The last two messages are both the assistant's. Only one can be continued."
        )
    return replies[-1:] == [True]


def _oversights(chat: Chat, rendered: Rendered) -> Iterator[str]:
    """Warnings about silent faults: ignored settings, dropped fields, and escaped newlines."""
    template = chat.template
    yield from (f"{each.why} {each.fix}" for each in ignored_settings(chat))
    if not (chat.ollama and chat.ollama.skipped):  # which has a warning of its own
        yield from _left_out(chat.messages, rendered, template.source)
    if any(message.get("images") for message in chat.messages):
        yield "A message's field images is not read. Give each image as an image_url part."
    if chat.tiling and any(chat.tiling.marker in message.text for message in chat.messages):
        yield f"A message spells {chat.tiling.marker}, which stays text. An image goes where its part is."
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
        """The messages that have one of these fields, but none of its text in the prompt."""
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
    # A template that reads reasoning may drop that of old turns, as its model was trained to.
    if (lost := lacking(*REASONING)) and not READS_REASONING.search(source):
        yield f"The template reads no reasoning, so that of {some_of(lost, 4)} is left out."


def _words(value: object) -> set[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name != "type"]
    if isinstance(value, list | tuple):
        return set().union(*map(_words, value))
    return set(re.findall(r"\w+", value.lower())) if isinstance(value, str) else set()
