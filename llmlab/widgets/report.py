"""The doctor's report. A card opens on its evidence, and a button writes the repaired copy."""

import ipywidgets
from markupsafe import Markup

from llmlab.doctor.finding import INFO
from llmlab.doctor.report import Repair, Report
from llmlab.errors import InputError
from llmlab.files import as_path
from llmlab.progress import progress_to
from llmlab.views.page import fill
from llmlab.views.report import repair_view, report_view
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import Pane, button, labelled, row, show


class ReportExplorer(Explorer):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.repair: Repair | None = None  # once the button has written one
        name = "Modelfile.fixed" if report.is_for_ollama else "fixed.gguf"
        self.path = labelled(ipywidgets.Text, "Save as", 300, value=name)
        self._button = button("Repair", self.write_copy, "Write a mended copy")
        self._controls, self.status = row(self.path, self._button), Pane()
        self.children = [self.pane, self._controls, self.status, self.problem]
        self._show(report)
        self.redraw()

    def view(self) -> Markup:
        if self.repair:
            return repair_view(self.repair, self._opened)
        return report_view(self.shown, self._opened)

    def pick(self, kind: str, number: int) -> None:
        self._opened ^= {number}

    def write_copy(self) -> None:
        """Write the repaired copy, on a thread. The second click of a double click does nothing."""
        if self.shown.can_repair and not self._button.disabled:
            self._button.disabled = True
            self._tell("Working out the repair…")
            self.in_background(self._write)

    def _write(self) -> None:
        try:
            if not self.path.value.strip() or as_path(self.path.value).exists():
                raise InputError("Give the copy a name that no file has yet.")
            with progress_to(self._tell):
                self.repair = self.shown.repair(self.path.value, progress=True)
            self._show(self.repair.report)
        finally:
            self.status.html, self._button.disabled = "", False

    def _tell(self, line: str) -> None:
        self.status.html = str(fill("status", line=line))

    def _show(self, report: Report) -> None:
        self.shown = report
        self._opened = {i for i, f in enumerate(report.findings[:1]) if f.severity != INFO}
        show(self._controls, report.can_repair)
