"""What an evaluation has worked out so far, so that it can resume. A file of it is JSON Lines."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from llmlab.errors import FileError
from llmlab.files import first_bytes, reporting

HEADER = {"format": "llmlab progress", "version": 1}


@dataclass(frozen=True)
class Outcome:
    """What the model made of one item in one format."""

    scores: tuple[float, ...] = ()  # of the choices
    text: str | None = None  # or else what it wrote
    note: str = ""
    error: str | None = None


class Done(dict[str, Outcome]):
    """Outcomes, by a hash of all that they depend on. So a changed item or model is run again."""

    def __init__(self, path: Path | None = None) -> None:
        super().__init__()
        self._path = path
        if path is None:
            return
        if path.is_file() and first_bytes(path, 28) not in (b"", json.dumps(HEADER).encode()[:28]):
            raise FileError(f"{path} is there already, and holds no progress. Name another file.")
        with reporting("read", path):
            lines = path.read_bytes().splitlines() if path.exists() else []
        if not lines:
            self._append(json.dumps(HEADER))
        elif lines[0].decode(errors="replace") != json.dumps(HEADER):
            raise FileError(f"{path} was written by a later llmlab. Upgrade, or name another file.")
        for line in lines[1:]:
            with suppress(ValueError, TypeError, KeyError):  # a cut line is run again
                row = json.loads(line)
                self[row["key"]] = Outcome(
                    tuple(map(float, row["scores"])), row["text"], row["note"]
                )

    def add(self, outcomes: dict[str, Outcome]) -> None:
        """One that failed is not kept, so that it is tried again."""
        self.update(kept := {key: each for key, each in outcomes.items() if not each.error})
        self._append(
            "".join("\n" + json.dumps({"key": key, **asdict(each)}) for key, each in kept.items())
        )

    def _append(self, text: str) -> None:
        if self._path and text:
            with reporting("write", self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(text)
