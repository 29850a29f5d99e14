"""The doctor's report, as cards that open on their evidence."""

from collections.abc import Container
from typing import Any

from markupsafe import Markup

from llmlab.doctor.finding import INFO, Finding, Severity
from llmlab.doctor.report import Repair, Report
from llmlab.views.page import fill

SIGNS = dict(zip(Severity, "✖▲●", strict=True))


def report_view(report: Report, opened: Container[int] | None = None) -> Markup:
    """A card for each finding. A widget passes the `opened` ones; otherwise the browser folds them."""
    findings = report.findings
    live = opened is not None
    first = {0} if findings and findings[0].severity != INFO else set()
    opened = first if opened is None else opened
    return fill("report", report=report, findings=findings, opened=opened, live=live, signs=SIGNS)


def finding_view(finding: Finding) -> Markup:
    return fill("report", report=None, findings=[finding], opened={0}, live=False, signs=SIGNS)


def repair_view(repair: Repair, opened: Container[int] | None = None) -> Markup:
    changes = [("changed", change) for change in repair.changes or ["nothing"]]
    return fill("facts", title=repair.title, facts=changes) + report_view(repair.report, opened)


def report_json(report: Report) -> dict[str, Any]:
    return {
        "model": report.model_name,
        "findings": list(map(finding_json, report.findings)),
        "notes": report.notes,
        "unchecked": report.unchecked,
        "runs": [{"text": run.text, "stop": run.stop.kind} for run in report.runs],
    }


def finding_json(finding: Finding) -> dict[str, Any]:
    names = ("code", "severity", "message", "fix", "llama_cpp", "transformers")
    plain = {name: getattr(finding, name) for name in names}
    plain |= {"rows": list(finding.rows), "lines": list(finding.lines)} if finding.rows else {}
    return plain | {"evidence": str(finding.evidence), "repairable": bool(finding.changes)}
