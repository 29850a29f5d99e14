"""From a caller's settings to a `Request`. Everything is checked here, before any work is done."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from llmlab.cache.shift import ShiftRule, shift_rule
from llmlab.checks import check_count, check_names, check_type, one_or_many, some_of
from llmlab.constraints.constraint import CONSTRAINT_SETTINGS, Constraint, read_constraint
from llmlab.constraints.guide import Guide
from llmlab.errors import InputError, LongPromptError, UnsupportedError, warn
from llmlab.parsing.format import schemas_of
from llmlab.prompts.header import Header
from llmlab.prompts.prompt import Prompt, TemplateStops, check_whole
from llmlab.records.run import Request
from llmlab.sampling.chain import Sampling
from llmlab.sampling.parsing import by_id
from llmlab.sampling.settings import SETTINGS
from llmlab.stopping import StopRules, stop_strings
from llmlab.tokenizer.tokenizer import Tokenizer

# Those that are not the samplers', with their defaults.
REQUEST_SETTINGS: dict[str, Any] = {
    "max_tokens": None,
    "stop": None,
    "stop_ids": None,
    "extra_stop_ids": (),
    "template_stops": True,
    "cache_prompt": True,
    "id_slot": None,
    "context_shift": False,
    "n_keep": 0,
    "n_discard": 0,
    "sampling": None,
    "lora": None,
    **CONSTRAINT_SETTINGS,
}
_OTHER_NAMES = {"response_format": "json_schema"}  # that a request may have for them
_OTHER_NAMES |= dict.fromkeys(["n_predict", "max_completion_tokens"], "max_tokens")
_OTHER_NAMES |= dict.fromkeys(
    ["reasoning_budget_tokens", "thinking_budget_tokens"], "reasoning_budget"
)


def make_request(
    model: Header,
    n_ctx: int,
    slots: int,
    can_shift: bool,
    prompt: Prompt,
    settings: Mapping[str, Any],
) -> Request:
    if "n_predict" in settings:
        raise InputError("There is no setting 'n_predict'. Here it is called max_tokens.")
    check_names("setting", settings, [*SETTINGS, *REQUEST_SETTINGS])
    check_whole("The prompt", prompt.dropped)
    own = {name: settings.get(name, default) for name, default in REQUEST_SETTINGS.items()}
    for name in ("template_stops", "cache_prompt", "context_shift"):
        check_type(name, own[name], bool, "True or False")
    sampling = _sampling(model, own["sampling"], settings)
    negative = _negative_ids(model.tokenizer, sampling)
    for name, length in (
        ("The prompt", len(prompt.tokens)),
        ("cfg_negative_prompt", len(negative)),
    ):
        _check_fits(name, length, n_ctx, model.trained_length)
    shift = _shift_rule(model, n_ctx, prompt, own)
    if shift and not can_shift:
        raise UnsupportedError(
            "context_shift needs RoPE. This model adds each position to its token before the first "
            "layer, so a cached token cannot be moved. Leave it off."
        )
    room = None if shift else n_ctx - max(len(prompt.tokens), len(negative))
    slot = _count_or_none("id_slot", own["id_slot"], slots - 1)
    rules = _rules(model.tokenizer, prompt, room, own)
    request = Request(prompt, sampling, rules, n_ctx, negative, shift, slot, own["cache_prompt"])
    request = replace(request, lora=model.lora_scales)
    constraint = read_constraint(own, schemas_of(prompt.variables.get("tools")))
    return _constrained(
        request, replace(constraint, notes=_unapplied(prompt, settings)), model.tokenizer
    )


def _unapplied(prompt: Prompt, settings: Mapping[str, Any]) -> tuple[str, ...]:
    """A note on the fields of the prompt's request that are about the reply. Only settings are applied."""
    fields = prompt.chat.fields if prompt.chat else {}
    names = {name: name for name in (*SETTINGS, *REQUEST_SETTINGS)} | _OTHER_NAMES
    given = {*settings, *(SETTINGS if settings.get("sampling") else ())}
    if not (left := [name for name in fields if name in names and names[name] not in given]):
        return ()
    return (f"A prompt does not bring its request's {some_of(left)}. Pass that as a setting.",)


def guide_for(request: Request, tokenizer: Tokenizer) -> Guide | None:
    """What holds a reply to the request's constraint. None if nothing needs holding."""
    constraint, prompt = request.constraint, request.prompt
    has_calls = prompt.variables.get("tools") and constraint.allows_calls
    if not (has_calls or constraint.shapes_the_answer or constraint.reasoning_budget is not None):
        return None
    format = prompt.chat.written_format if prompt.chat else prompt.reply_format
    return Guide(constraint, format, request.parser(), tokenizer, request.rules)


