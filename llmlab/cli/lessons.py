"""`llmlab lessons`"""

import argparse
import os
import re
from pathlib import Path

import nbformat
from nbformat.sign import NotebookNotary

import llmlab
from llmlab.cli.terminal import tell
from llmlab.errors import InputError
from llmlab.files import as_path, replacing, reporting
from llmlab.phrases import count

_SOLUTION = re.compile(r"<details><summary>Solution</summary>.*?</details>\s*", re.DOTALL)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=as_path, metavar="FOLDER", help="where to write them")
    parser.add_argument("--no-solutions", action="store_true", help="write the students' copy")


def main(args: argparse.Namespace) -> None:
    if args.no_solutions and (there := sorted(args.folder.glob("*.ipynb"))):
        raise InputError(
            f"{there[0]} is there already, and may have solutions in it. Name a new folder."
        )
    copied = copy_notebooks(args.folder, with_solutions=not args.no_solutions)
    tell(f"Wrote {count(len(copied), 'lesson')} to {args.folder}. Any that were there are kept.")


def copy_notebooks(folder: Path, with_solutions: bool = True) -> list[Path]:
    """Copy each notebook that `folder` lacks. One that is there may hold the user's work."""
    with reporting("create", folder):
        folder.mkdir(parents=True, exist_ok=True)
    copied = []
    for original in sorted(shipped_notebooks().glob("*.ipynb")):
        if os.path.lexists(copy := folder / original.name):
            continue
        notebook = nbformat.read(original, nbformat.NO_CONVERT)
        for cell in () if with_solutions else notebook.cells:
            cell.source = _SOLUTION.sub("", cell.source)
        notebook.cells = [cell for cell in notebook.cells if cell.source]
        with replacing(copy) as file:
            file.write(f"{nbformat.writes(notebook)}\n".encode())
        # Jupyter strips the styles from the saved outputs of a notebook that it does not trust.
        NotebookNotary().sign(notebook)
        copied.append(copy)
    return copied


def shipped_notebooks() -> Path:
    """The folder of notebooks: inside the package in a wheel, and beside it in a clone."""
    package = Path(llmlab.__file__).parent
    inside = package / "notebooks"
    return inside if inside.is_dir() else package.parent / "notebooks"
