"""The formats that can be asked for by name. The folder `formats/` is the only list of them."""

from pathlib import Path

from llmlab.checks import check_type, suggest
from llmlab.errors import InputError
from llmlab.files import read_text
from llmlab.templates.template import Template

FORMATS = {path.stem: path for path in sorted(Path(__file__).with_name("formats").glob("*.jinja"))}


def find_template(template: Template | str) -> Template:
    """The template that a user means by a format's name or by Jinja source."""
    if isinstance(template, Template):
        return template
    check_type("template", template, str, "Jinja source, a format's name or a Template")
    if "{{" in template or "{%" in template:
        return Template(template)
    if template not in FORMATS:
        raise InputError(
            f"template {template!r:.80} is neither Jinja source nor the name of a format. "
            + suggest(template, FORMATS)
        )
    return Template(read_text(FORMATS[template]))
