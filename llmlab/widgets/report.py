"""The doctor's report. A card opens on its evidence, and a button writes the repaired copy."""

import ipywidgets
from markupsafe import Markup

from llmlab.doctor.finding import INFO
from llmlab.doctor.report import Repair, Report
from llmlab.errors import InputError
from llmlab.files import as_path
from llmlab.views.report import repair_view, report_view
from llmlab.widgets.base import Explorer, button, labelled, row


class ReportExplorer(Explorer):
    def __init__(self, report: Report) -> None:
        super().__init__()
        self.repair: Repair | None = None  # once the button has written one
        self.path = labelled(ipywidgets.Text, "Save as", 300, value="fixed.gguf")
        self._controls = row(self.path, button("Repair", self.write_copy, "Write a mended copy"))
        self._show(report)

    def view(self) -> Markup:
        if self.repair:
            return repair_view(self.repair, self._opened)
        return report_view(self.value, self._opened)

    def static_view(self) -> Markup:
        return report_view(self.value)

    def pick(self, kind: str, number: int) -> None:
        self._opened ^= {number}
        self.redraw()

    def write_copy(self) -> None:
        """One click is too easy a way to lose a file, so this replaces none."""
        with self.reporting():
            if not self.path.value.strip() or as_path(self.path.value).exists():
                raise InputError("Give the copy a name that no file has yet.")
            self.repair = self.value.repair(self.path.value)
            self._show(self.repair.report)

    def _show(self, report: Report) -> None:
        self.value = report  # the one on show
        self._opened = {i for i, f in enumerate(report.findings[:1]) if f.severity != INFO}
        self.children = [self.pane, *[self._controls] * report.can_repair, self.problem]
        self.redraw()
