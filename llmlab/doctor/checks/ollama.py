"""Will Ollama write the prompt that the model was trained on, send all of it, and stop?

A fix here is lines for a Modelfile. Its `changes` name them: TEMPLATE, or a parameter.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from llmlab.cache.reuse import common_prefix
from llmlab.checks import one_or_many
from llmlab.doctor.exam import READABLE, SYSTEM, Exam, Given
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding, named
from llmlab.errors import LLMLabError
from llmlab.model import Model
from llmlab.modelfile import OPTIONS, Modelfile, line
from llmlab.prompts import ollama
from llmlab.prompts.apis import OLLAMAS
from llmlab.prompts.chat import make_prompt, render_chat
from llmlab.prompts.header import Header
from llmlab.prompts.markers import template_stops
from llmlab.prompts.prompt import Chat, Prompt
from llmlab.templates.environment import LLAMA_CPP, OLLAMA
from llmlab.templates.examples import SOME_DAY
from llmlab.templates.messages import Message, MessageLike
from llmlab.templates.probe import ANSWERS, ASKS, ASKS_AGAIN, PROBE
from llmlab.templates.template import Template, without_origins

Check = Callable[[Exam], Iterator[Finding]]
TEMPLATE = "TEMPLATE"
WITH_SYSTEM = [Message(role="system", content=SYSTEM), *PROBE]
LONGER = [
    *WITH_SYSTEM,
    Message(role="assistant", content="zq7more"),
    Message(role="user", content="zq7last"),
]


def template_missing(exam: Exam) -> Iterator[Finding]:
    if not _is_bare(exam):
        return
    evidence = Evidence("Ollama's template is", text=exam.source or "")
    if not exam.model.templates:
        message = "Neither Ollama nor the GGUF has a template, as is usual for a base model."
        fix = "Give it raw text. If it is a chat model, add its format as a TEMPLATE."
        yield Finding("template-missing", INFO, message, evidence, fix)
        return
    message = (
        "Ollama sends the messages' bare text, with no markers and no system message. It does not "
        "run the GGUF's own template. The model will answer badly, and may not stop."
    )
    severity = WARNING if exam.model.as_created[1] else ERROR
    yield _with_new_template(exam, Finding("template-missing", severity, message, evidence, ""))


def template_error(exam: Exam) -> Iterator[Finding]:
    if (error := exam.trial.error) and not exam.template:
        evidence = exam.at_line(Evidence("It fails here"), error.line)
        finding = Finding(
            "template-error", ERROR, f"No chat can be rendered. {error}", evidence, ""
        )
        yield _with_new_template(exam, finding, "Correct that line.")
    elif exam.given.messages and isinstance(refusal := exam.sent(OLLAMA), LLMLabError):
        evidence = exam.at_line(Evidence("It was sent"), getattr(refusal, "line", None))
        fix = "Leave out what it cannot take, or use a TEMPLATE that has a place for it."
        yield Finding("template-error", ERROR, f"Ollama refuses this. {refusal}", evidence, fix)


def in_a_modelfile(check: Check) -> Check:
    """One of the checks of any template, with its fix worded for Ollama."""

    def checked(exam: Exam) -> Iterator[Finding]:
        for finding in check(exam) if not _is_bare(exam) else ():
            if finding.severity != INFO and "in training" not in finding.message:
                plain = replace(finding, llama_cpp=None, transformers=None, changes={})
                yield _with_new_template(exam, plain)

    return checked


def of_the_gguf(check: Check) -> Check:
    """A check of the file itself, by its own template. A bad TEMPLATE would mislead it."""
    return lambda exam: check(Exam(_as_makers_meant(exam.model), Given()))


def closer_not_stop(exam: Exam) -> Iterator[Finding]:
    if _is_bare(exam) or not (exam.template and exam.turns):
        return
    ending, listed = exam.turns.after_reply, _stop_list(exam.model.as_created[0])
    if any(token.id in exam.vocabulary.stop_ids for token in exam.enders):
        return
    needed = _stops_of(exam.model, exam.template)[:1]
    own = (
        exam.prompt.chat.ollama.stop
        if exam.prompt and exam.prompt.chat and exam.prompt.chat.ollama
        else listed
    )
    if not needed or _ends(own, ending):
        return
    evidence = exam.evidence("A finished reply", ANSWERS + ending, writes=needed[0], after=ANSWERS)
    if _ends(listed, ending):
        message = "The request's stop list replaces the Modelfile's, and lacks the end of a turn."
        fix = f'Send both: "stop": {json.dumps([*own, *listed], ensure_ascii=False)}'
        yield Finding("stop-list-replaced", ERROR, message, evidence, fix)
        return
    closer = named(exam.enders[0]) if exam.enders else repr(needed[0])
    message = f"A reply ends at {closer}, which is neither a stop token nor in Ollama's stop list."
    changes = {"stop": [*listed, *needed]}
    yield Finding("closer-not-stop", ERROR, message, evidence, _lines(changes), changes=changes)


def engines_differ(exam: Exam) -> Iterator[Finding]:
    """Compare Ollama's template with the GGUF's own, which the model's makers wrote."""
    if _is_bare(exam) or not (exam.template and exam.has_model):
        return
    if not exam.model.templates:
        exam.gaps.append("whether Ollama's template is the model's own, since the GGUF has none")
        return
    chats = [exam.served(messages).chat for messages in (PROBE[:1], WITH_SYSTEM)]
    for chat in filter(None, [exam.prompt.chat if exam.prompt else None, *chats]):
        try:
            ours, theirs = _in_both(exam, chat)
        except LLMLabError as error:
            exam.gaps.append(f"one chat beside the GGUF's template ({str(error).rstrip('.')})")
            continue
        if ours.ids != theirs.ids:
            at = common_prefix(ours.ids, theirs.ids)
            has = [
                _readable("".join(t.text for t in each.tokens[at : at + 80]))[:40]
                for each in (ours, theirs)
            ]
            message = (
                f"Ollama's template and the GGUF's own part at token {at + 1:,}. Ollama goes on "
                f"{has[0]!r}, and llama.cpp {has[1]!r}."
            )
            if not re.search(r"\.(Messages|Response)", exam.source or ""):
                message += (
                    " The template has no {{ .Response }}, so nothing closes an earlier reply."
                )
            if "\r" in has[0] and "\r" in (exam.source or ""):
                message += " The Modelfile has Windows line ends, which Ollama keeps."
            before = Evidence(
                "Before that" if at else "They differ from the start",
                text=_readable("".join(t.text for t in ours.tokens[:at][-80:]))[-40:],
            )
            evidence = exam.at_line(before, ours.tokens[min(at, len(ours.tokens) - 1)].line)
            yield _with_new_template(
                exam, Finding("engines-differ", WARNING, message, evidence, "")
            )
            return


