"""Does the engine stop where the template ends a reply? Can the stop strings ever match?"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from llmlab.cache.reuse import common_prefix
from llmlab.checks import some_of
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding, named, setting
from llmlab.doctor.remedies import (
    by_repair,
    role_key,
    same_template_mended,
    stopping_on,
    stopping_on_id,
)
from llmlab.model import Model
from llmlab.prompts.markers import markers_in
from llmlab.templates.probe import ANSWERS, looks_like_marker, spelled_in
from llmlab.tokenizer.token import HIDDEN, Token
from llmlab.tokenizer.vocabulary import END_OF_GENERATION, STOPPING_ROLES

RUNS_ON = "The model will finish its answer and keep writing."
MOST_MARKERS = 2000
_LABEL = re.compile(r"^[^\n:]{1,40}:|^[^\n]{1,40}$", re.MULTILINE)  # "User:", or a short line
_HEADING = re.compile(r"#{1,6} ?\w{1,30}:")  # wherever it stands


def closer_not_stop(exam: Exam) -> Iterator[Finding]:
    if not ((turns := exam.turns) and exam.enders):
        return
    closer, enders = exam.enders[0], {token.id for token in exam.enders}
    ours, listed = exam.vocabulary.stop_ids, exam.transformers_stop_ids
    theirs = {exam.vocabulary.roles.get("eos")} if listed is None else listed
    if enders & ours and enders & theirs:
        return
    after = turns.after_last_reply if closer.text in turns.after_last_reply else turns.after_reply
    evidence = exam.evidence("A finished reply", ANSWERS + after, [closer.id], closer.text, ANSWERS)
    ends = f"The template ends a reply with {named(closer)}"
    in_config = f"add {closer.id} to eos_token_id in generation_config.json"
    unless = "" if listed is not None else f", unless generation_config.json lists {closer.id}"
    other = "stops" if enders & theirs else f"runs on{unless}"
    if not enders & ours:
        changes = stopping_on(exam, closer.id)
        fix = by_repair(exam, changes) if changes else f"Make {closer.text} the model's EOS token."
        fix += "" if enders & theirs else f"\nFor transformers, {in_config}."
        message = f"{ends}, but {_stopping(exam, ours)}. {RUNS_ON}"
        yield Finding("closer-not-stop", ERROR, message, evidence, fix, "runs on", other, changes)
    elif listed is not None:
        message = f"{ends}, but in transformers {_stopping(exam, listed)}. {RUNS_ON}"
        yield Finding(
            "closer-not-stop",
            WARNING,
            message,
            evidence,
            f"For transformers, {in_config}.",
            "stops",
            other,
        )
    else:
        message = f"{ends}, which is not its EOS. A GGUF does not hold transformers' own stop ids."
        fix = f"Nothing for llama.cpp. For transformers, {in_config} if it is not there."
        yield Finding("closer-not-stop", INFO, message, evidence, fix, "stops", other)


def no_closer(exam: Exam) -> Iterator[Finding]:
    """Report a template that has turn markers but no end token. Plain-text formats use stop strings."""
    if not exam.turns or exam.enders:
        return
    after_reply = exam.turns.after_reply
    following = {token.id for token in markers_in(after_reply, exam.tokenizer)}
    if following and not following & exam.vocabulary.stop_ids:
        changes, fix = same_template_mended(
            exam, "Have the template write an end token after a reply."
        )
        message = f"The template writes no end token after a reply, only the next header. {RUNS_ON}"
        evidence = exam.evidence("A finished reply", ANSWERS + after_reply, writes=ANSWERS)
        yield Finding(
            "closer-not-stop", ERROR, message, evidence, fix, "runs on", "runs on", changes
        )


def stop_is_text(exam: Exam) -> Iterator[Finding]:
    ours, listed = exam.vocabulary.stop_ids, exam.transformers_stop_ids
    openers = _openers(exam)
    for id in sorted(ours | (listed or set())):
        if not 0 <= id < len(exam.tokenizer):
            continue
        token, is_ours = exam.token(id), id in ours
        if _is_text(exam, token):
            severity, does = ERROR if is_ours else WARNING, "is an ordinary piece of text"
            harm = "A reply will be cut off wherever it has that text."
        elif is_ours and id in openers:
            severity, does = WARNING, "opens a turn"
            harm = "It is never the end of a reply, so it cannot stand in for one."
        else:
            continue
        roles = [role for role in STOPPING_ROLES if exam.vocabulary.roles.get(role) == id]
        where = " and ".join(map(role_key, roles)) or "generation_config.json"
        changes = _without(exam, roles)
        fix = by_repair(exam, changes) if changes else f"Put the real end token in {where}."
        ours_does, theirs_does = (
            "stops on it" if id in ids else "does not" for ids in (ours, listed or ())
        )
        yield Finding(
            "stop-is-text",
            severity,
            f"The stop token {named(token)} {does}. {harm}",
            Evidence(
                f"It is of the type {token.type.name}, and comes from {where}",
                (token,),
                frozenset({0}),
            ),
            fix,
            None if listed is None else ours_does,
            None if listed is None else theirs_does,
            changes,
        )


def pad_is_eos(exam: Exam) -> Iterator[Finding]:
    pad = exam.vocabulary.roles.get("pad")
    ending = exam.enders[0].id if exam.enders else exam.vocabulary.roles.get("eos")
    if pad is not None and pad in (ending, exam.vocabulary.roles.get("eos")):
        yield Finding(
            "pad-is-eos",
            INFO,
            f"{named(exam.token(pad))} is both the padding and an end token. A fine-tune whose "
            "collator masks padding by its id will never learn to write it.",
            Evidence(f"{role_key('pad')} is {pad}", (exam.token(pad),), frozenset({0})),
            "Before fine-tuning, set tokenizer.pad_token to a token that the data never has.",
        )


def _stopping(exam: Exam, ids: frozenset[int]) -> str:
    tokens = [named(exam.token(id)) for id in sorted(ids) if 0 <= id < len(exam.tokenizer)]
    if not tokens:
        return "no token stops generation"
    return f"only {some_of(tokens, 6)} {'stops' if len(tokens) == 1 else 'stop'} generation"


def _is_text(exam: Exam, token: Token) -> bool:
    """Whether a stop token is ordinary text. A format's own ending, like RWKV's blank line, is not."""
    is_formats = len(token.text) > 1 and exam.turns and exam.turns.after_last_reply == token.text
    return not (token.type in HIDDEN or looks_like_marker(token.text) or is_formats)


def _openers(exam: Exam) -> set[int]:
    """The ids of the markers that open a turn, less any that also end a reply, as in GLM."""
    if not (turns := exam.turns):
        return set()
    last, later = (
        [token.id for token in markers_in(text, exam.tokenizer)]
        for text in (turns.after_last_reply, turns.after_reply)
    )
    openers = {*exam.reply_openers, *later[1:]} - {*last, *(t.id for t in exam.enders[:1])}
    return openers - {exam.vocabulary.roles.get("bos")} if _bos_is_by_name(exam) else openers


def _bos_is_by_name(exam: Exam) -> bool:
    """Whether the template writes bos_token. It may do so before every turn, where BOS is also EOS."""
    return bool(exam.template and "bos_token" in exam.template.variables)


def _without(exam: Exam, roles: list[str]) -> dict[str, Any]:
    """The changes that remove these stop roles. EOS is reassigned, to the closer or the one other stop."""
    changes: dict[str, Any] = {role_key(role): None for role in roles if role != "eos"}
    if "eos" not in roles:
        return changes
    reads_eos = exam.template and "eos_token" in exam.template.variables
    closers = [] if reads_eos else [token.id for token in exam.enders[:1]]
    known = [
        id for id in exam.vocabulary.stop_ids if exam.vocabulary.texts[id] in END_OF_GENERATION
    ]
    others = closers or known
    return changes | {role_key("eos"): others[0]} if len(others) == 1 else {}


def stop_string_hidden(
    words: Sequence[str],
    controls: Iterable[Token],
    stop_ids: frozenset[int],
    model: Model | None = None,
) -> Iterator[Finding]:
    """Report stop strings that spell one of `controls`. Control tokens are not printed, so none matches."""
    for token in {token.id: token for token in controls if token.id not in stop_ids}.values():
        for word in [word for word in words if token.text in word][:1]:
            yield Finding(
                "stop-string-hidden",
                WARNING,
                f"The stop string {word!r:.80} can never match. {named(token)} is a control token, "
                "and those print as nothing, while stop strings are sought in the printed text.",
                Evidence("The model would write", (token,), frozenset({0})),
                f"Stop on the token: {stopping_on_id(model, token.id)}",
            )


def stop_string_near_miss(words: Sequence[str], texts: dict[str, str]) -> Iterator[Finding]:
    """Report stop strings that almost match a marker in `texts`: the prompt, template or reply, by name."""
    markers = {where: _markers(text) for where, text in texts.items()} if words else {}
    # A list may spell one marker in several ways, to be safe.
    right = [word.strip() for word in words if word.strip() and _occurs(word, texts)]
    covered = {m for found in markers.values() for m in found if any(word in m for word in right)}
    for word in words:
        if _occurs(word, texts):
            continue
        near = (
            (where, m)
            for where in texts
            for m in markers[where]
            if _is_near(word, m) and m not in covered
        )
        if found := next(near, None):
            where, marker = found
            yield Finding(
                "stop-string-near-miss",
                WARNING,
                f"The stop string {word!r} is not in {where}, but {marker!r} is. They must match "
                "exactly, so it will never fire.",
                Evidence(f"In {where}", text=_around(texts[where], marker)),
                f"Use {setting('stop', marker)}.",
            )


def _occurs(word: str, texts: dict[str, str]) -> bool:
    return any(word in "\n\n" + text for text in texts.values())  # a text starts on a new line


def _markers(text: str) -> list[str]:
    found = [
        *_LABEL.findall(text),
        *_HEADING.findall(text),
        *(spelling for _, spelling in spelled_in(text)),
    ]
    return list(dict.fromkeys(marker.strip() for marker in reversed(found)))[:MOST_MARKERS]


def _is_near(word: str, marker: str) -> bool:
    # A newline that was typed as a backslash and an n counts as white space too.
    ours, theirs = (re.sub(r"\s|\\n", "", text).casefold() for text in (word, marker))
    if not ours or abs(len(ours) - len(theirs)) > 2:
        return False
    start = common_prefix(ours, theirs)
    end = common_prefix(ours[start:][::-1], theirs[start:][::-1])
    a, b = (text[start : len(text) - end] for text in (ours, theirs))
    # These are not typos: "Question 3:" and "Question 2:", </answer> and <answer>, <|eom|> and <|eot|>.
    is_meant = (
        (a + b).isdigit()
        or a + b == "/"
        or (a.isalpha() and b.isalpha() and looks_like_marker(word) and a != b[::-1])
    )
    is_typo = max(len(a), len(b)) <= (2 if len(ours) >= 12 else 1) or (len(a) == 2 and a == b[::-1])
    return ours == theirs or (len(ours) >= 5 and is_typo and not is_meant)


def _around(text: str, marker: str) -> str:
    before, _, after = text.rpartition(marker)
    return before[-20:] + marker + after[:20]
