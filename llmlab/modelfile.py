"""A Modelfile: what Ollama keeps beside a model's weights. It is read here as Ollama reads it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from llmlab.checks import suggest
from llmlab.errors import FileError

OPTIONS: dict[str, type] = {
    **dict.fromkeys(["num_ctx", "num_keep", "num_predict", "seed", "top_k", "repeat_last_n"], int),
    **dict.fromkeys(["num_batch", "num_gpu", "main_gpu", "num_thread"], int),
    **dict.fromkeys(["temperature", "top_p", "min_p", "typical_p", "repeat_penalty"], float),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], float),
    "use_mmap": str,
    "stop": list,
}
# Ollama accepts these, and does nothing with them.
_RETIRED = {"mirostat", "mirostat_tau", "mirostat_eta", "penalize_newline", "low_vram", "f16_kv"}
_RETIRED |= {"logits_all", "vocab_only", "use_mlock"}
_INSTRUCTIONS = ["from", "template", "system", "parameter", "message", "adapter", "license"]
_INSTRUCTIONS += ["renderer", "parser", "requires"]
_START = re.compile(r"(?:\s|#[^\r\n]*)*+(\S+)[ \t]*")
# A value is the rest of the line. If it opens with quotes, it runs on until a line ends with them.
_VALUE = re.compile(
    r'(?:"""(.*?)"""|"(?!"")(.*?)"|(?![ \t"])([^\r\n]*?))[ \t]*(?=[\r\n]|\Z)', re.DOTALL
)
_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Modelfile:
    base: str  # what follows FROM
    template: str = ""  # in Go
    system: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    messages: tuple[Mapping[str, str], ...] = ()  # that open every chat
    adapters: tuple[str, ...] = ()
    renderer: str = ""  # code in Ollama that writes the prompt, in place of a template
    parser: str = ""  # code in Ollama that reads the reply
    is_created: bool = False  # if so, Ollama has already chosen any template that it would choose

    def over(self, base: "Modelfile") -> "Modelfile":
        """This on top of the model that it is FROM. What it does not set is inherited."""
        own = {name: value for name, value in vars(self).items() if value}
        own["parameters"] = {**base.parameters, **self.parameters}
        return replace(base, **own)

    def __str__(self) -> str:
        named = {"TEMPLATE": self.template, "SYSTEM": self.system}
        named |= {"RENDERER": self.renderer, "PARSER": self.parser}
        pairs = [("FROM", self.base), *(("ADAPTER", path) for path in self.adapters)]
        pairs += [(name, value) for name, value in named.items() if value]
        for name, value in self.parameters.items():
            values = value if isinstance(value, list) else [value]
            pairs += [(f"PARAMETER {name}", str(each)) for each in values]
        pairs += [(f"MESSAGE {each['role']}", each["content"]) for each in self.messages]
        return "".join(f"{line(*pair)}\n" for pair in pairs)


def line(instruction: str, value: str) -> str:
    """One instruction, with such quotes as its value needs."""
    forms = [value] * bool(re.fullmatch(r'[^\s"]+', value)) + [f'"{value}"'] * ("\n" not in value)
    for written in (*forms, f'"""{value}"""'):
        read = _VALUE.match(written)
        if read and read.end() == len(written) and "".join(read.groups("")) == value:
            return f"{instruction} {written}"
    raise FileError(
        f"A Modelfile cannot hold this {instruction}, since a line of it ends in quotes."
    )


def parse(text: str, name: str) -> Modelfile:
    """`name` is the file's, for messages."""
    single: dict[str, str] = {}
    parameters: dict[str, Any] = {}
    messages, adapters = [], []
    for number, instruction, word, value in _instructions(text, name):
        if instruction == "parameter" and word not in _RETIRED:
            where = f"{name}, line {number}"
            is_list = OPTIONS.get(word) is list
            parameters[word] = (
                [*parameters.get(word, ()), value] if is_list else _typed(word, value, where)
            )
        elif instruction == "message":
            if word not in _ROLES:
                raise FileError(
                    f"{name}, line {number}: a MESSAGE's role is one of {', '.join(_ROLES)}."
                )
            messages.append({"role": word, "content": value})
        elif instruction == "adapter":
            adapters.append(value)
        else:
            single[instruction] = value
    if not single.get("from"):
        raise FileError(f"{name} has no FROM line, which names the model.")
    template, system, renderer, parser = (
        single.get(each, "") for each in ("template", "system", "renderer", "parser")
    )
    rest = (parameters, tuple(messages), tuple(adapters), renderer, parser)
    return Modelfile(single["from"], template, system, *rest)


def _instructions(text: str, name: str) -> Iterator[tuple[int, str, str, str]]:
    """Each one's line number, its name, the word after a PARAMETER or MESSAGE, and its value."""
    at, counted, number = 0, 0, 1
    while start := _START.match(text, at):
        number, counted = number + text.count("\n", counted, start.start(1)), start.start(1)
        instruction, word, at = start[1].lower(), "", start.end()
        if instruction not in _INSTRUCTIONS:
            advice = suggest(instruction.upper(), [each.upper() for each in _INSTRUCTIONS])
            raise FileError(
                f"{name}, line {number}: Ollama has no instruction {start[1]!r:.40}. {advice}"
            )
        if instruction in ("parameter", "message") and (second := _START.match(text, at)):
            word, at = second[1], second.end()
        if not (value := _VALUE.match(text, at)):
            raise FileError(f"{name}, line {number}: no line ends with the quotes that open here.")
        # Ollama drops characters that do not print, such as a no-break space.
        kept = (c for c in "".join(value.groups("")) if c.isprintable() or c in "\r\n\t")
        yield number, instruction, word, "".join(kept)
        at = value.end()


def _typed(option: str, value: str, where: str) -> Any:
    if option not in OPTIONS:
        raise FileError(
            f"{where}: Ollama has no parameter {option!r:.40}. {suggest(option, OPTIONS)}"
        )
    try:
        return OPTIONS[option](value)
    except ValueError:
        wanted = "a whole number" if OPTIONS[option] is int else "a number"
        raise FileError(f"{where}: {option} must be {wanted}, not {value!r:.40}.") from None
