"""Every storage format, by name and by its number in a file."""

from llmlab.checks import suggest
from llmlab.errors import InputError
from llmlab.quant import fp4, iq1, iq2, iq3, iq4, k_quants, plain, simple, ternary
from llmlab.quant.format import Format

_MODULES = (plain, simple, k_quants, iq4, iq3, iq2, iq1, ternary, fp4)
FORMATS: dict[str, Format] = {f.name: f for module in _MODULES for f in module.FORMATS}
FORMATS_BY_ID = {format.id: format for format in FORMATS.values()}
# Those that llmlab can write, apart from plain numbers.
BLOCK_FORMATS = [format for format in FORMATS.values() if format.encode and format.block_size > 1]


def find_format(name: str) -> Format:
    """The format of that name, in any case."""
    format = FORMATS.get(str(name).upper())
    if format is None:
        raise InputError(f"There is no tensor type {name!r}. {suggest(name, FORMATS)}")
    return format
