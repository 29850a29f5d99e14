"""How Ollama turns a request into a prompt. `tests/prompts/test_ollama.py` checks it on version 0.24.

It puts the Modelfile's system message and opening messages first. If the chat is then longer than
`num_ctx`, it drops the oldest messages, and tells nobody.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from llmlab.checks import check_count, check_names, check_type, one_or_many, some_of
from llmlab.errors import InputError, TemplateError
from llmlab.modelfile import Modelfile
from llmlab.phrases import count
from llmlab.sampling.chain import Sampling
from llmlab.sampling.settings import SETTINGS
from llmlab.templates.environment import OLLAMA, REASONING
from llmlab.templates.messages import Message
from llmlab.templates.template import Template
from llmlab.templates.traced import tag_input

VERSION = "0.24"
BARE = "{{ .Prompt }}"  # its template for a model that has none
NUM_CTX, NUM_KEEP = 4096, 4  # its defaults. With 23 GiB of GPU memory or more, the first is larger
MESSAGE_FIELDS = ("role", "content", "reasoning", "name", "tool_call_id", "tool_calls")
_LEVELS = ("none", "low", "medium", "high", "max")
_RENDERERS = {"gemma4": "gemma4", "laguna": "laguna"}  # by architecture
_RENDERERS |= dict.fromkeys(["nemotron_h", "nemotron_h_moe", "nemotron_h_omni"], "nemotron-3-nano")

# `ollama create` knows 37 Jinja templates. If the GGUF's is within 100 edits of one, it uses a Go
# template of its own for that format. We keep their lengths, which rule most templates out.
_LENGTHS = {
    "chatml": (196, 209, 291, 306, 327, 328, 358, 441, 450, 629, 1842),
    "llama3": (389, 4614),
    "phi3": (218, 254, 269),
    "zephyr": (306, 410),
    "gemma": (591, 1532),
    "mistral-v1": (470, 477),
    "llama2": (813, 815),
    "openchat": (222,),
    "alpaca": (1041,),
    "command-r": (1204,),
    None: (340, 356, 376, 409, 459, 531, 533, 571, 574, 690),  # formats that we have no name for
}
# For the commonest: what it writes before and after a role and after a message, and its stop strings.
_FRAMES = {
    "chatml": ("<|im_start|>", "\n", "<|im_end|>\n", "<|im_start|> <|im_end|>"),
    "llama3": (
        "<|start_header_id|>",
        "<|end_header_id|>\n\n",
        "<|eot_id|>",
        "<|start_header_id|> <|end_header_id|> <|eot_id|>",
    ),
    "phi3": ("<|", "|>\n", "<|end|>\n", "<|end|> <|system|> <|user|> <|assistant|>"),
    "zephyr": ("<|", "|>\n", "</s>\n", "<|system|> </s> <|user|> <|assistant|>"),
}
_ASK = "llmlab.connect(url).prompt(messages) asks a running Ollama."


@dataclass(frozen=True)
class Setup:
    """What Ollama adds to one chat, from the Modelfile and the request."""

    system: str = ""
    messages: tuple[Mapping[str, Any], ...] = field(default=(), repr=False)
    stop: tuple[str, ...] = ()
    num_ctx: int | None = None  # None if nothing is to be cut
    num_keep: int = NUM_KEEP
    trained_length: int | None = None
    strips_thoughts: bool = False  # from the content of earlier replies
    doubt: str = ""  # why this may not be Ollama's prompt
    skipped: int = 0  # the oldest messages that did not fit, counting those of the Modelfile
    cut: int = 0  # the tokens that still did not fit


def as_created(given: Modelfile, metadata: Mapping[str, Any]) -> tuple[Modelfile, str]:
    """The Modelfile with what `ollama create` would add for this GGUF, and any doubt about that."""
    doubt = ""
    if not given.is_created:
        source = metadata.get("tokenizer.chat_template")
        chosen, doubt = _chosen_for(source if isinstance(source, str) else "")
        renderer = _RENDERERS.get(str(metadata.get("general.architecture")), "")
        doubt, given = (
            "" if given.template else doubt,
            given.over(replace(chosen, renderer=renderer)),
        )
    if given.renderer:
        doubt = (
            f"Ollama writes this prompt with its built-in renderer {given.renderer!r:.40}, so llmlab "
            f"cannot tell what it is. The GGUF's own template stands in. {_ASK}"
        )
        return replace(given, template=""), doubt
    return given, doubt


@lru_cache(maxsize=16)
def _chosen_for(source: str) -> tuple[Modelfile, str]:
    bare = Modelfile("", BARE)
    near = [f for f, sizes in _LENGTHS.items() if any(abs(len(source) - n) < 100 for n in sizes)]
    if not near:
        return bare, ""
    try:
        family = Template(source).family
    except TemplateError:
        family = None
    sure = "To be sure, run ollama create, and load ollama:NAME."
    if family not in near or family is None:
        return bare, f"Ollama seems to have no template that is like this file's. {sure}"
    if family not in _FRAMES:
        return Modelfile(""), f"Ollama may pick its {family} template. The GGUF's stands in. {sure}"
    before, after, end, stop = _FRAMES[family]
    turn = f"{before}{{{{ .Role }}}}{after}{{{{ .Content }}}}{end}"
    template = f"{{{{ range .Messages }}}}{turn}{{{{ end }}}}{before}assistant{after}"
    doubt = (
        f"Ollama is taken to pick its {family} template. It may find none, and use {BARE}. {sure}"
    )
    return Modelfile("", template, parameters={"stop": stop.split()}), doubt


@lru_cache(maxsize=16)
def go_template(source: str) -> Template:
    try:
        return Template(source, is_go=True)
    except TemplateError as error:
        hint = " It looks like Jinja, which Ollama does not run." * ("{%" in source)
        raise TemplateError(f"{str(error).rstrip('.')}.{hint}", error.line) from None


def sampling_for(modelfile: Modelfile) -> Sampling:
    """Ollama's default samplers, with the Modelfile's parameters. It ignores those in the GGUF."""
    given: dict[str, Any] = {"top_p": 0.9, "min_p": 0.0, "repeat_penalty": 1.1}
    given |= {name: value for name, value in modelfile.parameters.items() if name in SETTINGS}
    off = {"seed": None, "top_k": 0}  # for which it also takes -1
    given |= {name: value for name, value in off.items() if given.get(name) == -1}
    return Sampling(**given)


def setup_for(modelfile: Modelfile, options: Mapping[str, Any]) -> Setup:
    """A request's `options` replace the Modelfile's one by one. So its stop list replaces the whole list."""
    options = {**modelfile.parameters, **{k: v for k, v in options.items() if v is not None}}
    num_ctx, num_keep = options.get("num_ctx", NUM_CTX), options.get("num_keep", NUM_KEEP)
    check_count("num_ctx", num_ctx, low=-1)
    check_count("num_keep", num_keep, low=-1)
    stop = tuple(word for word in one_or_many(options.get("stop", ())) if word)
    return Setup(modelfile.system, modelfile.messages, stop, max(num_ctx, 4), num_keep)


def variables_for(body: Mapping[str, Any], template: Template, can_think: bool) -> dict[str, Any]:
    """The template's variables. A model that can think does, unless the request says otherwise."""
    asked = body.get("reasoning")
    level = asked.get("effort") if isinstance(asked, Mapping) else body.get("reasoning_effort")
    check_names("reasoning effort for Ollama", [level or "none"], _LEVELS)
    check_type("tools", body.get("tools"), list | tuple | None, "a list")
    is_known = template.dialect == OLLAMA
    if body.get("tools") and is_known and "tools" not in template.variables:
        raise TemplateError(
            'Ollama answers "does not support tools", since the template has no .Tools.'
        )
    if level and level != "none" and is_known and not can_think:
        raise TemplateError(
            'Ollama answers "does not support thinking", since the template prints no .Thinking '
            "between two tags."
        )
    variables: dict[str, Any] = {"tools": body["tools"]} if body.get("tools") else {}
    if level or can_think:
        variables["enable_thinking"] = level != "none"
    return variables | ({"reasoning_effort": level} if level and level != "none" else {})


