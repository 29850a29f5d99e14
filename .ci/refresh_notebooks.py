"""Run notebooks, and save them with static outputs only: python .ci/refresh_notebooks.py [FILE...]

A widget's still copy stays. Its reference into the kernel goes, since GitHub would show that as an
empty output, and so do progress bars, which change with every run.
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"


def refresh(path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, record_timing=False, store_widget_state=False).execute()
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if is_lasting(output)]
    nbformat.write(notebook, path)


def is_lasting(output):
    data = output.get("data", {})
    is_progress = output.output_type == "display_data" and set(data) == {"text/plain"}
    return output.get("name") != "stderr" and WIDGET not in data and not is_progress


for path in sys.argv[1:] or sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb")):
    refresh(path)
