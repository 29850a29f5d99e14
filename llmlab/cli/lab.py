"""`llmlab lab`"""

import argparse
import os
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

from llmlab.cli.lessons import copy_notebooks
from llmlab.cli.terminal import tell
from llmlab.files import as_path

TOUR = "00-tour.ipynb"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dir", default="llmlab-notebooks", help="the working folder (default: %(default)s)"
    )
    parser.epilog = "Further arguments, such as --port 9000 or --no-browser, go to JupyterLab."
    parser.set_defaults(rest=[])


def main(args: argparse.Namespace) -> NoReturn:
    folder = as_path(args.dir).absolute()
    copied = copy_notebooks(folder)
    tell(
        f"Notebooks are in {folder} ({len(copied)} new; those already there are kept as they are)."
    )
    # So that `!llmlab` in a cell works, though the environment was never activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    command = [sys.executable, "-m", "jupyterlab", *jupyter_arguments(folder, args.rest)]
    os.execv(sys.executable, command)


def jupyter_arguments(folder: Path, given: list[str]) -> list[str]:
    """JupyterLab's arguments: our defaults, less any that the user overrides, and then the user's."""
    ours = {
        f"--ServerApp.root_dir={folder}": ("--ServerApp.root_dir", "--notebook-dir"),
        f"--LabApp.default_url=/lab/tree/{TOUR}": ("--LabApp.default_url",),
    }
    kept = [flag for flag, names in ours.items() if not any(a.startswith(names) for a in given)]
    return kept + given