def messages_for(given: Sequence[Message], setup: Setup, is_request: bool) -> list[dict[str, Any]]:
    """The messages that reach the template. Each text is tagged, so that it keeps its path."""
    whole = _all_messages(given, setup, MESSAGE_FIELDS + REASONING * (not is_request))
    gone, kept = whole[: setup.skipped], whole[setup.skipped :]
    return [message for message in gone if message["role"] == "system"] + kept


def _all_messages(
    given: Sequence[Message], setup: Setup, fields: Sequence[str]
) -> list[dict[str, Any]]:
    last_user = max((n for n, m in enumerate(given) if m.role == "user"), default=0)
    own, called = [], dict[Any, Any]()
    for index, message in enumerate(given):
        kept = {k: v for k, v in message.with_plain_role().items() if k in fields}
        for call in message.get("tool_calls") or ():
            if not (isinstance(call, dict) and isinstance(call.get("function"), dict)):
                raise InputError(f"messages[{index}].tool_calls must be as in OpenAI's API.")
            called[str(call.get("id"))] = call["function"].get("name", "")
        if message.role == "tool" and not kept.get("name") and "tool_call_id" in kept:
            kept["name"] = called.get(str(kept["tool_call_id"]), "")
        if setup.strips_thoughts and message.is_reply and index < last_user:
            kept["content"] = re.sub(r"(?s)\A\s*<think>.*?(</think>\s*|\Z)", "", message.text)
        own.append(kept)
    has_system = setup.system and not (given and given[0].role == "system")
    system = [{"role": "system", "content": tag_input(setup.system, "SYSTEM")}] * bool(has_system)
    return [
        *system,
        *tag_input(list(map(dict, setup.messages)), "MESSAGE"),
        *tag_input(own, "messages"),
    ]


