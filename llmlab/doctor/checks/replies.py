"""Did a reply reach its client as it was meant: whole, and with no thought or marker in its content?"""

import re
from collections.abc import Iterator

from llmlab.checks import some_of
from llmlab.doctor.answer import Answer
from llmlab.doctor.checks.calls import (
    calls_in_text,
    constraint_broken,
    tool_call_as_text,
    tool_call_invalid,
    tool_call_malformed,
)
from llmlab.doctor.checks.runs import is_ordinary_text
from llmlab.doctor.finding import ERROR, THINKING_OFF, WARNING, Evidence, Finding, setting
from llmlab.parsing.format import TAG, THINKING_TAG, Marker
from llmlab.stopping import StopKind
from llmlab.templates.probe import is_unmistakable

_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
_CONTROL = re.compile(r"<[|｜][^<>\s]{1,58}[|｜]>")


def reply_findings(answer: Answer, gaps: list[str]) -> Iterator[Finding]:
    """Every fault of one reply. What could not be checked is added to `gaps`."""
    yield from thought_unclosed(answer)
    yield from tool_call_malformed(answer)
    yield from tool_call_as_text(answer)
    yield from tool_call_invalid(answer, gaps)
    yield from thought_leaked(answer)
    yield from marker_leaked(answer)
    yield from constraint_broken(answer, gaps)
    if answer.prompt.chat and (answer.tools or not answer.is_parsed_by_server):
        notes = answer.format.notes
        gaps += (f"some of the reply's parts ({note.rstrip('.')})" for note in notes)


def thought_unclosed(answer: Answer) -> Iterator[Finding]:
    reply = answer.reply
    is_all_thought = reply.reasoning and not (reply.content.strip() or reply.tool_calls)
    is_unclosed = answer.problem("thought-unclosed") or (
        answer.is_parsed_by_server and is_all_thought
    )
    if not is_unclosed or answer.ending == StopKind.CANCELLED:
        return
    budget = f"end the thought sooner with {setting('reasoning_budget', 256)}"
    limit = setting("n_ctx" if answer.ending == StopKind.CONTEXT else "max_tokens")
    cause, fix = "The reply ends", f"If the limit cut it off, raise {limit}, or {budget}."
    if answer.is_cut_off:
        cause, fix = "The reply reached its limit", f"Raise {limit}, or {budget}."
    elif answer.word:
        cause = f"The stop string {answer.word!r} came"
        fix = f"Take {answer.word!r} out of {setting('stop')}: it applies to the thought too."
    elif answer.ending == StopKind.EOS:
        cause, fix = "The model ended its turn", f"Try again, or {THINKING_OFF}."
    if answer.starts_in_thought and not (answer.is_cut_off or answer.word):
        fix = (
            "The prompt opened this thought. If it reads as an answer, the model did not notice: "
            f"{THINKING_OFF}, or use the model's own template."
        )
    evidence = Evidence("The thought ends", text=reply.reasoning[-120:])
    message = f"{cause} inside the thought, so the answer is empty."
    yield Finding("thought-unclosed", ERROR, message, evidence, fix)


def thought_leaked(answer: Answer) -> Iterator[Finding]:
    thought, content = answer.format.thought, _outside_code(answer.reply.content)
    own = [thought.opens.pattern, thought.closes.pattern] if thought else []
    tags = list(re.finditer("|".join([THINKING_TAG.pattern, *own]), content))
    if answer.fields.get("reasoning_format") in ("none", "deepseek-legacy"):
        return  # the request asks for the thought in the content
    if thought and (bare := _without_markers(thought.opens, thought.closes, content)):
        message = (
            f"The thought is in the content, after {bare!r}: its markers lost their special tokens."
        )
        fix = "Have the server keep special tokens in the text, as with skip_special_tokens=False."
        evidence = Evidence.near("The content has", answer.reply.content, 0)
        yield Finding("thought-leaked", WARNING, message, evidence, fix)
        return
    if not tags:
        return
    tag = tags[0][0].strip()
    closes = bool(re.fullmatch(own[1], tags[0][0])) if own else "/" in tag
    by_server = f"Have the server take thoughts out: in llama.cpp, {setting('reasoning_format', 'deepseek')}."
    if answer.reply.reasoning:
        why = "A second thought began after the first had closed, and only the first is taken out"
        fix = (
            "Cut it from the content before that goes into the history. If it keeps coming, check that "
            "old turns reach the model without their thoughts."
        )
    elif closes and answer.starts_in_thought:
        why = f"The prompt opened the thought, so the reply has only its {tag}, and the server missed that"
        fix = f"{by_server} Or cut the content at {tag} yourself."
    elif not thought or not re.fullmatch("|".join(own), tags[0][0]):
        why = "The template has no such tag, so a parser that follows it does not look for one"
        fix = "Use the template that the model was trained with, or cut the thought out yourself."
    elif closes:
        why = "It closes a thought that neither the prompt nor the reply opened"
        fix = (
            f"Have the template's generation prompt end with {thought.opens}, as the model expects."
        )
    elif content[: tags[0].start()].strip() or not answer.is_parsed_by_server:
        why = "A thought is taken out only at the very start of a reply"
        fix = "Cut it from the content. If thinking is off and the model thinks anyway, turn it on."
    else:
        why, fix = "The server did not take the thought out", by_server
    evidence = Evidence.near("The content has", answer.reply.content, tags[0].start())
    yield Finding("thought-leaked", WARNING, f"{tag} is in the content. {why}.", evidence, fix)


