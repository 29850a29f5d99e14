"""Is there a template, does it run, and is it this model's?"""

import re
from collections.abc import Iterator, Sequence

from llmlab.cache.reuse import common_prefix
from llmlab.checks import some_of
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding, Severity, setting
from llmlab.doctor.refusals import smallest_cure
from llmlab.doctor.remedies import (
    another_template,
    by_repair,
    fitting_formats,
    own_turn_markers,
    same_template_mended,
)
from llmlab.errors import InputError, LLMLabError, MisplacedImageError, TemplateError
from llmlab.prompts.markers import markers_in
from llmlab.prompts.prompt import Prompt
from llmlab.templates.environment import DIALECTS, LLAMA_CPP
from llmlab.templates.messages import MessageLike
from llmlab.templates.probe import ANSWERS, ASKS, PROBE, Turns, is_unmistakable, turn_markers
from llmlab.tokenizer.vocabulary import PREFIX

_TUNED = re.compile(r"instruct|chat|\d[bm][-_ ]it\b", re.IGNORECASE)
_END_OF_TEXT = re.compile(r"</s>|<eos>|end.?of.?(text|sentence)", re.IGNORECASE)


def template_missing(exam: Exam) -> Iterator[Finding]:
    if exam.source is not None or exam.trial.error:
        return
    fits, markers = fitting_formats(exam.tokenizer), own_turn_markers(exam.tokenizer)
    names = " ".join(
        str(exam.model.file.metadata.get(f"general.{k}", "")) for k in ("name", "finetune")
    )
    # Base models often have the markers too. But their EOS ends a text, and not a turn.
    ends_turns = not _END_OF_TEXT.search(exam.vocabulary.role_text("eos"))
    pools = any(key.endswith(".pooling_type") for key in exam.model.file.metadata)
    embeds = pools or exam.vocabulary.model in ("bert", "t5")
    is_for_chat = not embeds and (_TUNED.search(names) or (markers and ends_turns))
    fitting = f"Its vocabulary fits {', '.join(fits) or 'no format that has markers'}."
    evidence = exam.evidence("The vocabulary's turn markers", "".join(markers[:8]))
    evidence = evidence if markers else Evidence("The vocabulary has no turn markers")
    if not is_for_chat:
        message = f"There is no template, as is usual for a base model. A chat would get ChatML. {fitting}"
        fix = (
            f"Give it raw text. If it is a chat model, name its format with {setting('template')}."
        )
        yield Finding("template-missing", INFO, message, evidence, fix)
        return
    changes, fix = another_template(exam, "Copy the template from the original model.")
    is_right = "chatml" in fits
    message = f"This chat model has no template, so llama.cpp will use ChatML. {fitting}"
    ours = "uses ChatML, which " + ("fits" if is_right else "the model may never have seen")
    severity = WARNING if is_right else ERROR
    yield Finding(
        "template-missing", severity, message, evidence, fix, ours, "refuses to chat", changes
    )


def template_error(exam: Exam) -> Iterator[Finding]:
    trial, chosen = exam.trial, exam.given.engine
    failing = {engine: t.error for engine, t in exam.trials.items() if t.error and not t.template}
    if trial.error and not trial.template:
        # No named format writes tool calls, so none can stand in for a template that does.
        by_hand = (
            "Correct that line." if trial.error.line else "Use the model's own Jinja template."
        )
        changes, fix = (
            ({}, by_hand) if "tools" in (exam.source or "") else another_template(exam, by_hand)
        )
        message = f"No chat can be rendered. {trial.error}"
        yield Finding(
            "template-error", ERROR, message, _where(exam, trial.error), fix, changes=changes
        )
    elif failing:
        [(engine, error)] = failing.items()
        yield Finding(
            "template-error",
            ERROR if engine == chosen else WARNING,
            f"No chat can be rendered in {engine}, though the other engine's Jinja runs it. {error}",
            _where(exam, error),
            "Write that line in a way that both engines know.",
            llama_cpp="fails" if engine == LLAMA_CPP else "renders it",
            transformers="renders it" if engine == LLAMA_CPP else "fails",
        )
    elif trial.error:
        needs = " and ".join(trial.supplied)
        where = " and ".join(engine for engine, each in exam.trials.items() if each.error)
        message = (
            f"In {where}, the template fails on a plain chat, but renders when it is given {needs}."
        )
        fix = f"Send {needs} with every request. The other checks used stand-ins."
        yield Finding("template-error", INFO, message, _where(exam, trial.error), fix)
    if trial.template and exam.given.messages:
        yield from _on_the_users_messages(exam, [e for e in DIALECTS if e not in failing])


def _on_the_users_messages(exam: Exam, engines: list[str]) -> Iterator[Finding]:
    """Report an engine that cannot render the user's messages. llama.cpp adapts them, so it fails less."""
    messages, chosen = exam.given.messages or (), exam.given.engine
    errors = {e: sent for e in engines if isinstance(sent := exam.sent(e), LLMLabError)}
    errors = {e: error for e, error in errors.items() if not isinstance(error, MisplacedImageError)}
    if not errors:
        return
    engine = chosen if chosen in errors else next(iter(errors))

    def renders(changed: Sequence[MessageLike]) -> bool:
        return bool(changed) and isinstance(exam.sent(engine, changed), Prompt)

    error, severity = errors[engine], ERROR if engine == chosen else WARNING
    if engine != chosen and messages[0]["role"] == "system" and renders(messages[1:]):
        severity = INFO  # it refuses a system message on purpose
    cure = None if isinstance(error, InputError) else smallest_cure(messages, renders)
    does = ["renders them" if e in engines and e not in errors else "fails" for e in DIALECTS]
    where = "" if len(errors) == len(DIALECTS) else f" in {engine}"
    yield Finding(
        "template-error",
        severity,
        f"These messages cannot be rendered{where}. {error}" + (f" {cure.fault}" if cure else ""),
        _where(exam, error),
        cure.change if cure else "No change to one message helps. Send what that error asks for.",
        llama_cpp=does[0],
        transformers=does[1],
    )


