"""Controls for choosing a template and editing its source."""

import ipywidgets

from llmlab.engine.model import Model
from llmlab.files import read_text
from llmlab.templates.named import FORMATS
from llmlab.templates.template import Template
from llmlab.widgets.base import labelled


class TemplateEditor(ipywidgets.VBox):  # type: ignore[misc]
    def __init__(self, model: Model, template: Template) -> None:
        sources = {f"the file's {name}": source for name, source in model.templates.items()}
        sources |= {name: read_text(path) for name, path in FORMATS.items()}
        name = next(
            (name for name, source in sources.items() if source == template.source), "as given"
        )
        sources.setdefault(name, template.source)
        self._template = template
        self.choice = labelled(
            ipywidgets.Dropdown, "Template", 260, options=list(sources), value=name
        )
        self.source = ipywidgets.Textarea(template.source, rows=7, layout={"width": "auto"})
        self.source.add_class("llmlab-code")
        self.choice.observe(
            lambda change: setattr(self.source, "value", sources[change.new]), "value"
        )
        super().__init__(
            [self.choice, self.source], layout={"max_width": "980px", "flex": "1 1 auto"}
        )

    @property
    def template(self) -> Template:
        """Raises if what is in the box does not parse."""
        if self._template.source != self.source.value:
            self._template = Template(self.source.value)
        return self._template