def _without_markers(opens: Marker, closes: Marker, content: str) -> str | None:
    """What is left of a thought's opening, such as `analysis`, if the content starts with just that."""
    start, end = (TAG.sub("", marker.text).lstrip() for marker in (opens, closes))
    # A plain word proves little. It counts with its line break, or if it runs into the next word.
    if start.strip() and re.match(re.escape(start) + ("" if "\n" in start else "[A-Z]"), content):
        return start if end.strip() in content else None
    return None


def marker_leaked(answer: Answer) -> Iterator[Finding]:
    reply, format = answer.reply, answer.format
    fix = (
        "If the model spelled it from several tokens, the tokenizer or the training data had it as "
        "text, which the doctor can tell from the model's file. Until that is mended, stop on it: {}"
    )
    if problem := answer.problem("marker-leaked"):
        evidence = Evidence.near("The reply has", reply.text, problem.at)
        marker = TAG.match(reply.text, problem.at)
        stop = setting("stop", marker[0] if marker else None)
        yield Finding("marker-leaked", WARNING, problem.message, evidence, fix.format(stop))
        return
    content = _outside_code(reply.content)
    if not answer.is_parsed_by_server and answer.ending == StopKind.UNKNOWN:
        content = re.sub(rf"(?:{TAG.pattern})\s*\Z", "", content)  # a pasted reply's end token
    # A call that stays in the content has a finding of its own.
    is_call = any(calls_in_text(answer)) or any(tool_call_malformed(answer))
    for tag in TAG.finditer(content):
        is_html = tag[0] in ("<s>", "</s>") and "<s>" in content and "</s>" in content
        is_marker = (
            tag[0] in format.ends or _CONTROL.fullmatch(tag[0]) or _is_control(answer, tag[0])
        )
        is_reported = THINKING_TAG.match(tag[0]) or (is_call and tag[0] not in format.ends)
        if is_marker and not (is_html or is_reported):
            message = f"The control marker {tag[0]} is in the content, as text."
            evidence = Evidence.near("The content has", reply.content, tag.start())
            stop = setting("stop", tag[0])
            advice = (
                "Have the server parse the reply in the template's format."
                if tag[0] in format.markers
                else fix.format(stop)
            )
            yield Finding("marker-leaked", WARNING, message, evidence, advice)
            return


def _is_control(answer: Answer, tag: str) -> bool:
    """Whether this is a control token, or a turn's marker that the template wrote into the prompt."""
    model, tokens = answer.prompt.model, answer.prompt.tokens
    if model and tag in (token.text for token in model.tokenizer.control_tokens_in(tag)):
        return is_unmistakable(tag) or tag.isupper()
    return any(token.special and token.text == tag and is_unmistakable(tag) for token in tokens)


def stopped_early(answer: Answer, words: tuple[str, ...]) -> Iterator[Finding]:
    """For a reply that the user brought. A run has the samplers' record too, and its own check."""
    reply = answer.reply
    is_empty = not (reply.content.strip() or reply.tool_calls)
    if any(thought_unclosed(answer)) or any(tool_call_malformed(answer)):
        return  # those name the rule
    if is_empty and any(calls_in_text(answer)):
        return
    harm = "The reply is empty" if is_empty else "The reply was cut short"
    if answer.is_cut_off:
        message = f"{harm}: it reached the token limit, or the end of the context."
        fix = f"Raise {setting('max_tokens')} or {setting('n_ctx')}."
    elif (word := answer.word) and (is_empty or is_ordinary_text(word, answer.prompt)):
        message = f"{harm}: the model had not finished when it wrote the stop string {word!r}."
        fix = f"Take {word!r} out of {setting('stop')}, or make it longer."
    elif (
        not word
        and (suspects := [w for w in words if is_ordinary_text(w, answer.prompt)])
        and (is_empty or (reply.content.rstrip()[-1:] in (":", ",") and not reply.tool_calls))
    ):
        listed = some_of(list(map(repr, suspects)))
        message = f"{harm}. The server does not say why, but ordinary text holds the stop string {listed}."
        fix = f"Take that out of {setting('stop')}, or make it longer."
    elif is_empty and reply.reasoning:
        message = f"{harm}: the model closed its thought, and wrote no answer after it."
        fix = f"See whether the answer is in the thought. If so, {THINKING_OFF}."
    elif is_empty:
        message = f"{harm}: the model ended its turn before it wrote an answer."
        fix = "See that the prompt leaves something to write: it should end by opening a reply."
    else:
        return
    evidence = Evidence("The content ends", text=reply.content[-80:])
    yield Finding("stopped-early", WARNING, message, evidence, fix)


def _outside_code(text: str) -> str:
    """The text with spaces in place of code, in which an answer may well quote a tag."""
    return _CODE.sub(lambda code: " " * len(code[0]), text)