def _constrained(request: Request, constraint: Constraint, tokenizer: Tokenizer) -> Request:
    """The request with this constraint, whose grammar is compiled now so that a fault is refused."""
    prompt, sampling = request.prompt, request.sampling
    if not request.rules.ids or (sampling and sampling.ignore_eos):
        if constraint.shapes_the_answer or constraint.tool_choice == "required":
            raise InputError(
                "A constrained reply ends with a stop token, and this request bans them or has "
                "none. Leave out ignore_eos, or give stop_ids."
            )
        constraint = replace(constraint, tool_grammar=False)
    guide = guide_for(replace(request, constraint=constraint), tokenizer)
    grammar, has_tools = guide and guide.grammar, bool(prompt.variables.get("tools"))
    notes = [*constraint.notes, *(grammar.notes if grammar else ())]
    if constraint.reasoning_budget is not None and not prompt.reply_format.thought:
        notes.append("reasoning_budget has no effect, since the prompt's format has no thoughts.")
    if has_tools and constraint.shapes_the_answer and constraint.tool_choice == "auto":
        notes.append(
            "No tool can be called, since the whole answer is held to a schema or grammar."
        )
    calls = prompt.reply_format.calls if has_tools and constraint.allows_calls else None
    if calls and calls.between and not (constraint.parallel_tool_calls or grammar):
        notes.append("parallel_tool_calls has no effect, since no grammar holds these calls.")
    for note in notes:
        warn(note)
    return replace(request, constraint=replace(constraint, notes=tuple(notes)))


def settings_of(request: Request, model: Header) -> dict[str, Any]:
    """The settings that would sample and stop in the same way."""
    rules, shift = request.rules, request.shift
    settings: dict[str, Any] = {"sampling": request.sampling, "max_tokens": rules.max_tokens}
    settings |= {"stop": rules.words, "stop_ids": rules.ids, "template_stops": False}
    settings |= request.constraint.settings
    settings |= {"lora": request.lora} if request.lora else {}
    if shift:
        n_keep = max(0, shift.keep - _fixed_tokens(model, request.prompt))
        settings |= {"context_shift": True, "n_keep": n_keep, "n_discard": shift.discard}
    return settings


def _sampling(model: Header, base: Sampling | None, settings: Mapping[str, Any]) -> Sampling:
    check_type("sampling", base, Sampling | None, "an llmlab.Sampling")
    changes = {name: value for name, value in settings.items() if name in SETTINGS}
    sampling = replace(base or model.sampling, **changes).seeded()
    if sampling.logit_bias:
        by_id(sampling.logit_bias, model.tokenizer, len(model.tokenizer))  # refuses an unknown id
    return sampling


def _negative_ids(tokenizer: Tokenizer, sampling: Sampling) -> tuple[int, ...]:
    if sampling.cfg_scale == 1:
        return ()
    given = sampling.cfg_negative_prompt
    refuse = partial(check_whole, "cfg_negative_prompt")
    ids = tokenizer.encode(given, on_drop=refuse) if isinstance(given, str) else given
    if not ids:
        raise InputError("cfg_scale is set, so cfg_negative_prompt needs at least one token.")
    return tuple(tokenizer.check_ids(ids, "cfg_negative_prompt"))


def _check_fits(name: str, length: int, n_ctx: int, most: int) -> None:
    if length >= n_ctx:
        more = f", or raise n_ctx (-c) up to {most:,}" if n_ctx < most else ""
        raise LongPromptError(
            f"{name} has {length:,} tokens, which leaves no room for a reply in a "
            f"context of {n_ctx:,}. Shorten it{more}.",
            length,
        )


def _shift_rule(
    model: Header, n_ctx: int, prompt: Prompt, own: Mapping[str, Any]
) -> ShiftRule | None:
    length, fixed = len(prompt.tokens), _fixed_tokens(model, prompt)
    shift = shift_rule(n_ctx, length, fixed, own["n_keep"], own["n_discard"])
    if not own["context_shift"]:
        if own["n_keep"] or own["n_discard"]:
            raise InputError("n_keep and n_discard need context_shift=True (--context-shift).")
        return None
    return shift


def _fixed_tokens(model: Header, prompt: Prompt) -> int:
    """How many tokens a context shift always keeps: the shared prefix, or else BOS."""
    return prompt.shared or len(model.tokenizer.added_bos)


def _rules(
    tokenizer: Tokenizer, prompt: Prompt, room: int | None, own: Mapping[str, Any]
) -> StopRules:
    implied = prompt.stops if own["template_stops"] else TemplateStops()
    words = tuple(dict.fromkeys([*stop_strings(own["stop"]), *implied.words]))
    ids = tokenizer.stop_ids | implied.ids
    if own["stop_ids"] is not None:
        ids = _single_tokens(tokenizer, "stop_ids", own["stop_ids"])
    ids |= _single_tokens(tokenizer, "extra_stop_ids", own["extra_stop_ids"])
    # As in llama-server's chat route, the markers of thoughts and calls are printed, for the parser.
    shown = frozenset(
        token.id for token in tokenizer.control_tokens_in(prompt.reply_format.markers)
    )
    return StopRules(ids, words, _count_or_none("max_tokens", own["max_tokens"]), room, shown - ids)


def _single_tokens(tokenizer: Tokenizer, name: str, given: object) -> frozenset[int]:
    """Each is an id, or the text of one token."""

    def id_of(text: str) -> int:
        ids = tokenizer.encode(text, add_special=False)
        exact = [token.id for token in tokenizer.tokens(ids) if token.text == text]
        if not exact:
            raise InputError(
                f"{name} has {text!r:.40}, which is not one token. Give it as a stop string: stop=."
            )
        return exact[0]

    items = [] if given is None else one_or_many(given)
    return frozenset(
        tokenizer.check_ids([id_of(i) if isinstance(i, str) else i for i in items], name)
    )


def _count_or_none(name: str, value: Any, high: float = float("inf")) -> int | None:
    if value is None:
        return None
    check_count(f"{name}, unless it is None,", value, high=high)
    return int(value)