def template_mismatch(exam: Exam) -> Iterator[Finding]:
    if not (turns := exam.turns):
        return
    known = exam.vocabulary.ids
    written = turn_markers(turns.after_last_reply + turns.after_reply + turns.before_reply)
    absent = [marker for marker in written if marker not in known]
    own = own_turn_markers(exam.tokenizer) if absent else []
    # With no markers of its own, a model may have been tuned on these as text. It must still stop.
    if not own and (_closes_with_a_token(exam, turns) or not any(map(is_unmistakable, absent))):
        return
    changes, fix = another_template(exam, "Use the template that this model was tuned with.")
    has = (
        f"It has markers of its own, such as {some_of(own, 4)}."
        if own
        else "It has no turn markers."
    )
    harm = "answer badly" if _closes_with_a_token(exam, turns) else "answer badly, and may not stop"
    yield Finding(
        "template-mismatch",
        ERROR,
        f"The template marks turns with {some_of(absent, 4)}, which the vocabulary lacks. {has} "
        f"The model will read them as pieces of text, and so {harm}.",
        exam.evidence(f"{absent[0]} is read as", absent[0], writes=absent[0]),
        fix,
        changes=changes,
    )


def _closes_with_a_token(exam: Exam, turns: Turns) -> bool:
    after = turns.after_last_reply.strip() or turns.after_reply.strip()
    return any(token.start == 0 for token in markers_in(after, exam.tokenizer))


def generation_prompt(exam: Exam) -> Iterator[Finding]:
    if not (turns := exam.turns):
        return
    opening = (exam.plain(PROBE[:1], True) or "").rpartition(ASKS)[2]
    chat = exam.prompt and exam.prompt.chat
    if exam.vocabulary.add_eos:
        changes = {PREFIX + "add_eos_token": False}
        message = (
            "The tokenizer adds EOS after every prompt, which ends the reply before it starts."
        )
        evidence = Evidence("The end of a prompt", tuple(exam.usual_start[-6:]), frozenset({5}))
        fix, engines = by_repair(exam, changes), ("adds it", "does not, by apply_chat_template")
        yield Finding("generation-prompt", ERROR, message, evidence, fix, *engines, changes)
    elif fault := _fault_in(opening, turns, exam):
        severity, harm = fault
        header = turns.before_reply[-60:]
        by_hand = f"With add_generation_prompt, have the prompt end exactly with {header!r}."
        changes, fix = same_template_mended(exam, by_hand) if severity == ERROR else ({}, by_hand)
        message = f"A past reply follows {turns.before_reply!r}, but a prompt ends with {opening!r}. {harm}"
        evidence = exam.evidence("The end of a prompt", ASKS + opening, writes=ANSWERS)
        yield Finding("generation-prompt", severity, message, evidence, fix, changes=changes)
    elif chat and exam.prompt and not chat.add_generation_prompt:
        is_asking = chat.messages and not chat.messages[-1].is_reply
        if is_asking and exam.served(chat.messages).text != exam.served(chat.messages, False).text:
            message = (
                "This prompt does not open the assistant's turn, so the model may write anybody's."
            )
            evidence = Evidence("The prompt ends", exam.prompt.tokens[-8:])
            yield Finding(
                "generation-prompt",
                WARNING,
                message,
                evidence,
                f"Send {setting('add_generation_prompt', True)}.",
            )


def _fault_in(opening: str, turns: Turns, exam: Exam) -> tuple[Severity, str] | None:
    """What is wrong with the generation prompt, `opening`, compared with the header of a past reply.

    Once it has named the speaker, it may stop early or go on, as into a thinking block.
    """
    header, agreed = turns.before_reply, common_prefix(opening, turns.before_reply)
    lacks, adds = header[agreed:], opening[agreed:]
    if lacks.strip() and lacks in adds:  # it puts a turn of its own first, such as a reminder
        return None
    users_words = set(re.findall(r"\w+", turns.after_reply))
    speaker = [word for word in re.finditer(r"\w+", header) if word[0] not in users_words]
    if lacks.strip() and not any(word.end() <= agreed for word in speaker):
        return ERROR, "Nothing tells the model that it is the assistant's turn."
    assert exam.template is not None
    closer = exam.enders[0].text if exam.enders else None
    rest = header[header.rfind("<", 0, agreed + 1) :]  # from the marker in which they differ
    if lacks.strip() and exam.probed and exam.probed.after_thought.endswith(rest):
        return None  # the model may think first, and writes that part afterwards
    if lacks.strip(" ") and turns.after_reply.endswith(lacks):  # every header ends so
        return ERROR if lacks.strip() else WARNING, "It lacks the end of the header."
    if not lacks and adds.strip() and speaker and header.endswith(adds) and speaker[0][0] in adds:
        return ERROR, "The assistant's turn is opened twice."
    if not lacks and closer and adds.rstrip().endswith(closer):
        return ERROR, "It closes the turn that it has just opened."
    if not lacks and adds and not adds.strip():
        return WARNING, "The model never saw that white space there."
    return None


def _where(exam: Exam, error: LLMLabError) -> Evidence:
    line = error.line if isinstance(error, TemplateError) else None
    return exam.at_line(Evidence("It fails here" if line else "It has no one line to blame"), line)
