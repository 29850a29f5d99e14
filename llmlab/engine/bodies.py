"""A chat request's body: the fields that make its prompt, and those that were sent in vain."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from llmlab.checks import check_names, check_type
from llmlab.engine.llama_cpp_chat import MESSAGE_FIELDS, PRESERVING
from llmlab.engine.prompt import Chat
from llmlab.errors import InputError
from llmlab.sampling.settings import SETTINGS
from llmlab.templates.environment import DIALECTS, LLAMA_CPP, REASONING
from llmlab.templates.template import RESERVED, Template

ENGINES = DIALECTS
_OF_THE_PROMPT = """messages tools chat_template_kwargs add_generation_prompt continue_final_message
reasoning_effort"""
# Fields that act after the prompt is made, or that ask for nothing.
_OF_OPENAI = """model user store metadata service_tier stream stream_options n stop seed temperature
top_p max_tokens max_completion_tokens presence_penalty frequency_penalty logit_bias logprobs
top_logprobs tool_choice parallel_tool_calls response_format"""
_OF_LLAMA_CPP = """n_predict n_cmpl n_probs n_keep n_discard n_indent n_cache_reuse cache_prompt id_slot
grammar json_schema reasoning_format reasoning_budget_tokens thinking_budget_tokens lora verbose
post_sampling_probs return_tokens return_progress timings_per_token t_max_predict_ms preserved_tokens
response_fields adaptive_target adaptive_decay"""
KNOWN = {
    LLAMA_CPP: {*f"{_OF_THE_PROMPT} {_OF_OPENAI} {_OF_LLAMA_CPP}".split(), *SETTINGS}
    - {"tfs_z", "cfg_scale", "cfg_negative_prompt"},
    "transformers": {*f"{_OF_THE_PROMPT} {_OF_OPENAI} documents generation_config".split()},
}
_SUPPLIED = {"bos_token", "eos_token", "strftime_now", "raise_exception"}  # to every template
_ABOUT_THINKING = re.compile("think|reason")


class Ignored(NamedTuple):
    """A setting that changes nothing."""

    why: str
    fix: str


def read_body(body: Any, engine: str) -> tuple[bool, dict[str, Any]]:
    """Whether to open the assistant's turn, and the variables that the request gives its template."""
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
    if taken := sorted(variables.keys() & {*RESERVED, "tools", "now"}):
        raise InputError(f"chat_template_kwargs cannot have {taken[0]!r}.")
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
    template, engine = chat.template, chat.engine
    read = {*template.variables, "continue_final_message"}
    if engine == LLAMA_CPP and read & PRESERVING.keys():
        read.add("preserve_reasoning")
    for name in sorted(chat.variables.keys() - read):
        fix = _that_would_work(name, template, is_request=bool(engine))
        yield Ignored(f"The template ignores {name}.", fix)
    if not engine:
        return
    for name, value in chat.fields.items():
        if name not in KNOWN[engine]:
            near = difflib.get_close_matches(name, KNOWN[engine], 1, 0.8)
            fix = f"Did you mean {near[0]}?" if near else _that_would_work(name, template, True)
            fix = "Send its fields at the top level." if name in ("extra_body", "options") else fix
            yield Ignored(f"{engine} does not read the field {name:.60}.", fix)
        elif name == "reasoning_effort" and value != "none" and engine == LLAMA_CPP:
            fix = _that_would_work(name, template, True)
            yield Ignored('llama.cpp ignores any reasoning_effort but "none".', fix)
    for index, message in enumerate(chat.messages if engine == LLAMA_CPP else ()):
        for name in sorted(name for name in message.keys() - {*MESSAGE_FIELDS} if message[name]):
            if name not in REASONING or not message.get("reasoning_content"):
                fix = "Send it as reasoning_content." if name in REASONING else "Leave it out."
                yield Ignored(f"llama.cpp drops messages[{index}].{name:.60}.", fix)


def _that_would_work(name: str, template: Template, is_request: bool) -> str:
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
