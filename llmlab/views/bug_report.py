"""The doctor's report as one page for a bug report: with the versions, and if asked without any message."""

import platform
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import PurePath

from markupsafe import Markup

from llmlab.cache.server_flags import MODELLED_VERSION
from llmlab.doctor.diagnosis import diagnose
from llmlab.doctor.exam import StandIn
from llmlab.doctor.finding import Evidence, Finding
from llmlab.doctor.report import Report
from llmlab.errors import LLMLabError, gathering_warnings
from llmlab.model import Model
from llmlab.models.overview import overview
from llmlab.phrases import count
from llmlab.prompts.ollama import VERSION as OLLAMA_VERSION
from llmlab.templates.messages import Message, transcript
from llmlab.traffic.session import Session
from llmlab.views.file import overview_view
from llmlab.views.listing import Facts
from llmlab.views.page import fill
from llmlab.views.prompt import source_view
from llmlab.views.report import finding_view, report_view
from llmlab.views.saving import background
from llmlab.views.traffic import session_view

LIBRARIES = ("llmlab", "numpy", "numba", "jinja2", "regex", "llguidance")
_LEFT_OUT = "Left out, since it may quote the input"


def bug_report(
    report: Report, model: Model | None, session: Session | None, redact: bool
) -> Markup:
    if redact:
        parts = [report_view(_redacted(report, model)), _redacted_log(session) if session else ""]
    else:
        parts = [report_view(report), session_view(session) if session else "", background(report)]
    sent = (
        list(map(_outline, report.messages))
        if redact
        else [("Messages", transcript(report.messages))]
    )
    parts += [fill("facts", title="What was sent", facts=sent)] if report.messages else []
    page = Markup().join(
        [*parts, _of_the_model(model), fill("facts", title="Versions", facts=_versions())]
    )
    if model and redact and PurePath(location := model.file.location).is_absolute():
        page = page.replace(location, PurePath(location).name)  # its folders may name the user
    return page


def _outline(message: Message) -> tuple[str, str]:
    role = (
        message.role if message.role in ("system", "user", "assistant", "tool") else "another role"
    )
    return role, count(len(message.text), "character")


def _redacted(report: Report, model: Model | None) -> Report:
    """Any sentence might quote the input. So only those stay that the doctor also says without it."""
    known: list[object] = []
    with suppress(LLMLabError):
        if model:
            alone = diagnose(_without_messages(model), engine=report.engine)
            known = [*alone.findings, *alone.facts, *alone.unchecked]
    unchecked = [each for each in report.unchecked if each in known]
    if more := len(report.unchecked) - len(unchecked):
        unchecked.append(f"{count(more, 'thing')} that this page does not name")
    return replace(
        report,
        model_name=PurePath(report.model_name).name,
        findings=_redacted_findings(report.findings, known),
        facts=tuple(fact for fact in report.facts if fact in known),
        unchecked=tuple(unchecked),
        runs=(),
    )


def _without_messages(model: Model) -> Model:
    if not model.modelfile:
        return model
    file = replace(model.file, modelfile=replace(model.modelfile, system="", messages=()))
    bare = Model(file, model.kernels_name, model.memory_budget)
    return bare.with_template(model.chosen_template) if model.chosen_template else bare


def _redacted_findings(
    findings: Iterable[Finding], known: Collection[object]
) -> tuple[Finding, ...]:
    def bare(finding: Finding) -> Finding:
        rows = f" It is in {count(len(finding.rows), 'row')}." if finding.rows else ""
        place = Evidence(_LEFT_OUT)
        fix = "Its author can read that by running the doctor without --report."
        return Finding(
            finding.code, finding.severity, f"Its details are left out.{rows}", place, fix
        )

    return tuple(each if each in known else bare(each) for each in findings)


def _redacted_log(session: Session) -> Markup:
    facts = [("Requests", session.summary), ("Not checked", _LEFT_OUT)]
    cards = map(finding_view, _redacted_findings(session.findings, ()))
    return fill("facts", title="The log", facts=facts) + Markup().join(cards)


def _of_the_model(model: Model | None) -> Markup:
    """As much as can be read of its header and its template. The report says what cannot."""
    parts = []
    with suppress(LLMLabError), gathering_warnings():
        if model and not isinstance(model, StandIn):
            parts.append(overview_view(overview(model.file)))
        if model:
            parts.append(source_view("The chat template", model.template.source))
    return Markup().join(parts)


def _versions() -> Facts:
    installed = []
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            installed.append((name, version(name)))
    system = f"{platform.python_version()}, on {platform.system()} {platform.machine()}"
    engines = f"{MODELLED_VERSION}; Ollama {OLLAMA_VERSION}"
    return [*installed, ("Python", system), ("Engines modelled", engines)]