def prompt_truncated(exam: Exam) -> Iterator[Finding]:
    if exam.prompt and (chat := exam.prompt.chat) and (finding := truncation(exam.model, chat)):
        yield finding


def truncation(model: Header, chat: Chat) -> Finding | None:
    """The finding for a chat of which Ollama drops a part."""
    if not chat.ollama or not (lost := " and ".join(ollama.losses(chat.messages, chat.ollama))):
        return None
    setup = chat.ollama
    room = min(setup.num_ctx or 0, setup.trained_length or setup.num_ctx or 0)
    message = f"Ollama drops {lost}, and does not say so. Its context holds {room:,} tokens."
    whole = replace(chat, ollama=replace(setup, num_ctx=None, skipped=0))
    with without_origins():
        length = len(model.tokenizer.encode(render_chat(model.tokenizer, whole).text))
    needed = min(
        2 ** (length + 256).bit_length(), setup.trained_length or 2**31
    )  # with room to reply
    changes = {"num_ctx": needed} if needed > length else {}
    fix = _lines(changes) if changes else f"Shorten it. The model was trained on {needed:,} tokens."
    if changes and chat.route in OLLAMAS:
        fix = f'Send "options": {{"num_ctx": {needed}}}. Or else: {fix}'
    evidence = Evidence(f"The whole prompt has {length:,} tokens")
    return Finding("prompt-truncated", ERROR, message, evidence, fix, changes=changes)


def facts(exam: Exam) -> Iterator[str]:
    modelfile = exam.model.as_created[0]
    stops = [named(exam.token(id)) for id in sorted(exam.vocabulary.stop_ids)]
    yield f"Ollama stops on {', '.join([*stops[:8], *map(repr, _stop_list(modelfile)[:8])]) or 'nothing'}."
    theirs, ours = exam.model.templates.get("default", ""), exam.template
    if ours and "tools" in theirs and "tools" not in ours.variables:
        yield "The GGUF's template takes tools. Ollama's does not, so it refuses a request that has any."
    if ours and "<think>" in theirs and not ours.can_think:
        yield "The GGUF's template has thoughts. Ollama's does not, so they will come in the content."
    if "num_ctx" not in modelfile.parameters:
        yield (
            f"No num_ctx is set, so {ollama.NUM_CTX:,} is assumed. With 23 GiB of GPU memory, or with "
            "OLLAMA_CONTEXT_LENGTH, Ollama takes another."
        )


def with_fixes_once(findings: Iterable[Finding]) -> Iterator[Finding]:
    """A whole template is long, so only the first finding that it mends shows it."""
    first = None
    for finding in findings:
        if TEMPLATE in finding.changes and first:
            yield replace(finding, fix=f"Use the TEMPLATE that is given for {first}.")
        else:
            first = first or (finding.code if TEMPLATE in finding.changes else None)
            yield finding


def is_for_a_modelfile(changes: Mapping[str, Any]) -> bool:
    return bool(changes) and changes.keys() <= {TEMPLATE, *OPTIONS}


def changed(model: Model, changes: Mapping[str, Any]) -> Model:
    """The model with these lines in its Modelfile."""
    old = model.modelfile or Modelfile(model.file.location)
    chosen = model.chosen_template.source if model.chosen_template else ""
    parameters = {name: value for name, value in changes.items() if name != TEMPLATE}
    new = Modelfile("", changes.get(TEMPLATE, chosen), parameters=parameters).over(old)
    return Model(replace(model.file, modelfile=new), model.kernels_name, model.memory_budget)