def fitted(given: Sequence[Message], setup: Setup, length: Callable[[Setup], int]) -> Setup:
    """Skip old messages until the rest fits. System messages stay, and so does the last message."""

    def fits(skipped: int) -> bool:
        return setup.num_ctx is None or length(replace(setup, skipped=skipped)) <= setup.num_ctx

    if fits(0):
        return replace(setup, skipped=0)
    last = len(_all_messages(given, setup, ["role"])) - 1
    return replace(setup, skipped=bisect_left(range(last), True, key=fits))


def too_many(length: int, setup: Setup, has_bos: bool) -> range:
    """The tokens that Ollama cuts out of a prompt that is still too long. The first few stay."""
    if setup.num_ctx is None:
        return range(0)
    room = min(setup.num_ctx, setup.trained_length or setup.num_ctx)
    keep = min(length if setup.num_keep < 0 else setup.num_keep + has_bos, room - 1)
    return range(keep, keep + length - room)


def losses(given: Sequence[Message], setup: Setup) -> Iterator[str]:
    """What was dropped or cut, such as "messages[1] and messages[2]"."""
    whole = _all_messages(given, setup, ["role"])
    added = len(whole) - len(given)
    gone = [n - added for n, m in enumerate(whole[: setup.skipped]) if m["role"] != "system"]
    if gone and gone[0] < 0:
        yield "the Modelfile's opening messages"
    if own := [f"messages[{index}]" for index in gone if index >= 0]:
        yield some_of(own, 3) if len(own) < 4 else f"{len(own):,} messages, {own[0]} to {own[-1]}"
    if setup.cut:
        yield f"{count(setup.cut, 'token')} from the start of the prompt"
