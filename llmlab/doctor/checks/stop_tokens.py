"""Does the engine stop where the template ends a reply, and nowhere else?"""

from collections.abc import Iterator
from typing import Any

from llmlab.checks import some_of
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding, named
from llmlab.doctor.remedies import by_repair, role_key, same_template_mended, stopping_on
from llmlab.prompts.markers import markers_in
from llmlab.templates.probe import ANSWERS, looks_like_marker
from llmlab.tokenizer.spellings import END_OF_GENERATION, STOPPING_ROLES
from llmlab.tokenizer.token import HIDDEN, Token

RUNS_ON = "The model will finish its answer and keep writing."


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
    """A format of plain text is meant for a stop string. One with markers has lost its closer."""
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
    """A format may end its replies with a blank line that is one token, as RWKV's does."""
    is_formats = len(token.text) > 1 and exam.turns and exam.turns.after_last_reply == token.text
    return not (token.type in HIDDEN or looks_like_marker(token.text) or is_formats)


def _openers(exam: Exam) -> set[int]:
    """The markers of the two headers. In GLM the user's is also the only end that a reply has."""
    if not (turns := exam.turns):
        return set()
    last, later = (
        [token.id for token in markers_in(text, exam.tokenizer)]
        for text in (turns.after_last_reply, turns.after_reply)
    )
    openers = {*exam.reply_openers, *later[1:]} - {*last, *(t.id for t in exam.enders[:1])}
    return openers - {exam.vocabulary.roles.get("bos")} if _bos_is_by_name(exam) else openers


def _bos_is_by_name(exam: Exam) -> bool:
    """A template may write bos_token before every turn, on a vocabulary where that is also EOS."""
    return bool(exam.template and "bos_token" in exam.template.variables)


def _without(exam: Exam, roles: list[str]) -> dict[str, Any]:
    """The other roles can go, but EOS needs a successor: the closer, or the one other stop token."""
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
