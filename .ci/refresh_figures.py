"""Remake every picture in figures/ from real runs: python .ci/refresh_figures.py

The widgets are photographed by the browser tests, so it needs the peers that those do.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*arguments, **environment):
    command = [sys.executable, "-m", *arguments]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | environment)


pages = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
with tempfile.TemporaryDirectory() as temporary:
    folder = os.environ.get("LLMLAB_SCREENSHOTS", temporary)
    browsing = ("pytest", "-q", "tests/browser")
    python(*browsing, LLMLAB_SCREENSHOTS=folder, LLMLAB_REQUIRE_PEERS="1")
    python("llmlab", "bench", "--only", "load", "--plot", f"{folder}/load.png")
    for name in set(re.findall(r"figures/([\w-]+\.png)", pages)):
        shutil.copy(Path(folder) / name, ROOT / "figures")
