"""A chat request's body: the fields that make its prompt, and those that have no effect."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from llmlab.checks import check_names, check_type, one_or_many, some_of, suggest
from llmlab.errors import InputError
from llmlab.modelfile import OPTIONS, line
from llmlab.prompts.apis import OLLAMAS
from llmlab.prompts.llama_cpp import MESSAGE_FIELDS, PRESERVING
from llmlab.prompts.prompt import Chat
from llmlab.sampling.settings import SETTINGS
from llmlab.templates.environment import ENGINES, LLAMA_CPP, OLLAMA, REASONING
from llmlab.templates.messages import Message
from llmlab.templates.template import RESERVED, Template, check_variables

# The fields that a prompt is made of.
OF_THE_PROMPT = {"messages", "tools", "chat_template_kwargs", "reasoning_effort"}
OF_THE_PROMPT |= {"add_generation_prompt", "continue_final_message"}
# Fields that an engine accepts, but that play no part in the prompt.
_OF_OPENAI = """model user store metadata service_tier stream stream_options n stop seed temperature
top_p max_tokens max_completion_tokens presence_penalty frequency_penalty logit_bias logprobs
top_logprobs tool_choice parallel_tool_calls response_format"""
_OF_LLAMA_CPP = """n_predict n_cmpl n_probs n_keep n_discard n_indent n_cache_reuse cache_prompt id_slot
grammar json_schema reasoning_format reasoning_budget_tokens thinking_budget_tokens lora verbose
post_sampling_probs return_tokens return_progress timings_per_token t_max_predict_ms preserved_tokens
response_fields"""
KNOWN = {
    LLAMA_CPP: {*OF_THE_PROMPT, *f"{_OF_OPENAI} {_OF_LLAMA_CPP}".split(), *SETTINGS}
    - {"tfs_z", "cfg_scale", "cfg_negative_prompt"},
    "transformers": {*OF_THE_PROMPT, *f"{_OF_OPENAI} documents generation_config".split()},
}
# What Ollama reads on its copy of OpenAI's API, and on its own. It takes `think` as reasoning_effort.
_OF_OLLAMA = {
    "model",
    "messages",
    "tools",
    "stream",
    "reasoning_effort",
    "logprobs",
    "top_logprobs",
}
KNOWN[OLLAMA] = _OF_OLLAMA | {
    "stream_options",
    "max_tokens",
    "seed",
    "stop",
    "temperature",
    "top_p",
}
KNOWN[OLLAMA] |= {"frequency_penalty", "presence_penalty", "response_format", "reasoning", "user"}
_OF_OLLAMAS_OWN = _OF_OLLAMA | {"options", "format", "keep_alive", "truncate", "shift", "raw"}
_SUPPLIED = {"bos_token", "eos_token", "strftime_now", "raise_exception"}  # to every template
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_APIS = dict.fromkeys(["extra_body", "options"], "Send its fields at the top level.")
_OTHER_APIS |= {"functions": "Send them as tools.", "function_call": "Send it as tool_choice."}
_OTHER_APIS["text"] = "For a JSON schema, send response_format."
_ABOUT_THINKING = re.compile("think|reason")


class Ignored(NamedTuple):
    """A part of a request that has no effect: why not, and how to mend it."""

    why: str
    fix: str


def read_body(body: Any, engine: str) -> tuple[bool, dict[str, Any]]:
    """Check a chat request. Gives `add_generation_prompt`, and the variables for the template."""
    check_names("engine", [engine], ENGINES)
    check_type("A request", body, Mapping, 'a dict, such as {"messages": [...]}')
    fields = {name: value for name, value in body.items() if value is not None}
    for name, kind, wanted in (
        ("chat_template_kwargs", Mapping, "an object"),
        ("tools", list | tuple, "a list"),
        ("add_generation_prompt", bool, "true or false"),
        ("continue_final_message", bool | str, "true, false or a field's name"),
        ("reasoning_effort", str, "text"),
    ):
        if name in fields:
            check_type(name, fields[name], kind, wanted)
    variables = dict(fields.get("chat_template_kwargs", {}))
    check_variables("chat_template_kwargs", variables, beside_tools=True)
    effort = fields.get("reasoning_effort")
    if effort == "none":
        variables = {"enable_thinking": False} | variables
    elif effort and engine != LLAMA_CPP:
        variables = {"reasoning_effort": effort} | variables
    passed = ["tools", "continue_final_message", *["documents"] * (engine != LLAMA_CPP)]
    variables |= {name: fields[name] for name in passed if fields.get(name)}
    if fields.get("continue_final_message") and fields.get("add_generation_prompt"):
        raise InputError("A request cannot both add_generation_prompt and continue_final_message.")
    return fields.get("add_generation_prompt", True), variables


def ignored_settings(chat: Chat) -> Iterator[Ignored]:
    if chat.engine == OLLAMA:
        yield from _ignored_by_ollama(chat)
        return
    yield from _ignored_variables(chat)
    if chat.engine:
        yield from _ignored_fields(chat)
        yield from _unknown_to_the_template(chat)
    if chat.engine == LLAMA_CPP:
        yield from _dropped_by_llama_cpp(chat)


def _ignored_variables(chat: Chat) -> Iterator[Ignored]:
    template, is_off = chat.template, chat.fields.get("reasoning_effort") == "none"
    read = {*template.variables, "continue_final_message"}
    if chat.engine == LLAMA_CPP and read & PRESERVING.keys():
        read.add("preserve_reasoning")
    if is_off and chat.variables.get("enable_thinking"):
        yield Ignored(
            'enable_thinking overrules reasoning_effort "none".', "Send only one of them."
        )
    for name, value in sorted(chat.variables.items()):
        if name not in read:
            cause = ', which reasoning_effort "none" sets' * (name == "enable_thinking" and is_off)
            fix = _advice_for_variable(name, template, is_request=bool(chat.engine))
            yield Ignored(f"The template ignores {name}{cause}.", fix)
        elif name in template.switches and isinstance(value, str) and value.lower() == "false":
            yield Ignored(
                f"{name} is text, which a template does not take as false.", "Drop the quotes."
            )


def _ignored_fields(chat: Chat) -> Iterator[Ignored]:
    engine, template = str(chat.engine), chat.template
    for name, value in chat.fields.items():
        if name == "system":
            why = "The field system is taken as a first message here, but a chat route ignores it."
            yield Ignored(why, "Send it as a message with the role system.")
        elif name not in KNOWN[engine]:
            yield Ignored(
                f"{engine} does not read the field {name:.60}.", _advice_for_field(name, chat)
            )
        elif name == "reasoning_effort" and value != "none" and engine == LLAMA_CPP:
            fix = _advice_for_variable(name, template, True)
            yield Ignored('llama.cpp ignores any reasoning_effort but "none".', fix)


def _advice_for_field(field: str, chat: Chat) -> str:
    if field in _OTHER_APIS:
        return _OTHER_APIS[field]
    if near := difflib.get_close_matches(field, KNOWN[str(chat.engine)], 1, 0.8):
        return f"Did you mean {near[0]}?"
    is_variable = field in chat.template.variables or _ABOUT_THINKING.search(field)
    return _advice_for_variable(field, chat.template, True) if is_variable else "Leave it out."


def _unknown_to_the_template(chat: Chat) -> Iterator[Ignored]:
    words = set(re.findall(r"\w+", chat.template.source))
    for role in sorted({message["role"] for message in chat.messages} - {*_ROLES, *words}):
        if Message(role=role).role in _ROLES:
            fix = "Write it in lower case" + ", as was done here" * (chat.engine == LLAMA_CPP) + "."
        else:
            fix = suggest(role, _ROLES)
        why = f"{chat.engine} passes on the role {role!r:.40} as it is, and the template does not name it."
        yield Ignored(why, fix)
    named = [n for n, m in enumerate(chat.messages) if m.get("name") and m.role != "tool"]
    if named and "name" not in words:
        yield Ignored(f"The template ignores messages[{named[0]}].name.", "Put it in the content.")


def _dropped_by_llama_cpp(chat: Chat) -> Iterator[Ignored]:
    for index, message in enumerate(chat.messages):
        for name in sorted(name for name in message.keys() - {*MESSAGE_FIELDS} if message[name]):
            if name not in REASONING or not message.get("reasoning_content"):
                fix = "Send it as reasoning_content." if name in REASONING else "Leave it out."
                yield Ignored(f"llama.cpp drops messages[{index}].{name:.60}.", fix)
    functions = [
        tool.get("function") for tool in chat.variables.get("tools", ()) if isinstance(tool, dict)
    ]
    given = {str(name) for f in functions if isinstance(f, dict) for name in f if f[name]}
    if dropped := sorted(given - {"name", "description", "parameters"}):
        fix = "A tool keeps only its name, description and parameters."
        yield Ignored(f"llama.cpp drops {some_of(dropped)} from the tools.", fix)


def _ignored_by_ollama(chat: Chat) -> Iterator[Ignored]:
    is_own = chat.route in OLLAMAS
    switch = '"think": false' if is_own else '"reasoning_effort": "none"'
    for name in sorted(chat.fields.keys() - (_OF_OLLAMAS_OWN if is_own else KNOWN[OLLAMA])):
        value, fix = chat.fields[name], "Leave it out."
        option = "num_predict" if name in ("max_tokens", "max_completion_tokens") else name
        options = value if name == "options" and isinstance(value, dict) else {option: value}
        if known := {k: v for k, v in options.items() if k in OPTIONS}:
            lines = ", ".join(
                line(f"PARAMETER {k}", str(v)) for k in known for v in one_or_many(known[k])
            )
            fix = (
                f"Send {option} in options."
                if is_own
                else f"Put {lines} in a Modelfile, or use /api/chat."
            )
        elif _ABOUT_THINKING.search(f"{name} {value}"):
            fix = f"To turn thinking off, send {switch}."
        if value not in ({}, [], "auto"):
            yield Ignored(f"Ollama does not read {name:.60} on {chat.route}.", fix)
    for name in sorted(chat.fields.get("options", {}).keys() - OPTIONS.keys()) if is_own else ():
        yield Ignored(f"Ollama has no option {name:.60}.", suggest(name, OPTIONS))
    if chat.fields.get("reasoning_effort") and "enable_thinking" not in chat.template.variables:
        yield Ignored("The template ignores whether to think.", "Use a template that reads .Think.")
    for index, message in enumerate(chat.messages):
        if not message.get("reasoning") and any(map(message.get, REASONING)):
            name = "thinking" if is_own else "reasoning"
            yield Ignored(f"Ollama drops the thought of messages[{index}].", f"Send it as {name}.")


def _advice_for_variable(name: str, template: Template, is_request: bool) -> str:
    if name == "tools":
        return "Use a template that has a place for tools."
    if near := difflib.get_close_matches(name, template.variables & RESERVED, 1, 0.75):
        return f"It reads {near[0]}."
    own = sorted(template.variables - RESERVED - _SUPPLIED)
    alike = difflib.get_close_matches(name, own, 1, 0.75)
    if not alike and _ABOUT_THINKING.search(name):
        alike = [each for each in own if _controls_thinking(each, template)]
        if not alike:
            return "This template has no variable that turns thinking on or off."
    if not alike:
        return f"It reads {', '.join(own)}." if own else "The template has no variables of its own."
    return f"Send {alike[0]} in chat_template_kwargs." if is_request else f"It reads {alike[0]}."


def _controls_thinking(name: str, template: Template) -> bool:
    is_setting = name in template.switches or name.endswith(("effort", "budget"))
    is_about_history = name in PRESERVING or name.startswith("keep")
    return is_setting and bool(_ABOUT_THINKING.search(name)) and not is_about_history