def _is_bare(exam: Exam) -> bool:
    return "".join((exam.source or "").split()) in ("{{.Prompt}}", "{{.Prompt}}{{.Response}}")


def _stop_list(modelfile: Modelfile) -> list[str]:
    return one_or_many(modelfile.parameters.get("stop", ()))


def _stops_of(model: Header, template: Template) -> list[str]:
    stops = template_stops(template, model.tokenizer, {})
    return [*(token.text for token in stops.tokens), *stops.words]


def _ends(words: Sequence[str], ending: str) -> bool:
    return any(word.strip() and word in ending for word in words)


def _readable(text: str) -> str:
    for mark, word in READABLE.items():
        text = text.replace(mark, word)
    return text


def _lines(changes: Mapping[str, Any]) -> str:
    lines = [
        line(name if name == TEMPLATE else f"PARAMETER {name}", str(each))
        for name, value in changes.items()
        for each in one_or_many(value)
    ]
    return "\n".join(["Put this in the Modelfile, and run ollama create again:", *lines])


def _in_both(exam: Exam, chat: Chat) -> tuple[Prompt, Prompt]:
    """The chat's prompt in Ollama, uncut, and under the GGUF's template with the same opening messages."""
    setup = replace(chat.ollama or ollama.Setup(), num_ctx=None, skipped=0)
    whole = ollama.messages_for(chat.messages, setup, is_request=False)
    messages = [m | {"reasoning_content": m.get("reasoning")} for m in whole]
    kwargs = {name: value for name, value in chat.variables.items() if name != "tools"}
    body = {
        "messages": messages,
        "tools": chat.variables.get("tools"),
        "chat_template_kwargs": kwargs,
    }
    theirs = _as_makers_meant(exam.model).request(body, LLAMA_CPP, parse_special=True, now=chat.now)
    thinking = {"enable_thinking": True} if chat.template.can_think else {}
    ours = replace(chat, ollama=setup, parse_special=True, variables={**thinking, **chat.variables})
    return make_prompt(exam.tokenizer, ours), theirs


def _as_makers_meant(model: Model) -> Model:
    plain = copy(model.under(LLAMA_CPP))
    plain.chosen_template = None
    return plain


def _with_new_template(exam: Exam, finding: Finding, by_hand: str = "") -> Finding:
    """The finding, with a Go template made from the GGUF's as its fix, if nothing is lost by that."""
    model = _as_makers_meant(exam.model)
    has_more = any(word in (exam.source or "") for word in (".Tools", ".Think"))
    source = None if has_more or not model.templates else _translated(model)
    if source is None:
        theirs = "the GGUF's template" if exam.has_model and model.templates else "the model's card"
        return replace(
            finding, fix=by_hand or f"Change the TEMPLATE, so that it agrees with {theirs}."
        )
    changes: dict[str, Any] = {TEMPLATE: source, "stop": _stops_of(model, model.template)}
    changes["stop"] = list(
        dict.fromkeys([*changes["stop"], *_stop_list(exam.model.modelfile or Modelfile(""))])
    )
    limit = " It covers plain chats, and not tools or thinking."
    fix = f"{by_hand} {_lines(changes)}\nThat is the GGUF's template, written in Go.{limit}"
    return replace(finding, fix=fix.strip(), changes=changes)


def _translated(model: Model) -> str | None:
    """A Go template that writes plain chats as the GGUF's does. None if this simple form cannot.

    It is made of the text that the GGUF's template puts between one message and the next.
    """

    def text(messages: Sequence[MessageLike]) -> str:
        return model.request({"messages": messages}, parse_special=True, now=SOME_DAY).text

    def between(whole: str, first: str, second: str) -> str:
        start = whole.index(first) + len(first)
        part = whole[start : whole.index(second, start) if second else None]
        return part.replace("{{", '{{ "{{" }}')

    try:
        alone, instructed = text(PROBE), text(WITH_SYSTEM)
        source = (
            "{{ if .System }}" + between(instructed, "", SYSTEM)
            + "{{ .System }}" + between(instructed, SYSTEM, ASKS)
            + "{{ else }}" + between(alone, "", ASKS)
            + "{{ end }}{{ range $i, $_ := .Messages }}\n"
            + "{{- $last := eq (len (slice $.Messages $i)) 1 }}\n"
            + '{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}' + between(alone, ASKS_AGAIN, "")
            + "{{ else }}" + between(alone, ASKS, ANSWERS)
            + '{{ end }}\n{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}'
            + between(alone, ANSWERS, ASKS_AGAIN)
            + "{{ end }}\n{{- end }}{{ end }}"
        )  # fmt: skip
        line(TEMPLATE, source)  # which refuses what a Modelfile cannot hold
        template = ollama.go_template(source)
        chats = (PROBE[:1], PROBE, WITH_SYSTEM[:2], LONGER)
        return source if all(template.render(chat).text == text(chat) for chat in chats) else None
    except (LLMLabError, ValueError):
        return None
